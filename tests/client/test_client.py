import asyncio
import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, nullcontext
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch

from dynamo_mm import Answer, Client, Embeddings, Image, RequestError, Video
from dynamo_mm.cli.main import main
from dynamo_mm.config.frontend import MediaPolicy
from tests.support.local import local_deployment
from tests.support.media import data_url, image_bytes, picture
from tests.support.waiting import wait_until

GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True}
SCORED = GREEDY | {"logprobs": True}
ENDLESS = GREEDY | {"max_tokens": 4000}


@pytest.fixture(scope="module")
def server(checkpoint):
    frontend = {"api_key": "key", "media": MediaPolicy(enable_mm_embeds=True)}
    with local_deployment(checkpoint("smolvlm"), "split", frontend=frontend) as deployment:
        yield deployment


@pytest.fixture
def client(server):
    with Client(f"{server.url}/v1", api_key="key") as client:
        yield client


def scores(response):
    """A tiny model's text is much the same for any picture. Its logprobs are not."""
    return [token["logprob"] for token in response["choices"][0]["logprobs"]["content"]]


def near(response):
    return pytest.approx(scores(response), abs=1e-4)


def test_every_form_of_an_image_gets_the_official_clients_answer(server, client, tmp_path):
    path, file = tmp_path / "photo.png", tmp_path / "photo.safetensors"
    picture().save(path)
    model = str(server.model.directory)
    assert main(["encode", str(path), "-o", str(file), "--model", model, "--dtype=float32"]) == 0
    content = [
        {"type": "image_url", "image_url": {"url": data_url(image_bytes())}},
        {"type": "text", "text": "What?"},
    ]
    expected = server.client.chat.completions.create(
        model="test", messages=[{"role": "user", "content": content}], extra_body=SCORED
    )
    for form in (picture(), np.asarray(picture()), path, path.read_bytes(), Embeddings(file)):
        answer = client.generate(form, "What?", **SCORED)
        assert scores(answer.response) == near(expected.model_dump())
        assert str(answer) == expected.choices[0].message.content
        assert (answer.prompt_tokens, answer.completion_tokens, answer.finish_reason) == (
            expected.usage.prompt_tokens,
            8,
            "length",
        )
    other = client.generate(picture(seed=1), "What?", **SCORED)
    assert scores(other.response) != near(expected.model_dump())

    low = ["encode", str(path), "-o", str(file), "--model", model, "--detail=low"]
    assert main([*low, "--dtype=float32"]) == 0
    tensor = safetensors.torch.load_file(file)["item.0"]
    from_pixels = client.generate(Image(path, detail="low"), "What?", **SCORED)
    from_tensor = client.generate(Embeddings(tensor), "What?", **SCORED)
    assert scores(from_tensor.response) == near(from_pixels.response)


def test_frames_are_sampled_by_their_rate(client):
    frames = [picture(seed=seed) for seed in range(8)]
    slow, fast = (client.generate(Video(frames, fps), "What?", **GREEDY) for fps in (1, 4))
    assert (
        slow.prompt_tokens > fast.prompt_tokens > client.generate("What?", **GREEDY).prompt_tokens
    )


def test_a_prompt_is_the_turn_after_the_messages(client):
    history = [
        {"role": "user", "content": [picture(), "What?"]},
        {"role": "assistant", "content": "Noise."},
    ]
    whole = client.generate(messages=[*history, {"role": "user", "content": "Why?"}], **SCORED)
    assert scores(client.generate("Why?", messages=history, **SCORED).response) == near(
        whole.response
    )
    assert len(history) == 2


def test_all_four_calls_agree_inside_a_running_loop(client):
    prompt = picture(), "What?"

    async def notebook_cell():
        many = await asyncio.gather(*(client.agenerate(*prompt, **GREEDY) for _ in range(3)))
        return [
            "".join(client.stream(*prompt, **GREEDY)),
            "".join([piece async for piece in client.astream(*prompt, **GREEDY)]),
            client.generate(*prompt, **GREEDY).text,
            *(answer.text for answer in many),
        ]

    expected = client.generate(*prompt, **GREEDY).text
    assert expected
    for _ in range(2):
        assert asyncio.run(notebook_cell()) == [expected] * 6


def test_many_prompts_keep_their_order_and_their_errors(client, tmp_path):
    prompts = ["one", (picture(), "two two"), tmp_path / "missing.png", b"no image", ["5" * 50]]
    one, two, missing, damaged, five = client.generate_many(iter(prompts), concurrency=2, **SCORED)
    for answer, prompt in ((one, ["one"]), (two, prompts[1]), (five, prompts[4])):
        assert scores(answer.response) == near(client.generate(*prompt, **SCORED).response)
    assert isinstance(missing, RequestError) and "missing.png" in str(missing)
    assert isinstance(damaged, RequestError) and damaged.status == 400


def test_the_manuals_examples_run(client, tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs/python.md").read_text(encoding="utf-8")
    monkeypatch.setattr("dynamo_mm.client.llm.LLM", lambda **_: nullcontext(client))
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for name in ("photo.jpg", "photos/cat.jpg"):
        picture().save(name)
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    assert isinstance(names["caption"], Answer)
    assert "cat.jpg" in capsys.readouterr().out


def generated(server):
    return server.stats()["decode"]["generated_tokens"]


@pytest.mark.parametrize("how", ["stream", "astream", "agenerate", "close"])
def test_leaving_early_ends_the_request_on_the_server(server, client, how):
    before = generated(server)

    def has_begun():
        return wait_until(lambda: generated(server) > before)

    async def leave():
        if how == "astream":
            async with aclosing(client.astream("Hi", **ENDLESS)) as pieces:
                await anext(pieces)
        else:
            task = asyncio.create_task(client.agenerate("Hi", **ENDLESS))
            await asyncio.to_thread(has_begun)
            task.cancel()

    if how == "stream":
        next(client.stream("Hi", **ENDLESS))
    elif how == "close":
        with ThreadPoolExecutor() as threads:
            call = threads.submit(client.generate, "Hi", **ENDLESS)
            has_begun()
            client.close()
            assert isinstance(call.exception(30), RequestError)
    else:
        asyncio.run(leave())
    has_begun()
    server.wait_drained()
    assert generated(server) - before < ENDLESS["max_tokens"]


def test_refusals_carry_the_servers_words(server, client):
    for call in (client.generate, lambda *a, **k: list(client.stream(*a, **k))):
        with pytest.raises(RequestError, match="max_tokns is not supported") as refusal:
            call("Hi", max_tokns=1)
        assert (refusal.value.status, refusal.value.param) == (400, "max_tokns")
    with Client(server.url, api_key="wrong") as other, pytest.raises(RequestError, match="API key"):
        other.generate("Hi")


def test_misuse_says_what_to_do(client):
    with pytest.raises(TypeError, match="generate_many"):
        client.generate(["one", "two"])
    with pytest.raises(TypeError, match=r"use generate\(\)"):
        next(client.stream("Hi", n=2))
    client.close()
    with pytest.raises(RuntimeError, match="closed"):
        client.generate("Hi")


def test_a_server_that_is_absent_or_silent_is_an_error():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        with Client(f"127.0.0.1:{listener.getsockname()[1]}", timeout=0.5) as client:
            with pytest.raises(RequestError, match="Cannot reach"):
                client.generate("Hi")
            listener.listen()
            with pytest.raises(RequestError, match="No whole answer"):
                client.generate("Hi")


@pytest.mark.parametrize(
    "ending", ["", "del client; gc.collect(); assert threading.active_count() == 1"]
)
def test_a_client_that_is_never_closed_ends_quietly(server, ending):
    script = (
        "import gc, sys, threading, dynamo_mm\n"
        "client = dynamo_mm.Client(sys.argv[1], api_key='key')\n"
        f"print(client.generate('Hi', guided_choice=['ok']))\n{ending}"
    )
    command = [sys.executable, "-X", "dev", "-c", script, server.url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "ok\n", "")
