"""`/v1/messages`, through Anthropic's client."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from dynamo_mm.errors import RequestError
from dynamo_mm.serving.output.markup import HERMES_CALLS
from tests.api.client import WEATHER, data_url, image_part, picture, text_part, user
from tests.api.scripted import scripted_server

FUNCTION = WEATHER["function"]
TOOL = {"name": "weather", "description": "The forecast", "input_schema": FUNCTION["parameters"]}
ARGUMENTS = {"city": "東京", "hourly": True}
THINK = {"type": "enabled", "budget_tokens": 1024}
both_ways = pytest.mark.parametrize("stream", [False, True])


def image_block(seed):
    data = data_url(picture(seed)).partition(",")[2]
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def client_of(url, key="none"):
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, timeout=60)


def create(server, stream, messages="?", key="none", **options):
    messages = user(messages) if isinstance(messages, str) else messages
    options = {"model": "tiny", "max_tokens": 200, "messages": messages, **options}
    with client_of(server.client.url, key) as client:
        if not stream:
            return client.messages.create(**options)
        with client.messages.stream(**options) as events:
            return events.get_final_message()


def last_prompt(server):
    return server.backend.tokenizer.decode(server.backend.generations[-1].prompt.token_ids)


@both_ways
def test_a_message_with_an_image_is_the_same_prompt_as_a_chat(scripted, stream):
    system = [text_part("Be brief.") | {"cache_control": {"type": "ephemeral"}}]
    asked = {"system": system, "messages": [*user([image_block(0)]), *user("What?")]}
    reply = create(scripted, stream, **asked)
    prompt = last_prompt(scripted)
    chat = user([image_part(picture(0)), text_part("What?")])
    assert prompt == scripted.prompt_text([{"role": "system", "content": "Be brief."}, *chat])
    assert (reply.content[0].text, reply.stop_reason, reply.usage.output_tokens) == (
        "ok",
        "end_turn",
        3,
    )
    with client_of(scripted.client.url) as client:
        counted = client.messages.count_tokens(model="tiny", **asked).input_tokens
    assert counted == reply.usage.input_tokens == scripted.backend.generations[0].prompt.length


@both_ways
def test_thinking_text_and_calls_are_blocks_that_can_be_sent_back(scripted_for, stream):
    server = scripted_for("thinker")
    call_text = HERMES_CALLS.write(("weather", ARGUMENTS))
    server.backend.say(f"Hm</think>Wait.\n{call_text}")
    reply = create(server, stream, tools=[TOOL], thinking=THINK)
    thought, text, use = reply.content
    assert (thought.thinking, text.text, use.name, use.input) == (
        "Hm",
        "Wait.",
        "weather",
        ARGUMENTS,
    )
    assert reply.stop_reason == "tool_use"

    result = {"type": "tool_result", "tool_use_id": use.id, "content": "down", "is_error": True}
    answered = {"role": "assistant", "content": reply.content}
    create(server, stream, [*user("?"), answered, *user([result, text_part("So?")])], tools=[TOOL])
    prompt = last_prompt(server)
    assert f"Wait.{call_text}<|im_end|>\n<|im_start|>tool\nError: down<|im_end|>" in prompt
    assert prompt.endswith("So?<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")


@both_ways
def test_each_ending_has_its_reason(scripted, stream):
    stopped = create(scripted, stream, stop_sequences=["k"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "o",
        "stop_sequence",
        "k",
    )
    assert create(scripted, stream, max_tokens=1).stop_reason == "max_tokens"
    scripted.backend.say("x" * 100)
    full = create(scripted, stream, "x" * 4050, max_tokens=8000)
    assert full.stop_reason == "model_context_window_exceeded"
    assert full.usage.input_tokens + full.usage.output_tokens == 4096


def test_a_call_that_is_cut_anywhere_still_has_an_object(scripted_for):
    server = scripted_for("thinker")
    server.backend.say(HERMES_CALLS.write(("weather", ARGUMENTS)))
    for count in range(1, len(server.backend.steps)):
        body = {"messages": user("?"), "tools": [TOOL], "max_tokens": count}
        Message.model_validate_json(server.client.raw("/v1/messages", body).body)


def test_a_last_assistant_turn_is_continued_and_formats_are_enforced(scripted_for):
    server = scripted_for("llama")
    create(server, False, [*user("?"), {"role": "assistant", "content": "It is"}])
    assert last_prompt(server).endswith("It is")
    create(server, False, tools=[TOOL], tool_choice={"type": "tool", "name": "weather"})
    form = {"type": "json_schema", "schema": FUNCTION["parameters"]}
    create(server, False, output_config={"format": form})
    assert all("hourly" in each.choices[0].grammar for each in server.backend.generations[1:])


def test_every_event_has_the_official_shape(scripted_for):
    server = scripted_for("thinker")
    server.backend.say("Hm</think>Wait." + HERMES_CALLS.write(("weather", ARGUMENTS)))
    body = {"messages": user("?"), "tools": [TOOL], "thinking": THINK, "stream": True}
    lines = server.client.raw("/v1/messages", body).body.splitlines()
    adapter = pydantic.TypeAdapter(RawMessageStreamEvent)
    events = [adapter.validate_json(line[6:]) for line in lines if line.startswith(b"data: ")]
    outline = [
        (e.type, getattr(e, "index", None)) for e in events if e.type != "content_block_delta"
    ]
    blocks = [(f"content_block_{kind}", index) for index in range(3) for kind in ("start", "stop")]
    assert outline == [
        ("message_start", None),
        *blocks,
        ("message_delta", None),
        ("message_stop", None),
    ]
    deltas = [event.delta for event in events if event.type == "content_block_delta"]
    assert json.loads("".join(getattr(each, "partial_json", "") for each in deltas)) == ARGUMENTS


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"extra_body": {"mcp_servers": [{}]}}, "invalid_request_error", "mcp_servers"),
        ({"messages": user("x" * 5000)}, "invalid_request_error", "prompt is too long"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "invalid_request_error", "tools"),
        ({"model": "claude"}, "not_found_error", "tiny"),
        ({"key": "wrong"}, "authentication_error", "key"),
    ],
)
def test_refusals_have_anthropics_shape(checkpoint, options, kind, cause):
    with scripted_server(checkpoint("llama"), api_key="none") as server:
        with pytest.raises(anthropic.APIStatusError, match=cause) as caught:
            create(server, True, **options)
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", kind)
        assert create(server, False, thinking=THINK).content[0].text == "ok"


def test_a_failure_mid_stream_raises(scripted):
    scripted.backend.say("a", RequestError("No worker is left.", 503))
    with pytest.raises(anthropic.APIError, match="overloaded_error"):
        create(scripted, True)
