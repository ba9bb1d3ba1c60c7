"""`dynamo-mm serve` with no model, on a machine whose cache holds tiny ones."""

import json
import os
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import ollama
import openai
import psutil
import pytest

from dynamo_mm.cli import serve
from dynamo_mm.cli.main import main
from dynamo_mm.errors import StartupError
from dynamo_mm.models.loading import snapshots
from dynamo_mm.serving.local_models import LocalModel, hub_name, meant_by
from tests.api.client import Client, user
from tests.models.hub import NAME, running_hub
from tests.support.server import PROGRAM, running
from tests.support.waiting import wait_until

GREEDY = {"temperature": 0, "num_predict": 4}


def store(cache, name, source, *, is_settled=True):
    folder = cache / f"models--{name.replace('/', '--')}" / "snapshots" / ("1" * 40)
    shutil.copytree(source, folder)
    for file in snapshots.unsettled(folder) * is_settled:
        snapshots.note_absence(folder, file)
    return folder


@pytest.fixture(scope="module")
def machine(checkpoint, tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    for name in "abc":
        store(cache, f"own/{name}", checkpoint("llama"))
    store(cache, "own/unsure", checkpoint("llama"), is_settled=False)
    (store(cache, "own/half", checkpoint("llama")) / "model.safetensors").unlink()
    (store(cache, "own/cut", checkpoint("llama")) / "model.safetensors").write_text("cut")
    with running_hub() as hub:
        hub.publish(checkpoint("qwen2"))
        yield hub, {"HF_HUB_CACHE": str(cache), "HF_ENDPOINT": hub.url, "OLLAMA_MODELS": str(cache)}


@pytest.fixture(scope="module")
def server(machine):
    # Each model is promised so much that two fit. None of it is ever touched.
    share = int(psutil.virtual_memory().available * 0.38)
    flags = f"--port 0 --kv-cache-memory-bytes {share} --block-size 256 --max-model-len 100000"
    with running([PROGRAM, "serve", *flags.split()], **machine[1]) as server:
        server.ollama = ollama.Client(server.url, timeout=240)
        yield server


def loaded(server):
    return {each.model.removesuffix(":latest") for each in server.ollama.ps().models}


def test_listing_and_refusing_load_nothing(server, machine):
    names = ["own/a", "own/b", "own/c", "own/unsure"]
    assert [card.id for card in server.client.models.list()] == names
    assert [each.model for each in server.ollama.list().models] == [f"{n}:latest" for n in names]
    assert server.ollama.show("own/a").capabilities == ["completion", "tools"]
    folder = f"{machine[1]['HF_HUB_CACHE']}/models--own--a/snapshots/{'1' * 40}"
    with Client(server.url) as api:
        for name, status in {NAME: 404, folder: 404, "own/half": 404, "own/cut": 400}.items():
            assert api.raw("/api/generate", {"model": name, "prompt": "?"}).status == status
        assert api.raw("/api/embed", {"model": "own/a", "input": "?"}).status == 400
        proxied = {"X-Forwarded-For": "10.0.0.1"}
        assert api.raw("/api/pull", {"model": NAME}, proxied).status == 403
        refusal = api.raw("/api/generate", {"model": "own/unsure"}, proxied)
        assert refusal.status == 409 and "dynamo-mm pull own/unsure" in refusal.json()["error"]
        assert api.metric("dynamo_frontend_ready") == 1
    assert server.health() == 200 and not server.workers() and not machine[0].asked


def test_first_requests_of_every_dialect_share_one_load(server):
    def through_openai():
        asked = {"model": "own/a", "messages": user("?"), "temperature": 0, "max_tokens": 4}
        return server.client.chat.completions.create(**asked).choices[0].message.content

    def through_ollama():
        return server.ollama.chat("own/a:latest", user("?"), options=GREEDY).message.content

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(lambda ask: ask(), [through_openai, through_ollama] * 4))) == 1
    assert len(server.workers()) == server.output.count("Loading own/a") == 1


def test_the_least_recently_used_leaves_when_memory_is_short(server):
    for name in "aba":
        server.ollama.generate(f"own/{name}", "?", options=GREEDY)
    assert loaded(server) == {"own/a", "own/b"}
    server.ollama.generate("own/c", "?", options=GREEDY)
    assert loaded(server) == {"own/a", "own/c"}
    with Client(server.url) as api:
        assert api.metric("dynamo_frontend_requests_total", model="own/b") == 1


def test_an_answer_outlives_its_worker_and_an_order_to_unload(server):
    asked = {"model": "own/a", "prompt": "?", "options": {"seed": 1, "num_predict": 200}}
    expected = server.ollama.generate(**asked).response
    (pid,) = [row["pid"] for row in server.workers() if row["model"] == "own/a"]
    os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as pool, Client(server.url) as api:
        answer = pool.submit(server.ollama.generate, **asked)
        wait_until(lambda: api.metric("dynamo_frontend_inflight_requests", model="own/a"))
        for name in ("own/a", "own/c"):
            assert server.ollama.generate(name, keep_alive=0).done_reason == "unload"
        assert loaded(server) == {"own/a"}
        os.kill(pid, signal.SIGKILL)
        assert answer.result().response == expected
    wait_until(lambda: not server.workers())


def test_a_batch_is_not_redone_because_its_model_was_unloaded(server, tmp_path):
    body = {"model": "own/b", "messages": user("?"), "max_tokens": 2}
    line = {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": body}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    command = [
        "batch",
        str(tmp_path / "in.jsonl"),
        "-o",
        str(tmp_path / "out"),
        "--url",
        server.url,
    ]
    results = set()
    for _ in range(2):
        assert main(command) == 0
        results.add((tmp_path / "out").read_text())
        server.ollama.generate("own/b", keep_alive=0)
    assert len(results) == 1


def test_a_pull_tells_its_progress_and_the_model_is_then_served(server, machine):
    with pytest.raises(ollama.ResponseError, match=r"`ollama pull llama3\.2`"):
        server.ollama.pull("llama3.2")
    with pytest.raises(openai.NotFoundError):
        server.client.models.retrieve(NAME)
    first, *_, last, end = server.ollama.pull(f"hf.co/{NAME}", stream=True)
    assert (first.status, end.status) == ("pulling manifest", "success")
    assert (
        last.completed
        == last.total
        == {m.model: m.size for m in server.ollama.list().models}[f"{NAME}:latest"]
    )
    assert server.client.models.retrieve(NAME).fingerprint and loaded(server) == {NAME}


def test_the_commands_pull_and_list(machine, tmp_path):
    def command(*words):
        variables = os.environ | machine[1] | {"HF_HUB_CACHE": str(tmp_path), "TQDM_POSITION": "-1"}
        return subprocess.run([PROGRAM, *words], env=variables, capture_output=True, text=True)

    assert "model.safetensors: 100%" in command("pull", NAME).stderr
    (row,) = command("models").stdout.splitlines()[1:]
    assert row.split()[:2] == [NAME, "generate"]


@pytest.mark.parametrize("name", ["/etc", "../a", "~/a", "tests/api", "a/b/c", "a/b:../c", ""])
def test_a_path_is_never_pulled(name):
    with pytest.raises(StartupError, match="no name on Hugging Face"):
        hub_name(name)


def test_a_name_may_be_spelled_as_ollama_allows():
    models = [LocalModel(name, "", 0) for name in ("a/B:F16", "a/B:Q4_K_M", "c", "c:1b", "d:1b")]
    spellings = {"hf.co/a/b": 1, "a/B:latest": 1, "a/b:f16": 0, "ollama:c:latest": 2, "C:1B": 3}
    assert {name: models.index(meant_by(name, models)) for name in spellings} == spellings
    assert meant_by("d", models) is None


@pytest.mark.parametrize(
    ("line", "has_models", "on_demand", "starts_empty"),
    [
        ("--port 0 --dtype float32", True, True, True),
        ("", False, True, False),
        ("--prefill 1 --decode 1", True, True, False),
        ("--served-model-name vision", True, False, False),
        ("--ray-address 127.0.0.1:1", True, False, False),
        ("some/model", True, False, False),
    ],
)
def test_what_a_line_starts_with(monkeypatch, line, has_models, on_demand, starts_empty):
    monkeypatch.setattr(serve, "find_local_models", lambda: [None] * has_models)
    assert serve.choose_models(serve.parse(line.split())) == (on_demand, starts_empty)
