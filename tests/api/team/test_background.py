"""Responses that outlive their connection."""

import openai
import pytest

from dynamo_mm.api.desks import Desks
from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.state.store import Store
from tests.api.scripted import HANG, scripted_server
from tests.support.waiting import wait_until

ALL_KINDS = ["reasoning", "message", "function_call"]


def ended(responses, response):
    wait_until(lambda: responses.retrieve(response.id).status not in ("queued", "in_progress"))
    return responses.retrieve(response.id)


def test_a_response_is_polled_and_then_continued(scripted):
    scripted.backend.say("one", HANG, " two")
    responses = scripted.client.openai.responses
    made = responses.create(model="", input="?", background=True)
    assert made.background and responses.retrieve(made.id).status == "in_progress"
    with pytest.raises(openai.ConflictError, match="still in progress"):
        responses.create(model="", input="And?", previous_response_id=made.id)
    scripted.loop.call_soon_threadsafe(scripted.backend.resume.set)
    done = ended(responses, made)
    assert (done.status, done.output_text) == ("completed", "one two") and done.usage.output_tokens
    assert responses.cancel(made.id) == done
    responses.create(model="", input="And?", previous_response_id=made.id)
    prompt = scripted.backend.generations[-1].prompt
    assert "one two" in scripted.backend.tokenizer.decode(prompt.token_ids)


def test_a_stream_that_was_dropped_is_taken_up_after_its_last_event(scripted):
    scripted.backend.say("one", HANG, " two")
    responses = scripted.client.openai.responses
    with responses.create(model="", input="?", background=True, stream=True) as stream:
        events = [next(stream) for _ in range(5)]
    scripted.loop.call_soon_threadsafe(scripted.backend.resume.set)
    key = events[0].response.id
    events += responses.retrieve(key, stream=True, starting_after=events[-1].sequence_number)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == "one two"
    assert list(responses.retrieve(key, stream=True)) == events
    with responses.stream(response_id=key, starting_after=2) as helper:
        assert helper.get_final_response().output_text == "one two"


@pytest.mark.parametrize(
    ("said", "kinds"),
    [
        ("", []),
        ("one", ["message"]),
        ('<think>so</think>one<tool_call>{"name": "f", "arguments": {"a": "b', ALL_KINDS),
    ],
)
def test_cancelling_stops_the_work_and_keeps_what_was_streamed(scripted_for, said, kinds):
    server = scripted_for("thinker")
    server.backend.say(said, HANG)
    responses, tokens = server.client.openai.responses, len(server.backend.steps) - 2
    tools = [{"type": "function", "name": "f", "parameters": {"type": "object"}}]
    options = {"background": True, "stream": True, "tools": tools, "top_logprobs": 1}
    with responses.create(model="", input="?", **options) as stream:
        events = [next(stream)]
        while not "".join(getattr(event, "delta", "") for event in events).endswith(said[-3:]):
            events.append(next(stream))
        cancelled = responses.cancel(events[0].response.id)
        events += stream
    assert server.backend.generations[0].closed.wait(10)
    assert (cancelled.status, [item.type for item in cancelled.output]) == ("cancelled", kinds)
    assert cancelled.output_text == ("one" if said else "")
    assert cancelled.usage.input_tokens == server.backend.generations[0].prompt.length
    assert cancelled.usage.output_tokens == tokens
    assert (events[-1].type, events[-1].response) == ("response.incomplete", cancelled)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [e.item for e in events if e.type == "response.output_item.done"] == cancelled.output
    assert responses.retrieve(cancelled.id) == cancelled
    if kinds == ALL_KINDS:
        assert cancelled.output[2].arguments == '{"a": "b'
        assert [item.status for item in cancelled.output[1:]] == ["completed", "incomplete"]
    elif said:
        assert [each.token for each in cancelled.output[0].content[0].logprobs] == list(said)


def test_a_failure_is_stored_and_a_mistake_is_refused_at_once(scripted):
    scripted.backend.say("one", RuntimeError("a secret"))
    responses = scripted.client.openai.responses
    failed = ended(responses, responses.create(model="", input="?", background=True))
    assert failed.status == "failed" and "secret" not in failed.error.message
    assert (failed.output_text, failed.usage.output_tokens) == ("one", 3)
    for mistake, cause in [({"store": False}, "stored"), ({"max_output_tokens": 10**6}, "context")]:
        with pytest.raises(openai.BadRequestError, match=cause):
            responses.create(model="", input="?", background=True, **mistake)
    scripted.backend.say("ok")
    with pytest.raises(openai.BadRequestError, match="Only a background"):
        responses.cancel(responses.create(model="", input="?").id)


def test_a_response_goes_on_after_a_restart_with_all_that_was_asked(checkpoint, tmp_path):
    schema = {"type": "object", "properties": {"a": {"enum": [None, 1]}}, "default": None}
    function = {"type": "function", "name": "f", "parameters": schema, "strict": False}
    custom = {"type": "custom", "name": "g", "format": {"type": "text"}}
    asked = {
        "instructions": "Be \U0001f600.",
        "tools": [
            function,
            {"type": "namespace", "name": "n", "description": "d", "tools": [custom]},
        ],
        "tool_choice": "none",
        "text": {"format": {"type": "json_schema", "name": "s", "schema": schema}},
        "metadata": {"a": "b"},
        "top_logprobs": 1,
        "extra_body": {"seed": 3, "logit_bias": {"5": 1.5}, "stop": ["zz"], "cache_salt": "s"},
    }
    config, seen = FrontendConfig("tiny"), []
    for said in (["one", HANG], ["two"]):
        with (
            Store(tmp_path, config) as store,
            scripted_server(checkpoint("llama"), desks=Desks(config, store)) as server,
        ):
            server.backend.say(*said)
            responses = server.client.openai.responses
            if not seen:
                made = responses.create(model="", input="?", background=True, **asked)
                with responses.retrieve(made.id, stream=True) as events:
                    next(event for event in events if getattr(event, "delta", "").endswith("e"))
            else:
                done = ended(responses, made)
            (generation,) = server.backend.generations
            seen.append(
                (generation.prompt.token_ids.tolist(), generation.prompt.salt, generation.choices)
            )
    assert seen[0] == seen[1] and done.output_text == "onetwo"
    assert [each.token for each in done.output[0].content[0].logprobs[:6]] == list("onetwo")
    changed = {"status", "output", "usage"}
    assert done.model_dump(exclude=changed) == made.model_dump(exclude=changed)
