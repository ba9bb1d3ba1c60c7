"""Every reasonable spelling of a call is read, wherever the stream is cut."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dynamo_mm.serving.ask import Function
from dynamo_mm.serving.output.markup import CALL_FORMATS, THOUGHT_FORMATS, Calls, Thinking
from dynamo_mm.serving.output.reply import ReplyParser
from tests.api.call_styles import STYLES

PARAMETERS = {
    "properties": {
        "s": {"type": "string"},
        "n": {"$ref": "#/$defs/count"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "level": {"enum": ["1", 2.5]},
        "list": {"type": "array"},
    },
    "$defs": {"count": {"type": "integer"}},
}
FUNCTIONS = [Function(name=name, parameters=PARAMETERS) for name in ("f", "weather", "clock")]
ONE = [("f", {"n": 1})]
seeded = settings(max_examples=200, derandomize=True, deadline=None)


def read(style, pieces, thinking=Thinking.NEVER, thought=THOUGHT_FORMATS[0], several=True):
    """The reasoning, the content, each call's name and arguments, and whether all are whole."""
    parser = ReplyParser(thinking, thought, Calls(CALL_FORMATS[style], FUNCTIONS, False, several))
    replies = [*(parser.feed(piece, False) for piece in pieces), parser.feed("", True)]
    calls = []
    for delta in (delta for reply in replies for delta in reply.calls):
        calls += [[delta.name, ""]] if delta.id else []
        calls[delta.index][1] += delta.arguments
    reasoning, content = "".join(r.reasoning for r in replies), "".join(r.content for r in replies)
    return reasoning, content, calls, parser.has_whole_calls


def calls_in(style, text, content="", **options):
    whole = read(style, [text], **options)
    assert whole == read(style, text, **options)
    assert (whole[1], whole[3]) == (content, True)
    return [(name, json.loads(arguments.encode())) for name, arguments in whole[2]]


@pytest.mark.parametrize("style", ["llama_json", "llama_python"])
@pytest.mark.parametrize(
    "text",
    [
        '{"name":"f","parameters":{"n":1}}',
        '{"name": "f", "arguments": {"n": 1}}',
        '{"parameters": {"n": 1}, "name": "f"}',
        '{\n  "name" : "f",\n  "parameters" : {\n    "n" : 1,\n  }\n}\n',
        '{"type": "function", "name": "f", "parameters": {"n": "1"}}',
        '{"type": "function", "function": {"name": "f", "arguments": "{\\"n\\": 1}"}, "id": "c"}',
        "{'function': 'f', 'parameters': {'n': 1}}",
        '{"name": "f", "parameters": {"n": 1}',
        '[{"name": "f", "parameters": {"n": 1}}]',
        '<|python_tag|>{"name": "f", "parameters": {"n": 1}}',
        '```json\n{"name": "f", "parameters": {"n": 1}}\n```',
        '<function=f>{"n": 1}</function>',
        "[f(n=1)]",
        '[ f( n = "1", ), ]',
        "<|python_start|>[f(n=1)]<|python_end|>",
    ],
)
def test_llamas_calls_are_read_in_any_spelling(style, text):
    assert calls_in(style, text) == ONE
    assert calls_in(style, f"See [1] {{.\n\n{text}", "See [1] {.") == ONE
    if text.count("{") == text.count("}"):
        assert calls_in(style, f"{text}; {text}") == ONE * 2
        assert calls_in(style, f"{text}\n{text}", several=False) == ONE


@pytest.mark.parametrize(
    ("style", "text"),
    [
        ("hermes", '<tool_call>{"arguments":{"n":1},"name":"f"}</tool_call>'),
        ("hermes", '<tool_call>\n{"name": "f", "parameters": {"n": 1}}'),
        ("hermes", "```tool_code\nf(n=1)\n```"),
        ("hermes", '```tool_call\n{"name": "f", "arguments": {"n": 1}}\n```'),
        ("xml", "<tool_call><function=f><parameter=n>1</parameter></function></tool_call>"),
        ("xml", "<function=f>\n<parameter=n>\n1\n</parameter>\n</function>"),
        ("nemotron", '<TOOLCALL>[{"name": "f", "arguments": "{\\"n\\": 1}"}]</TOOLCALL>\n'),
        ("mistral_args", '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"n": 1}'),
        ("mistral_args", '[TOOL_CALLS]f{"n": 1}'),
        ("mistral_list", '[TOOL_CALLS] [{"name": "f", "arguments": {"n": 1}, "id": "a1b2c3d4e"}]'),
        ("gemma", '<|tool_call>call:f{ <|"|>n<|"|>: 1 }<tool_call|>'),
    ],
)
def test_tagged_calls_are_read_in_other_spellings(style, text):
    assert calls_in(style, text) == ONE


@pytest.mark.parametrize("style", ["llama_json", "hermes"])
@pytest.mark.parametrize(
    "text",
    [
        '{"name": "f"}',
        '{"name": "other", "parameters": {}}',
        '{"name": "f", "description": "Does it", "parameters": {}}',
        '{"name": "f", "parameters": {"n": one}}',
        '{"name": "f", "parameters": {"s": "cut',
        "[f(see above)] and [f](http://a) or f(n=1) \n",
        "```json\n[1, {}]\n```",
        "<tool_call>no such thing</tool_call>",
        '{"parameters": ' + "[" * 2000,
    ],
)
def test_what_only_looks_like_a_call_stays_content(style, text):
    assert read(style, [text]) == read(style, text) == ("", text, [], False)


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("s", "12", "12"),
        ("s", '\n "a" \\n <b>\n', '\n "a" \\n <b>\n'),
        ("s", "", ""),
        ("n", "12", 12),
        ("maybe", "None", None),
        ("maybe", "true", "true"),
        ("level", "1", "1"),
        ("level", "2.5", 2.5),
        ("list", "[True, {'k': 'v'}]", [True, {"k": "v"}]),
        ("unlisted", "false", False),
        ("unlisted", "1 2", "1 2"),
    ],
)
def test_the_schema_tells_the_type_of_an_xml_value(key, text, value):
    call = f"<tool_call>\n<function=f>\n<parameter={key}>\n{text}\n</parameter>\n</function>"
    ((_, arguments),) = calls_in("xml", call)
    assert json.dumps(arguments) == json.dumps({key: value})


def gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(gemma, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


@seeded
@given(
    st.recursive(
        st.none()
        | st.booleans()
        | st.integers()
        | st.floats(allow_nan=False, allow_infinity=False)
        | st.text("a \"'\\\n\x00\x7f/{}[](),:=<é🌧\U000e0001", max_size=6),
        lambda inner: st.lists(inner) | st.dictionaries(st.text("ab_-", min_size=1), inner),
        max_leaves=6,
    )
)
def test_any_value_comes_through_each_syntax(value):
    expected = [("f", {"x": value})]
    assert calls_in("llama_python", f"[f(x={value!r})]") == expected
    assert calls_in("gemma", f"<|tool_call>call:f{gemma({'x': value})}<tool_call|>") == expected
    assert calls_in("mistral_args", f"[TOOL_CALLS]f[ARGS]{json.dumps({'x': value})}") == expected


@pytest.mark.parametrize("style", ["hermes", "xml", "gemma", "mistral_args"])
def test_a_long_argument_is_given_out_as_it_arrives(style):
    text = STYLES[style].text.replace("city", "s")
    _, content, calls, is_whole = read(style, text[: text.index("京")])
    assert (content, calls, is_whole) == ("", [["weather", '{"s": "東']], False)
    calls = Calls(CALL_FORMATS[style], FUNCTIONS, False, True)
    parser = ReplyParser(Thinking.NEVER, THOUGHT_FORMATS[0], calls)
    assert parser.feed(text[: text.index("京")], False).calls[0].arguments == '{"s": "東'


@pytest.mark.parametrize("style", STYLES)
@settings(seeded, max_examples=60)
@given(st.data())
def test_the_reply_does_not_depend_on_where_the_text_is_cut(style, data):
    thought, calls = data.draw(st.sampled_from(THOUGHT_FORMATS)), STYLES[style].text
    ends = st.integers(0, len(calls))
    pieces = (
        st.sampled_from([thought.opening, thought.closing, calls, "```json", *'\n a<[{}",'])
        | ends.map(lambda end: calls[:end])
        | ends.map(lambda end: calls[end:])
    )
    text = "".join(data.draw(st.lists(pieces, max_size=6)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    thinking = data.draw(st.sampled_from(Thinking))
    parts = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
    whole = read(style, [text], thinking, thought)
    assert whole == read(style, parts, thinking, thought) == read(style, text, thinking, thought)
    if whole[3]:
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in whole[2])
