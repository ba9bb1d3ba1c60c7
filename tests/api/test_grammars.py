"""Whatever a grammar lets a model write is what the client asked for."""

import json
import random
import re

import jsonschema
import llguidance.hf
import numpy as np
import pytest
from llguidance import LLMatcher

from dynamo_mm.engine.grammar import ConstraintCompiler
from dynamo_mm.models.registry import open_model
from dynamo_mm.serving.output.markup import HERMES_CALLS
from tests.api.call_styles import STYLES
from tests.api.client import CLOCK, WEATHER

SCHEMA = WEATHER["function"]["parameters"]


def matcher_for(server, **options):
    server.backend.say("")
    server.client.chat(**options)
    grammar = server.backend.generations[-1].choices[0].grammar
    return LLMatcher(llguidance.hf.from_tokenizer(server.backend.tokenizer), grammar, log_level=0)


def accepts(server, matcher, text):
    matcher = matcher.deep_copy()
    ids = server.backend.tokenizer.encode(text) if isinstance(text, str) else text
    return matcher.consume_tokens(ids) and matcher.is_accepting()


def random_answers(server, **options):
    """Walk the grammar at random, and give the server's reading of each walk."""
    start, generator = matcher_for(server, **options), random.Random(0)
    for _ in range(12):
        matcher, ids = start.deep_copy(), []
        while not matcher.is_stopped():
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
            ids.append(int(generator.choice(allowed)))
            assert matcher.consume_token(ids[-1]), matcher.get_error()
        server.backend.say(*ids)
        yield server.client.chat(**options).choices[0]


@pytest.mark.parametrize("name", ["llama", "thinker"])
def test_json_always_validates(scripted_for, name):
    wanted = {"type": "json_schema", "json_schema": {"name": "w", "schema": SCHEMA}}
    for choice in random_answers(scripted_for(name), response_format=wanted):
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"propertyNames": {"type": "string"}}, {"k": 1}, {"k": "1"}),
        ({"propertyNames": {"type": "string", "enum": ["a", "b"]}}, {"b": 1}, {"c": 1}),
        ({"propertyNames": {"pattern": "^x"}}, {"xy": 1}, {"yx": 1}),
        ({"type": "string", "format": "cuid2", "pattern": "^[a-z]+$"}, "ab", "A"),
        ({"type": "array", "uniqueItems": False}, [1, 1], 1),
    ],
)
def test_zods_records_and_formats_are_enforced(scripted_for, schema, good, bad):
    server = scripted_for("llama")
    schema = {"type": "object", "additionalProperties": {"type": "number"}} | schema
    matcher = matcher_for(server, guided_json=schema)
    assert accepts(server, matcher, json.dumps(good))
    assert not accepts(server, matcher, json.dumps(bad))


@pytest.mark.parametrize("style", ["hermes", "xml", "gemma"])
@pytest.mark.parametrize("pattern", [r"^(?!\.)\w+$", r"\bOslo\b", r"^(a)\1$", "^[^]*$"])
def test_a_lax_tool_loses_only_the_pattern_that_cannot_be_enforced(scripted_for, style, pattern):
    server, text = scripted_for(style), {"type": "string"}
    names = {"city": text | {"pattern": pattern}, "hourly": {"type": "boolean"}}
    for city, is_taken in ((pattern, True), ("^Oslo$", False)):
        names["city"]["pattern"] = city
        function = {"name": "weather", "parameters": {"properties": names}}
        tools = [{"type": "function", "function": function}, CLOCK]
        matcher = matcher_for(server, tools=tools, tool_choice="required")
        assert accepts(server, matcher, STYLES[style].text) == is_taken


def test_a_worker_follows_a_thousand_optional_properties(scripted_for, checkpoint):
    server = scripted_for("llama")
    matcher_for(server, guided_json={"properties": {f"p{n}": {} for n in range(1000)}})
    compiler = ConstraintCompiler(open_model(checkpoint("llama")))
    grammar, _ = compiler.compile(server.backend.generations[-1].choices[0], [])
    for token in server.backend.tokenizer.encode('{"p0": 1, "p999": 2}'):
        assert not grammar.forbidden()[token]
        grammar.accept([token])


def test_regexes_and_choices_are_taken_literally(scripted_for):
    server = scripted_for("llama")
    pattern = '\\d{2}/[é\n]"\\\\/ \\/%ignore'
    for choice in random_answers(server, structured_outputs={"regex": pattern}):
        assert re.fullmatch(pattern, choice.message.content, re.ASCII)
    choices = ['a"b', "a", "🌧\n", "x|y\\", "\x7f\u2028"]
    said = {choice.message.content for choice in random_answers(server, guided_choice=choices)}
    assert len(said) > 2
    assert said <= set(choices)


PAIR = {"type": "object", "properties": {"a": {"type": "integer"}}}


def test_listed_keys_are_the_only_ones_unless_the_schema_wants_more(scripted_for):
    server = scripted_for("llama")
    listed, more = {"a": 1}, {"a": 1, "b": 2}

    def allows(schema, value):
        return accepts(server, matcher_for(server, guided_json=schema), json.dumps(value))

    nested = {"items": {"anyOf": [{"$ref": "#/$defs/pair"}]}, "$defs": {"pair": PAIR}}
    assert allows(PAIR, listed) and not allows(PAIR, more)
    assert allows(nested, [listed]) and not allows(nested, [more])
    for schema in (
        {"type": "object"},
        PAIR | {"additionalProperties": True},
        PAIR | {"required": ["b"]},
        PAIR | {"anyOf": [{"required": ["b"]}]},
        {"allOf": [{"$ref": "#/$defs/pair"}, {"required": ["b"]}], "$defs": {"pair": PAIR}},
    ):
        assert allows(schema, more), schema
    for parameters, arguments in ((PAIR, listed), ({"type": "object", "properties": {}}, {})):
        tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
        matcher = matcher_for(server, tools=[tool])
        assert accepts(server, matcher, HERMES_CALLS.write(("f", arguments)))
        assert not accepts(server, matcher, HERMES_CALLS.write(("f", more)))


def test_whitespace_is_bounded(scripted_for):
    server = scripted_for("llama")
    loose = {"type": "object", "x-guidance": {"whitespace_pattern": " +"}}
    for options in ({"response_format": {"type": "json_object"}}, {"guided_json": loose}):
        matcher = matcher_for(server, **options)
        assert accepts(server, matcher, json.dumps({"a": [1, {"b": 2}]}, indent=4))
        assert not accepts(server, matcher, "{" + " " * 40 + "}")
        assert not accepts(server, matcher, "{" + "\n" * 4 + "}")
        assert not accepts(server, matcher, "[]")


@pytest.mark.parametrize("name", ["llama", "thinker", "llama_json"])
@pytest.mark.parametrize(
    "wanted", ["required", {"type": "function", "function": {"name": "weather"}}]
)
def test_forced_calls_always_parse(scripted_for, name, wanted):
    names = set()
    for choice in random_answers(scripted_for(name), tools=[WEATHER, CLOCK], tool_choice=wanted):
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert wanted == "required" or len(choice.message.tool_calls) == 1
        for call in choice.message.tool_calls:
            names.add(call.function.name)
            schema = SCHEMA if call.function.name == "weather" else {"const": {}}
            jsonschema.validate(json.loads(call.function.arguments), schema)
    assert names == ({"weather", "clock"} if wanted == "required" else {"weather"})


@pytest.mark.parametrize("name", ["llama", "thinker"])
def test_auto_mode_allows_any_text_but_only_valid_calls(scripted_for, name):
    server = scripted_for(name)
    call = HERMES_CALLS.write(("clock", {}))
    several = matcher_for(server, tools=[WEATHER, CLOCK])
    single = matcher_for(server, tools=[WEATHER, CLOCK], parallel_tool_calls=False)
    for text in ("", "Any <b>text</b> {", call, f"Wait.\n{call}", f"<think>a</think>\n\n{call}"):
        assert accepts(server, several, text) and accepts(server, single, text), text
    assert accepts(server, several, f"{call}\n{call}")
    assert not accepts(server, single, f"{call}\n{call}")
    for bad in (HERMES_CALLS.write(("weather", {})), HERMES_CALLS.write(("other", {}))):
        assert not accepts(server, several, bad)
        spelled = [id_ for c in bad for id_ in server.backend.tokenizer.encode(c)]
        assert not accepts(server, several, spelled)


def test_a_format_and_tools_allow_either(scripted_for):
    server = scripted_for("llama")
    matcher = matcher_for(server, tools=[CLOCK], response_format={"type": "json_object"})
    texts = ["{}", HERMES_CALLS.write(("clock", {})), "text"]
    assert [accepts(server, matcher, text) for text in texts] == [True, True, False]
