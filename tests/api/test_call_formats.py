"""A model's template decides how its calls and its reasoning are asked for, read and sent back."""

import json

import jsonschema
import openai
import pytest

from tests.api.call_styles import ARGUMENTS, STYLES
from tests.api.client import CLOCK, WEATHER, image_part, picture, text_part, user
from tests.api.test_grammars import accepts, matcher_for, random_answers

TOOLS = [WEATHER, CLOCK]
OWN_SYNTAX = ["xml", "gemma", "llama_python"]
SHORT = {"type": "string", "maxLength": 3}
SMALL = {"type": "integer", "minimum": -5, "maximum": 20}
RICH = {
    "type": "object",
    "properties": {
        "text": SHORT | {"minLength": 1},
        "code": {"type": "string", "pattern": r"^\d\d$|^x/", "maxLength": 3},
        "day": {"type": "string", "format": "date"},
        "maybe": {"anyOf": [SHORT, {"type": "null"}]},
        "level": {"enum": ["low", "lower", 2, None]},
        "flag": {"type": "boolean"},
        "odd: <key>": SMALL,
        "Tree": {"$ref": "#/$defs/tree"},
        "pair": {"type": "array", "items": SHORT, "minItems": 1, "maxItems": 2},
    },
    "required": ["code", "Tree"],
    "additionalProperties": False,
    "$defs": {
        "tree": {
            "type": "object",
            "properties": {"size": SMALL, "child": {"$ref": "#/$defs/tree"}},
            "additionalProperties": False,
        }
    },
}


def tool_with(parameters, **more):
    return {"type": "function", "function": {"name": "f", "parameters": parameters, **more}}


def made(message):
    return [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls]


def results_of(message):
    return [
        {"role": "tool", "tool_call_id": call.id, "content": f"{call.function.name} says"}
        for call in message.tool_calls
    ]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("style", STYLES)
def test_calls_are_read_and_sent_back_as_the_model_wrote_them(scripted_for, style, stream):
    server, text = scripted_for(style), STYLES[style].text
    server.backend.say("Let me look.\n\n" + text)
    choice = server.client.answer(stream=stream, tools=TOOLS).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("Let me look.", "tool_calls")
    assert made(choice.message) == [("weather", ARGUMENTS), ("clock", {})]
    history = [*user("?"), choice.message.model_dump(), *results_of(choice.message)]
    prompt = server.prompt_text(history, tools=TOOLS)
    assert f"Let me look.{text}<|im_end|>\n<|im_start|>tool\nweather says" in prompt


@pytest.mark.parametrize("style", [name for name in STYLES if name != "llama_json"])
def test_the_grammar_allows_the_models_own_spelling(scripted_for, style):
    server, text = scripted_for(style), STYLES[style].text
    forced = {"tools": TOOLS, "tool_choice": "required"}
    assert accepts(server, matcher := matcher_for(server, **forced), text)
    assert not accepts(server, matcher, text.replace("東京", "Rome"))
    assert not accepts(server, matcher_for(server, **forced, parallel_tool_calls=False), text)
    if style != "llama_python":
        matcher = matcher_for(server, tools=TOOLS)
        assert accepts(server, matcher, "Hm. " + text) and accepts(server, matcher, "Hm.")
        assert not accepts(server, matcher, "Hm. " + text.replace("東京", "Rome"))


@pytest.mark.parametrize("style", STYLES)
def test_whatever_the_grammar_allows_is_a_valid_call(scripted_for, style):
    keys, tools = set(), [tool_with(RICH, strict=True)]
    checker = jsonschema.FormatChecker(["date"])
    for choice in random_answers(scripted_for(style), tools=tools, tool_choice="required"):
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        for _, arguments in made(choice.message):
            jsonschema.validate(arguments, RICH, format_checker=checker)
            keys |= arguments.keys()
    assert len(keys) > len(RICH["required"])


@pytest.mark.parametrize(
    ("style", "text"),
    [
        (
            "gemma",
            '<|tool_call>call:f{a:<|"|><|"|>,b:[1,{k:<|"|>"\n\\<|"|>},null]}<tool_call|>',
        ),
        (
            "xml",
            "<tool_call>\n<function=f>\n<parameter=a>\n\n</parameter>\n<parameter=b>\n"
            '[1, {"k": "\\"\\n\\\\"}, null]\n</parameter>\n</function>\n</tool_call>',
        ),
        ("llama_python", '[f(a="", b=[1, {"k": "\\"\\n\\\\"}, null])]'),
    ],
)
def test_an_open_schema_takes_any_arguments(scripted_for, style, text):
    server = scripted_for(style)
    options = {"tools": [tool_with({"required": ["a"]})], "tool_choice": "required"}
    assert accepts(server, matcher_for(server, **options), text)
    server.backend.say(text)
    message = server.client.chat(**options).choices[0].message
    assert made(message) == [("f", {"a": "", "b": [1, {"k": '"\n\\'}, None]})]


@pytest.mark.parametrize("style", OWN_SYNTAX)
def test_a_schema_that_cannot_be_enforced_is_refused(scripted_for, style):
    client = scripted_for(style).client

    def ask(parameters, **more):
        client.chat(tools=[tool_with(parameters, **more)], tool_choice="required")

    ask({"minProperties": 1})
    with pytest.raises(openai.BadRequestError, match="minProperties"):
        ask({"minProperties": 1}, strict=True)
    for bad in ({"type": "thing"}, {"$ref": "#/none"}, {"pattern": 5}, {"maxLength": "x"}, 7):
        with pytest.raises(openai.BadRequestError, match="tools cannot be enforced"):
            ask({"properties": {"a": bad}})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("style", "thought"),
    [("gemma", "<|channel>thought\nHm.\n<channel|>"), ("mistral_args", "[THINK]Hm.[/THINK]")],
)
def test_each_familys_reasoning_comes_apart(scripted_for, style, thought, stream):
    server = scripted_for(style)
    for text, options in ((thought + "Yes", {}), (thought + STYLES[style].text, {"tools": TOOLS})):
        server.backend.say(text)
        message = server.client.answer(stream=stream, **options).choices[0].message
        assert (message.reasoning_content, message.content or "Yes") == ("Hm.", "Yes")
        assert len(message.tool_calls or []) == len(options) * 2
    assert accepts(server, matcher_for(server, tools=TOOLS, tool_choice="required"), text)
    answer = {"role": "assistant", "content": "Yes", "reasoning_content": "Hm."}
    assert thought + "Yes" in server.prompt_text([*user("?"), answer, *user("?")])


def two_calls(server, style="hermes"):
    server.backend.say("Wait." + STYLES[style].text)
    message = server.client.chat(tools=TOOLS).choices[0].message
    return [*user("?"), message.model_dump(), *reversed(results_of(message))]


def in_order(text, *pieces):
    places = [text.index(piece) for piece in pieces]
    return places == sorted(places)


def test_a_template_that_takes_one_call_gets_each_before_its_result(scripted_for):
    server = scripted_for("one_call")
    text = server.prompt_text(two_calls(server))
    assert in_order(text, "Wait.", '"weather"', "weather says", '"clock"', "clock says")


def test_text_beside_calls_stays_ahead_of_their_results(scripted_for):
    server = scripted_for("text_last")
    assert in_order(server.prompt_text(two_calls(server)), "Wait.", '"weather"', "weather says")


def test_the_system_message_outlasts_a_result(scripted_for):
    server = scripted_for("forgetful")
    messages = [{"role": "system", "content": "Be brief."}, *two_calls(server)]
    assert "user\nBe brief.\n\n?<|im_end|>" in server.prompt_text(messages, tools=TOOLS)


def test_tools_reach_a_template_whose_roles_alternate_in_the_vocabularys_format(scripted_for):
    server = scripted_for("alternating")
    text = server.prompt_text([*two_calls(server, "mistral_list"), *user("And?")], tools=TOOLS)
    example = '[TOOL_CALLS][{"name": "NAME"'
    assert in_order(text, example, STYLES["mistral_list"].text, "weather says", "And?")
    opening = [{"role": "system", "content": "A"}, {"role": "developer", "content": "B"}]
    assert "system\nA\n\nB" in server.prompt_text([*opening, *user("?")])


def test_llama_4_takes_tools_beside_an_image(scripted_for):
    server = scripted_for("llama4")
    messages = user([image_part(picture(0)), text_part("Where?")])
    text = server.prompt_text(messages, tools=TOOLS)
    assert in_order(text, "The forecast", "<|image_start|>", "Where?<|eot|>")
    assert "'type'" not in text and "<tool_call>" not in text


@pytest.mark.parametrize("style", ["gemma", "mistral_args"])
def test_tags_in_a_users_text_stay_text(scripted_for, style):
    server = scripted_for(style)
    tags = server.backend.tokenizer.convert_tokens_to_ids(list(STYLES[style].tokens))
    assert not {*server.prompt_for(user(STYLES[style].text), tools=TOOLS).token_ids} & {*tags}
