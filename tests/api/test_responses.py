"""`/v1/responses`, through the official client."""

import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from dynamo_mm.errors import RequestError
from dynamo_mm.serving.output.markup import HERMES_CALLS
from tests.api.client import WEATHER, data_url, image_part, picture, text_part, user

TOOL = {"type": "function", **WEATHER["function"]}
ARGUMENTS = {"city": "東京", "hourly": True}


def respond(server, stream, **options):
    responses = server.client.openai.responses
    if not stream:
        return responses.create(model="tiny", **options)
    with responses.stream(model="tiny", **options) as events:
        return [*events][-1].response


@pytest.mark.parametrize("stream", [False, True])
def test_an_input_with_an_image_is_the_same_prompt_as_a_chat(scripted, stream):
    parts = [
        {"type": "input_text", "text": "What?"},
        {"type": "input_image", "image_url": data_url(picture(0)), "detail": "low"},
    ]
    reply = respond(scripted, stream, instructions="Be brief.", input=user(parts))
    chat = user([text_part("What?"), image_part(picture(0), detail="low")])
    expected = scripted.prompt_for([{"role": "system", "content": "Be brief."}, *chat])
    assert scripted.backend.generations[0].prompt.token_ids.tolist() == expected.token_ids.tolist()
    assert (reply.output_text, reply.status) == ("ok", "completed")
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (expected.length, 3)


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_text_and_calls_are_items_that_can_be_sent_back(scripted_for, stream):
    server = scripted_for("thinker")
    call_text = HERMES_CALLS.write(("weather", ARGUMENTS))
    server.backend.say(f"<think>Hm</think>Wait.\n{call_text}")
    reply = respond(server, stream, input="?", tools=[TOOL])
    thought, message, call = reply.output
    assert (thought.content[0].text, message.content[0].text) == ("Hm", "Wait.")
    assert (call.name, json.loads(call.arguments)) == ("weather", ARGUMENTS)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "mild"}
    respond(server, stream, input=[*user("?"), *reply.output, result], tools=[TOOL])
    prompt = server.backend.tokenizer.decode(server.backend.generations[-1].prompt.token_ids)
    assert f"assistant\nWait.{call_text}<|im_end|>\n<|im_start|>tool\nmild" in prompt


def test_every_event_has_the_official_shape(scripted_for):
    server = scripted_for("thinker")
    server.backend.say("<think>Hm</think>Wait." + HERMES_CALLS.write(("weather", ARGUMENTS)))
    body = {"input": "?", "tools": [TOOL], "include": ["message.output_text.logprobs"]}
    Response.model_validate_json(server.client.raw("/v1/responses", body).body)
    lines = server.client.raw("/v1/responses", {**body, "stream": True}).body.splitlines()
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    events = [adapter.validate_json(line[6:]) for line in lines if line.startswith(b"data: ")]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    deltas = [event for event in events if event.type == "response.output_text.delta"]
    assert "".join(event.delta for event in deltas) == events[-1].response.output_text == "Wait."
    assert "".join(entry.token for event in deltas for entry in event.logprobs).endswith("Wait.")


@pytest.mark.parametrize("stream", [False, True])
def test_a_cut_answer_is_incomplete(scripted, stream):
    reply = respond(scripted, stream, input="?", max_output_tokens=1)
    assert (reply.output_text, reply.incomplete_details.reason) == ("o", "max_output_tokens")


def test_a_text_format_is_enforced(scripted):
    class Forecast(pydantic.BaseModel):
        mild: bool

    scripted.backend.say('{"mild": true}')
    reply = scripted.client.openai.responses.parse(model="tiny", input="?", text_format=Forecast)
    assert reply.output_parsed == Forecast(mild=True)
    assert "mild" in scripted.backend.generations[0].choices[0].grammar


@pytest.mark.parametrize("option", [{"conversation": "c"}, {"prompt": {"id": "p"}}])
def test_what_cannot_be_honoured_is_refused_by_name(scripted, option):
    with pytest.raises(openai.BadRequestError, match=next(iter(option))):
        respond(scripted, False, input="?", **option)


def test_a_failure_mid_stream_raises(scripted):
    scripted.backend.say("a", RequestError("No worker is left.", 503))
    with pytest.raises(openai.APIError, match="No worker"):
        respond(scripted, True, input="?")
