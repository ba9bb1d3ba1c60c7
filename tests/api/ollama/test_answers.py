"""Ollama's own client, and the programs that are built on it."""

import base64
import json
import math
from datetime import UTC, datetime

import ollama
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_ollama import ChatOllama, OllamaLLM
from pydantic import BaseModel

from dynamo_mm.api.ollama.body import OllamaChatRequest
from dynamo_mm.errors import RequestError
from tests.api.call_styles import ARGUMENTS, STYLES
from tests.api.client import CLOCK, WEATHER, data_url, image_part, picture, text_part, user
from tests.api.scripted import scripted_server

FORM = {"Content-Type": "application/x-www-form-urlencoded"}
CALLS = STYLES["hermes"].text


def client(server, **settings):
    return ollama.Client(server.client.url, timeout=60, **settings)


def lines(reply):
    assert reply.headers["Content-Type"] == "application/x-ndjson" and reply.body.endswith(b"}\n")
    return [json.loads(line) for line in reply.body.splitlines()]


def sent(server):
    return server.backend.tokenizer.decode(server.backend.generations[-1].prompt.token_ids)


def bare(image):
    return data_url(image).partition(",")[2]


def test_a_stream_and_a_whole_reply_say_the_same(scripted_for):
    server, asked = scripted_for("thinker"), {"think": True, "tools": [WEATHER, CLOCK]}
    server.backend.say("Hm.\n</think>\n\nOne 東京.\n" + CALLS)
    whole = client(server).chat("tiny", user("?"), logprobs=True, **asked)
    *chunks, last = client(server).chat("tiny", user("?"), logprobs=True, stream=True, **asked)
    message = whole.message
    assert (message.thinking, message.content) == ("Hm.", "One 東京.")
    called = [(call.function.name, call.function.arguments) for call in message.tool_calls]
    assert called == [("weather", ARGUMENTS), ("clock", {})]
    assert "".join(chunk.message.thinking or "" for chunk in chunks) == message.thinking
    assert "".join(chunk.message.content for chunk in chunks) == message.content
    assert [
        call for chunk in chunks for call in chunk.message.tool_calls or ()
    ] == message.tool_calls
    assert [entry for chunk in chunks for entry in chunk.logprobs or ()] == whole.logprobs
    assert not any(chunk.done for chunk in chunks)
    for end in (whole, last):
        assert (end.model, end.done, end.done_reason) == ("tiny", True, "stop")
        assert end.eval_count == len(server.backend.steps) == len(whole.logprobs) + 1
        assert end.prompt_eval_count == server.backend.generations[-1].prompt.length
        parts = end.load_duration + end.prompt_eval_duration + end.eval_duration
        assert end.total_duration == pytest.approx(parts, abs=3)


def test_a_call_that_is_cut_short_is_not_given(scripted_for):
    server = scripted_for("thinker")
    server.backend.say(CALLS)
    most = len(server.backend.tokenizer.encode(CALLS[: CALLS.index("hourly")]))
    options = {"num_predict": most}
    reply = client(server).chat("tiny", user("?"), tools=[WEATHER], think=False, options=options)
    assert reply.done_reason == "length" and not reply.message.tool_calls


def test_images_go_first_or_at_their_marks(scripted):
    one, two = picture(1), picture(2)
    for text, parts in {
        "Say": [image_part(one), image_part(two), text_part("Say")],
        "a[img]b[img]": [text_part("a"), image_part(one), text_part("b"), image_part(two)],
    }.items():
        expected = scripted.prompt_for(user(parts))
        images = [base64.b64decode(bare(one)), bare(two)]
        client(scripted).chat("tiny", [{"role": "user", "content": text, "images": images}])
        client(scripted).generate("tiny", text, images=images)
        for prompt in (each.prompt for each in scripted.backend.generations[-2:]):
            assert list(prompt.token_ids) == list(expected.token_ids)
            assert [i.identifier for i in prompt.items] == [i.identifier for i in expected.items]


def test_results_find_their_calls_without_ids(scripted_for):
    server = scripted_for("mistral_args")
    calls = [{"function": {"name": name, "arguments": {}}} for name in ("weather", "clock")]
    messages = [
        *user("?"),
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_name": "clock", "content": "noon"},
        {"role": "tool", "content": "rain"},
    ]
    _, asked, *results = OllamaChatRequest(messages=messages)._messages()
    names = {call.id: call.name for call in asked.calls}
    assert [names[each.call_id] for each in results] == ["clock", "weather"]
    assert client(server).chat("tiny", messages, tools=[WEATHER, CLOCK]).message.content == "ok"


def test_a_python_function_is_a_tool(scripted_for):
    def add(a: int | float, b: int | None = None, note="") -> int:
        """Adds."""

    server = scripted_for("thinker")
    client(server).chat("tiny", user("?"), tools=[add])
    assert '"add"' in sent(server) and server.backend.generations[-1].choices[0].grammar


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "seed_given": False}),
        ({"seed": -1, "num_predict": -2, "stop": [""]}, {"seed_given": False}),
        ({"seed": 0, "num_predict": 7, "min_p": 0.5}, {"seed": 0, "max_tokens": 7, "min_p": 0.5}),
        ({"repeat_penalty": 1.5, "top_k": 0}, {"repetition_penalty": 1.5, "top_k": 0}),
        ({"repeat_penalty": 1.5, "repeat_last_n": 0}, {"repetition_penalty": 1}),
        ({"num_predict": 10**6, "mirostat": 1, "tfs_z": 1, "num_gpu": 9, "max_tokens": 1}, {}),
    ],
)
def test_options_reach_the_sampler(scripted, options, expected):
    assert client(scripted).generate("tiny", "?", options=options).response == "ok"
    (sampling,) = scripted.backend.generations[-1].choices
    assert {name: getattr(sampling, name) for name in expected} == expected


def test_generate_goes_on_from_its_context_or_takes_a_raw_prompt(scripted_for):
    server = scripted_for("qwen2")
    first = client(server).generate("tiny", "東京?")
    *_, last = client(server).generate("tiny", "And?", context=first.context, stream=True)
    client(server).generate("tiny", "So?", system="Be brief.", context=last.context)
    texts = "Be brief.", "東京?", "ok", "And?", "ok", "So?"
    roles = "system", "user", "assistant", "user", "assistant", "user"
    chat = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    assert sent(server) == server.prompt_text(chat)
    assert client(server).generate("tiny", "<|im_end|>a", raw=True).context is None
    assert sent(server) == "<|im_end|>a"


def test_messages_are_dropped_only_on_request(scripted_for):
    server = scripted_for("qwen2")
    turns = [{"role": role, "content": "x " * 300} for role in ("user", "assistant") * 20]
    body = {"messages": [{"role": "system", "content": "rule"}, *turns, *user("last")]}
    refusal = server.client.raw("/api/chat", body)
    assert refusal.status == 400 and "truncate" in refusal.json()["error"]
    assert lines(server.client.raw("/api/chat", body | {"truncate": True}))[-1]["done"]
    assert "rule" in sent(server) and "last" in sent(server)


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("chat", {"model": "/etc", "messages": user("?")}, 404, "'/etc' does not exist"),
        ("chat", {"messages": user("?"), "think": True}, 400, "does not support thinking"),
        ("chat", {"messages": user("?"), "format": {"type": "no"}}, 400, "format"),
        ("chat", {"messages": user("?"), "keep_alive": "5m or so"}, 400, "keep_alive"),
        ("chat", {"messages": user("?"), "options": {"top_p": 2}}, 400, "top_p"),
        ("chat", {"messages": user("?"), "options": {"typical_p": 0.5}}, 400, "typical_p"),
        ("generate", {"prompt": "?", "images": ["file:///etc/passwd"]}, 400, "images[0]"),
        ("generate", {"prompt": "?", "suffix": "!"}, 400, "suffix"),
        ("generate", {"prompt": "?", "template": "{{ .Prompt }}"}, 400, "template"),
        ("generate", {"prompt": "?", "raw": True, "system": "!"}, 400, "raw"),
        ("generate", {"prompt": "?", "context": [1, 5000]}, 400, "context"),
        ("embed", {"input": "?"}, 400, "cannot serve this route"),
        ("show", {"model": "other"}, 404, "'other'"),
        ("pull", {"model": "some/model"}, 409, "dynamo-mm deploy"),
        ("copy", {}, 400, "/api/copy is not supported"),
    ],
)
def test_a_refusal_is_a_status_in_ollamas_shape(scripted, path, body, status, words):
    reply = scripted.client.raw(f"/api/{path}", body)
    assert reply.status == status and words in reply.json()["error"]
    assert not scripted.backend.generations


def test_a_failure_within_a_stream_is_its_last_line(scripted):
    scripted.backend.say("so far", RequestError("No worker is left.", 503))
    with pytest.raises(ollama.ResponseError, match="No worker is left"):
        for chunk in client(scripted).chat("tiny", user("?"), stream=True):
            assert not chunk.done
    scripted.client.wait_until_idle()
    counted = {"endpoint": "ollama_chat", "error_type": "overload"}
    assert scripted.client.metric("dynamo_frontend_requests_total", **counted) == 1


def test_curl_needs_no_content_type_but_a_foreign_page_is_refused(scripted):
    assert scripted.client.raw("/", method="HEAD").status == 200
    assert lines(scripted.client.raw("/api/generate", {"prompt": "?"}, FORM))[-1]["done"]
    for path in ("generate", "pull"):
        page = FORM | {"Origin": "http://other.example"}
        assert scripted.client.raw(f"/api/{path}", {"model": "tiny"}, page).status == 403


def test_keys_limit_it_and_only_an_admin_pulls(checkpoint, tmp_path):
    keys = [
        {"key": "a" * 20, "tenant": "a", "admin": True},
        {"key": "b" * 20, "tenant": "b", "requests_per_minute": 1},
        {"key": "c" * 20, "tenant": "c", "models": ["other"]},
    ]
    (file := tmp_path / "keys.yaml").write_text(json.dumps({"keys": keys}))
    with scripted_server(checkpoint("llama"), api_keys=file) as server:

        def status(key, method, *arguments):
            asker = client(server, headers={"Authorization": f"Bearer {key * 20}"})
            try:
                getattr(asker, method)("tiny", *arguments)
            except ollama.ResponseError as error:
                assert isinstance(error.error, str)
                return error.status_code
            return 200

        assert [status(key, "generate", "?") for key in "zbbc"] == [401, 200, 429, 404]
        assert [status(key, "pull") for key in "abc"] == [200, 403, 403]
        assert status("c", "show") == 404


def test_no_tenant_unloads_the_model_of_the_others(checkpoint, tmp_path):
    keys = [{"key": "a" * 20, "tenant": "a", "admin": True}, {"key": "b" * 20, "tenant": "b"}]
    (file := tmp_path / "keys.yaml").write_text(json.dumps({"keys": keys}))
    with scripted_server(checkpoint("llama"), api_keys=file) as server:

        def ask(key, **body):
            headers = {"Authorization": f"Bearer {key * 20}"}
            status = server.client.raw("/api/generate", body, headers).status
            return status, server.frontend.site.catalog.serving[0].activity.idleness().keep_seconds

        assert ask("b", keep_alive=0) == (403, math.inf)
        assert ask("b", keep_alive=1) == ask("b", keep_alive=0, prompt="?") == (200, math.inf)
        assert ask("a", keep_alive=1) == (200, 1)


def test_what_open_webui_sends(scripted):
    ask = scripted.client.raw
    assert tuple(map(int, ask("/api/version").json()["version"].split("."))) >= (0, 9)
    (listed,), (loaded,) = (ask(path).json()["models"] for path in ("/api/tags", "/api/ps"))
    assert listed["model"] == loaded["name"] == "tiny:latest"
    assert len(bytes.fromhex(listed["digest"])) == 32
    assert datetime.fromisoformat(loaded["expires_at"]) > datetime.now(UTC)
    chat = {"model": "tiny:latest", "messages": user("?"), "options": {}, "stream": True}
    end = lines(ask("/api/chat", chat | {"keep_alive": "1h30m", "format": None}))[-1]
    assert end["model"] == "tiny:latest" and end["eval_count"] / end["eval_duration"] > 0
    for keep, reason in ((-1, "load"), (0, "unload")):
        reply = ask("/api/generate", {"model": "tiny:latest", "prompt": "", "keep_alive": keep})
        assert reply.json()["done_reason"] == reason
    assert client(scripted).chat("tiny").done_reason == "load"
    assert len(scripted.backend.generations) == 1


def test_what_continue_sends(scripted, scripted_for):
    shown = scripted.client.raw("/api/show", {"name": "tiny"}).json()
    assert "num_ctx 4096" in shown["parameters"].splitlines() and ".Suffix" not in shown["template"]
    assert shown["capabilities"] == ["completion", "tools", "vision"]
    assert "thinking" in client(scripted_for("thinker")).show("tiny").capabilities
    options = {"num_predict": 4096, "num_ctx": 8192, "stop": ["k"], "mirostat": None}
    body = {"model": "tiny", "prompt": "?", "raw": True, "keep_alive": 1800, "options": options}
    chunks = lines(scripted.client.raw("/api/generate", body))
    assert "".join(chunk["response"] for chunk in chunks) == "o"


def test_what_ollamas_own_command_sends(scripted):
    blanks = {"system": "", "template": "", "options": None}
    assert scripted.client.raw("/api/show", {"model": "", "name": "tiny", **blanks}).status == 200
    body = {"model": "tiny", "prompt": "?", "suffix": "", **blanks}
    assert lines(scripted.client.raw("/api/generate", body))[-1]["done"]


def test_langchain(scripted_for):
    class Place(BaseModel):
        city: str

    server = scripted_for("thinker")
    settings = {"model": "tiny", "base_url": server.client.url, "validate_model_on_init": True}
    chat = ChatOllama(**settings, reasoning=False)
    assert OllamaLLM(**settings, reasoning=False).invoke("?") == "ok"
    server.backend.say(CALLS)
    asked = chat.bind_tools([WEATHER, CLOCK]).invoke("?")
    assert [call["args"] for call in asked.tool_calls] == [ARGUMENTS, {}]
    server.backend.say('{"city": "Oslo"}')
    results = [ToolMessage("rain", tool_call_id=call["id"]) for call in asked.tool_calls]
    place = chat.with_structured_output(Place).invoke([HumanMessage("?"), asked, *results])
    assert place == Place(city="Oslo") and sent(server).count("rain") == 2
    assert "city" in server.backend.generations[-1].choices[0].grammar
