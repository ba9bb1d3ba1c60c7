"""A client's mistake is a 4xx that names it, and reaches no worker."""

import json
import random
import socket
from urllib.parse import urlsplit

import openai
import pytest

from dynamo_mm.errors import RequestError
from dynamo_mm.serving import body as reading
from tests.api.client import CLOCK, WEATHER, image_part, picture, text_part, user
from tests.api.scripted import scripted_server

CHAT = "/v1/chat/completions"


def schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def tool_with(parameters, **more):
    return [{"type": "function", "function": {"name": "f", "parameters": parameters, **more}}]


MISTAKES = [
    ("temperature", {"temperature": -1}),
    ("temperature", {"temperature": "NaN"}),
    ("temperature", {"temperature": True}),
    ("max_tokens", {"max_tokens": True}),
    ("prompt_logprobs", {"prompt_logprobs": False}),
    ("logit_bias.5", {"logit_bias": {"5": True}}),
    ("stop_token_ids[1]", {"stop_token_ids": [5, "6"]}),
    ("chat_template_kwargs.enable_thinking", {"chat_template_kwargs": {"enable_thinking": "no"}}),
    ("top_p", {"top_p": 1.5}),
    ("top_k", {"top_k": -2}),
    ("min_p", {"min_p": 2}),
    ("seed", {"seed": 2**64}),
    ("n", {"n": 0}),
    ("n", {"n": 129}),
    ("max_tokens", {"max_tokens": 0}),
    ("max_tokens", {"max_tokens": 4096}),
    ("min_tokens", {"min_tokens": 9, "max_tokens": 8}),
    ("repetition_penalty", {"repetition_penalty": 0}),
    ("logit_bias", {"logit_bias": {"99999": 1}}),
    ("logit_bias.5", {"logit_bias": {"5": 101}}),
    ("stop_token_ids", {"stop_token_ids": [99999]}),
    ("stop_token_ids[0]", {"stop_token_ids": [-1]}),
    ("stop[0]", {"stop": [""]}),
    ("top_logprobs", {"top_logprobs": 2}),
    ("top_logprobs", {"logprobs": True, "top_logprobs": 21}),
    ("kv_transfer_params", {"kv_transfer_params": {"remote_host": "x"}}),
    ("nvext.backend_instance_id", {"nvext": {"backend_instance_id": 1}}),
    ("maxTokens", {"maxTokens": 5}),
    ("temprature", {"temprature": 0}),
    ("top-p", {"top-p": 0.5}),
    ("max_new_tokens", {"max_new_tokens": 5}),
    ("functions", {"functions": [CLOCK["function"]]}),
    ("web_search_options", {"web_search_options": {}}),
    ("structured_outputs.grammar", {"structured_outputs": {"grammar": "root ::= a"}}),
    ("messages[0].tool_call", {"messages": [{"role": "assistant", "tool_call": [1]}]}),
    ("prompt_logprobs", {"prompt_logprobs": 21}),
    ("allowed_token_ids", {"allowed_token_ids": []}),
    ("allowed_token_ids", {"allowed_token_ids": [99999]}),
    ("allowed_token_ids", {"allowed_token_ids": [5], "guided_regex": "a"}),
    ("min_tokens", {"allowed_token_ids": [5], "stop_token_ids": [5], "min_tokens": 1}),
    ("bad_words[0]", {"bad_words": [" "]}),
    ("bad_words", {"bad_words": ["a"], "tools": [CLOCK]}),
    (
        "messages[0].content[0].file.file_id",
        {"messages": user([{"type": "file", "file": {"file_id": "f"}}])},
    ),
    ("modalities[0]", {"modalities": ["audio"]}),
    ("video_pruning_rate", {"video_pruning_rate": 1}),
    ("messages", {"messages": []}),
    ("messages[0].role", {"messages": [{"role": "robot", "content": "x"}]}),
    ("messages[0].content", {"messages": [{"role": "user"}]}),
    ("messages[0].content[0]", {"messages": user([{"type": "input_audio"}])}),
    ("messages[0].content[0]", {"messages": user([{"type": "image_url"}])}),
    ("messages[0].content[0].text", {"messages": user([text_part(3)])}),
    ("response_format", schema_format({"type": "thing"})),
    ("response_format", schema_format({"type": "array", "uniqueItems": True})),
    ("response_format", schema_format({"type": "integer", "minimum": 2, "maximum": 1})),
    ("response_format", schema_format({"$ref": "#/$defs/missing"})),
    ("response_format", schema_format({"$ref": "#"})),
    ("response_format", schema_format({"type": "string", "pattern": "^(?!a)"})),
    ("response_format", schema_format({"properties": dict.fromkeys(map(str, range(1001)), True)})),
    ("tools", {"tools": tool_with({"properties": {"a": {"pattern": "^(?!a)"}}}, strict=True)}),
    ("guided_json", {"guided_json": "{"}),
    ("guided_regex", {"guided_regex": "("}),
    ("guided_regex", {"guided_regex": "[a&&b]"}),
    ("guided_choice", {"guided_choice": []}),
    ("guided_choice", {"guided_regex": "a", "guided_choice": ["a"]}),
    ("ignore_eos", {"guided_regex": "a", "ignore_eos": True}),
    ("tools", {"tool_choice": "required"}),
    ("tools", {"tools": [CLOCK, CLOCK]}),
    ("tools", {"tools": tool_with({"type": "string"})}),
    ("tools", {"tools": tool_with({"properties": {"a": {"type": "thing"}}})}),
    ("tools", {"tools": tool_with({"not": {"required": ["a"]}}, strict=True)}),
    ("tool_choice", {"tools": [WEATHER], "tool_choice": CLOCK}),
]


@pytest.mark.parametrize(("param", "fields"), MISTAKES)
def test_a_mistake_is_refused_by_name_before_any_stream(scripted, param, fields):
    with pytest.raises(openai.BadRequestError) as caught:
        scripted.client.openai.chat.completions.create(
            model="tiny", messages=user("Hi"), stream=True, extra_body=fields
        )
    assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")
    assert not scripted.backend.generations


@pytest.mark.parametrize(
    ("prompt", "param", "cause"),
    [
        (["20", 19, "21"], "prompt[1]", "string"),
        ([20, 19, "21"], "prompt[2]", "integer"),
        ([[20], [True]], "prompt[1][0]", "integer"),
        (["a", "b", None], "prompt[2]", "string"),
        (["1"] * 1025, "prompt", "1024"),
    ],
)
def test_texts_and_token_ids_are_never_taken_for_each_other(scripted, prompt, param, cause):
    error = scripted.client.raw("/v1/completions", {"prompt": prompt}).json()["error"]
    assert error["param"] == param and cause in error["message"]


def test_a_number_in_quotes_is_that_number(scripted):
    scripted.client.chat(temperature="0.5", max_tokens=5.0)
    (sampling,) = scripted.backend.generations[0].choices
    assert (sampling.temperature, sampling.max_tokens) == (0.5, 5)


@pytest.mark.parametrize("length", [4096, 100_000, 20_000_000])
def test_a_prompt_over_the_context_is_refused(scripted, length):
    with pytest.raises(openai.BadRequestError, match="4096") as caught:
        scripted.client.chat("x" * length, stream=True)
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="4096"):
        scripted.client.openai.completions.create(model="tiny", prompt="x" * length)


def test_bad_media_and_media_for_a_text_model_are_refused(scripted_for):
    broken = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    for family, part in (("smolvlm", broken), ("llama", image_part(picture(0)))):
        with pytest.raises(openai.BadRequestError) as caught:
            scripted_for(family).client.chat(user([part]), stream=True)
        assert caught.value.param == "messages[0].content[0]"


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b"\xff\xfe",
        b"[" * 100_000,
        b'{"messages": [{"role": "user", "content": "\\ud83d"}',
        b'{"messages": [{"role": "user", "content": "a"}], "temperature": NaN}',
        b'{"messages": [{"role": "user", "content": "a"}], "temperature": 1e999}',
    ],
    ids=lambda body: repr(body[-20:]),
)
def test_a_body_that_is_no_proper_json_object_is_refused(scripted, body):
    reply = scripted.client.raw(CHAT, body)
    assert (reply.status, reply.json()["error"]["type"]) == (400, "invalid_request_error")


def test_unknown_models_and_routes_have_error_objects(scripted):
    with pytest.raises(openai.NotFoundError, match="tiny") as caught:
        scripted.client.chat(model="other")
    assert caught.value.code == "model_not_found"
    assert scripted.client.raw("/v1/images", {}).json()["error"]["type"] == "not_found_error"
    assert scripted.client.raw(CHAT).headers["Allow"] == "POST"


def test_what_clients_send_by_default_is_accepted(scripted):
    neutral = dict.fromkeys(["stop", "seed", "logprobs", "tools", "audio", "n", "stream_options"])
    neutral |= {"store": False, "user": "u", "metadata": {"a": "b"}, "top_k": -1, "best_of": 1}
    neutral |= {"response_format": {"type": "text"}, "modalities": ["text"], "logit_bias": {}}
    body = json.dumps({"messages": [{"role": "user", "content": "Hi", "name": ""}], **neutral})
    form = {"Content-Type": "application/x-www-form-urlencoded"}  # curl's, with a Windows file
    reply = scripted.client.raw(CHAT, body.encode("utf-8-sig"), form)
    assert reply.json()["choices"][0]["message"]["content"] == "ok"


def test_extreme_values_reach_workers_in_a_safe_form(scripted):
    scripted.client.chat(temperature=1e-40, seed=2**64 - 1, n=3)
    scripted.client.chat(temperature=1, top_k=2**31 - 1)
    scripted.client.chat(temperature=1)
    first, second, third = (generation.choices for generation in scripted.backend.generations)
    assert (first[0].temperature, first[0].seed, second[0].top_k) == (0, -1, 0)
    assert len({choice.seed for choice in (*first, *second, *third)}) == 5


def test_the_body_limit_is_exact_and_known_before_the_body_arrives(checkpoint):
    with scripted_server(checkpoint("llama"), max_body_size_mb=1) as server:
        body = json.dumps({"messages": user("Hi")}).encode().ljust(2**20)
        assert server.client.raw(CHAT, body).status == 200
        assert server.client.raw(CHAT, iter([body, b" "])).status == 413  # chunked
        address = urlsplit(server.client.url)
        with socket.create_connection((address.hostname, address.port), 10) as connection:
            head = f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nContent-Length: {2**20 + 1}\r\n\r\n"
            connection.sendall(head.encode())
            assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_body_of_millions_of_values_is_refused_unparsed(scripted):
    reply = scripted.client.raw("/v1/completions", b'{"prompt": [' + b"[]," * 1_100_000 + b"[]]}")
    assert reply.status == 413
    call = {"function": {"name": "f", "arguments": "[" + "[]," * 600_000 + '"'}}
    hidden = {"messages": [{"role": "assistant", "tool_calls": [call, call]}]}
    assert scripted.client.raw(CHAT, hidden).status == 413


def test_commas_in_strings_are_no_values(scripted, monkeypatch):
    table = '1,"[2]",{3},\\' * 500_000
    assert scripted.client.text(metadata={"table": table}) == "ok"
    monkeypatch.setattr(reading, "_SLICE_BYTES", 3)
    draw = random.Random(0)
    for _ in range(300):
        texts = ["".join(draw.choices('\\",[{a', k=6)) for _ in range(5)]
        monkeypatch.setattr(reading, "_MOST_VALUES", 5)
        reading.check_values(json.dumps(texts).encode())
        with pytest.raises(RequestError):
            reading.check_values(json.dumps([*texts, ""]).encode())
