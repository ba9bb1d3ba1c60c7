"""Formats and tool calls hold on a random model: in every topology, preempted, and moved."""

import json
import re
from typing import Literal

import jsonschema
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from tests.api.client import CLOCK, WEATHER, image_part, picture, text_part
from tests.api.generation.harness import (
    FAMILY,
    QUESTION,
    TRACE,
    receipt_schema,
    schema_format,
    serving,
    texts,
)
from tests.support.local import TOPOLOGIES

DRAWS = {"temperature": 1, "seed": 3}
NAMED = {"type": "function", "function": {"name": "weather"}}
LONG = {"response_format": schema_format(receipt_schema(4)), "frequency_penalty": 0.2, **DRAWS}


def assert_valid(reply, schema):
    for choice in reply.choices:
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), schema)


@pytest.fixture(scope="module")
def receipts(api_for):
    """What an undisturbed aggregated worker writes for LONG."""
    reply = api_for("aggregated").chat(QUESTION, n=3, **LONG)
    assert_valid(reply, receipt_schema(4))
    return texts(reply)


def test_json_validates_and_is_the_same_in_every_topology(api, stream, receipts):
    assert texts(api.answer(QUESTION, stream=stream, n=3, **LONG)) == receipts


def test_json_object_gives_an_object(api, stream):
    # A random model would write keys for ever, so it is nudged to close what it opens.
    closers = api.raw("/tokenize", {"prompt": '"}'}).json()["tokens"]
    options = {"logit_bias": dict.fromkeys(closers, 6), "response_format": {"type": "json_object"}}
    assert_valid(api.answer(QUESTION, stream=stream, n=3, **DRAWS, **options), {"type": "object"})


def test_regexes_and_choices_hold(api, stream, reference):
    pattern, choices = r"\d{4}-(Jan|Feb|月)-[é-ü]{2}", ["cat", "cattle", "犬", 'a "b"']
    for options, holds in (
        ({"guided_regex": pattern}, re.compile(pattern, re.ASCII).fullmatch),
        ({"structured_outputs": {"choice": choices}}, choices.__contains__),
    ):
        said = texts(api.answer(QUESTION, stream=stream, n=8, **DRAWS, **options))
        assert all(map(holds, said))
        assert len(set(said)) > 1
        assert said == texts(reference.chat(QUESTION, n=8, **DRAWS, **options))


def test_the_official_client_parses_a_model_class(api):
    class Pet(pydantic.BaseModel):
        kind: Literal["cat", "dog"]
        asleep: bool

    reply = api.openai.chat.completions.parse(
        model="test", messages=QUESTION, response_format=Pet, seed=1
    )
    assert isinstance(reply.choices[0].message.parsed, Pet)


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_json_is_the_same_after_preemption(checkpoint, topology, receipts):
    engine = {"kv_max_tokens": 512}
    with serving(checkpoint(FAMILY), topology, engine=engine) as api, api.counting() as moved:
        assert texts(api.answer(QUESTION, stream=True, n=3, **LONG)) == receipts
    assert moved["preemptions"] > 0


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_json_is_the_same_across_a_workers_death(checkpoint, topology, receipts):
    role = "aggregated" if topology == "aggregated" else "decode"
    with serving(checkpoint(FAMILY), TOPOLOGIES[topology] | {role: 2}) as api:
        state = ChatCompletionStreamState()
        for count, chunk in enumerate(api.chat(QUESTION, stream=True, n=3, nvext=TRACE, **LONG)):
            state.handle_chunk(chunk)
            if count == 20:
                workers = api.deployment.workers.values()
                next(w for w in workers if w.role == role and w.server.stats.running).kill()
        assert texts(state.current_completion_snapshot) == receipts
        assert chunk.nvext["timing"]["migrations"] == 1


def calls(choice):
    assert choice.finish_reason == "tool_calls"
    assert len({call.id for call in choice.message.tool_calls}) == len(choice.message.tool_calls)
    made = [(c.function.name, json.loads(c.function.arguments)) for c in choice.message.tool_calls]
    for name, arguments in made:
        schema = {"weather": WEATHER["function"]["parameters"], "clock": {"const": {}}}[name]
        jsonschema.validate(arguments, schema)
    return made


@pytest.mark.parametrize("wanted", ["required", NAMED], ids=["required", "named"])
def test_forced_calls_are_valid_tool_calls(api, stream, reference, wanted):
    options = {"tools": [WEATHER, CLOCK], "tool_choice": wanted, "parallel_tool_calls": False}
    made = list(map(calls, api.answer(QUESTION, stream=stream, n=6, **DRAWS, **options).choices))
    names = {name for ((name, _),) in made}
    assert names == ({"weather", "clock"} if wanted == "required" else {"weather"})
    assert made == list(map(calls, reference.chat(QUESTION, n=6, **DRAWS, **options).choices))


def test_auto_mode_gives_text_or_a_call_as_the_model_writes(api, stream):
    options = {"tools": [CLOCK], "parallel_tool_calls": False, **DRAWS}
    choice = api.answer(QUESTION, stream=stream, max_tokens=8, **options).choices[0]
    assert choice.message.content
    assert not choice.message.tool_calls
    # Beside a format, one token decides between the two, and a bias can choose it.
    (opening,) = api.raw("/tokenize", {"prompt": "<"}).json()["tokens"]
    options |= {"guided_choice": ["no"], "stream": stream}
    called = api.answer(QUESTION, logit_bias={opening: 100}, **options)
    assert calls(called.choices[0]) == [("clock", {})]
    assert api.text(QUESTION, logit_bias={opening: -100}, **options) == "no"


def test_a_call_goes_back_with_an_image_as_its_result(api, reference):
    message = api.chat(QUESTION, tools=[WEATHER], tool_choice=NAMED).choices[0].message

    def follow_up(server, *parts):
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": parts}
        return server.chat([*QUESTION, message, result], tools=[WEATHER], max_tokens=6)

    parts = text_part("See:"), image_part(picture(5))
    plain, with_image = follow_up(api, parts[0]), follow_up(api, *parts)
    assert with_image.usage.prompt_tokens > plain.usage.prompt_tokens
    assert texts(plain) != texts(with_image) == texts(follow_up(reference, *parts))
