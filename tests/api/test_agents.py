"""Requests in the shapes that Codex 0.177 and Claude Code 2.1 send."""

import json
import random

import openai
import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from dynamo_mm.api.responses.growing import GrowingResponse
from dynamo_mm.api.responses.tools import FreeformInput
from dynamo_mm.serving.output.markup import HERMES_CALLS
from tests.api.client import text_part, user
from tests.api.test_messages import create, last_prompt
from tests.api.test_responses import respond

QUERY = {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]}
PATCH = '*** Begin\n+"é" \\ 😀\n'
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: PATCH_RULE"}
FIND = {"type": "function", "name": "find", "strict": False, "parameters": QUERY}
CODEX_TOOLS = [
    FIND,
    {"type": "custom", "name": "apply_patch", "description": "Edits", "format": GRAMMAR},
    {"type": "namespace", "name": "notes", "description": "A notebook", "tools": [FIND]},
    {"type": "tool_search", "execution": "client", "description": "More", "parameters": QUERY},
    {"type": "web_search", "external_web_access": False},
]
CODEX_HINTS = {
    "reasoning": {"effort": "max", "summary": "auto", "context": "all_turns"},
    "text": {"verbosity": "low"},
    "truncation": "auto",
    "include": ["reasoning.encrypted_content"],
    "extra_body": {"client_metadata": {"turn_id": "1"}},
}
CALLS = HERMES_CALLS.write(
    ("apply_patch", {"input": PATCH}),
    ("notes__find", {"query": "a"}),
    ("tool_search", {"query": "b"}),
    ("find", {"query": "c"}),
)


@pytest.fixture
def server(scripted_for):
    return scripted_for("qwen2")


@pytest.mark.parametrize("stream", [False, True])
def test_each_kind_of_tool_is_called_in_its_own_way_and_answered(server, stream):
    server.backend.say(CALLS)
    reply = respond(server, stream, input="?", tools=CODEX_TOOLS, **CODEX_HINTS)
    prompt = last_prompt(server)
    assert "PATCH_RULE" in prompt and "A notebook" in prompt and "web_search" not in prompt
    patch, inner, search, outer = reply.output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", PATCH)
    assert (inner.namespace, inner.name, inner.arguments) == ("notes", "find", '{"query": "a"}')
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "b"})
    assert (outer.namespace, outer.name) == (None, "find")

    found = [{"type": "namespace", "name": "mail", "tools": [FIND | {"defer_loading": True}]}]
    results = [
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "patched"},
        {"type": "function_call_output", "call_id": inner.call_id, "name": "find", "output": "no"},
        *[{"type": "tool_search_output", "call_id": search.call_id, "tools": found}] * 2,
    ]
    server.backend.say(HERMES_CALLS.write(("mail__find", {"query": "d"})))
    hosted = {"type": "web_search_call", "id": "ws", "status": "completed"}
    respond(server, stream, input=[*user("?"), hosted, *reply.output, *results], tools=CODEX_TOOLS)
    resent = last_prompt(server)
    again = respond(server, stream, input=results, tools=CODEX_TOOLS, previous_response_id=reply.id)
    assert resent == last_prompt(server)
    assert '"notes__find", "arguments"' in resent and "patched" in resent and "*** Begin" in resent
    assert (again.output[0].namespace, again.output[0].name) == ("mail", "find")


def test_their_events_are_official_and_tell_the_whole_response(server):
    server.backend.say(CALLS)
    body = {"input": "?", "tools": CODEX_TOOLS, "stream": True}
    texts = server.client.raw("/v1/responses", body).body.decode().split("\n\n")[:-1]
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    events = [adapter.validate_json(text.partition("data: ")[2]) for text in texts]
    pieces = [e.delta for e in events if e.type == "response.custom_tool_call_input.delta"]
    assert len(pieces) > 5 and "".join(pieces) == PATCH
    whole = json.loads(texts[-1].partition("data: ")[2])["response"]["output"]
    assert GrowingResponse.after(texts[:-1]).output == whole  # as for a cancelled one


def test_a_freeform_input_can_be_cut_anywhere():
    draw = random.Random(0)
    for _ in range(500):
        text = "".join(draw.choices(['"', "\\", "u", "\n", "😀", "é", ":", "}"], k=8))
        source = json.dumps({"input": text}, ensure_ascii=draw.random() < 0.5)
        cuts, reader = sorted(draw.choices(range(len(source)), k=6)), FreeformInput()
        pieces = (source[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))
        assert "".join(map(reader.feed, pieces)) == text


def test_tools_can_come_as_an_item_and_be_chosen(server):
    items = [{"type": "additional_tools", "role": "developer", "tools": CODEX_TOOLS}, *user("?")]
    patch = {"type": "custom", "name": "apply_patch"}
    for choice in (patch, {"type": "allowed_tools", "mode": "required", "tools": [patch]}):
        respond(server, False, input=items, tool_choice=choice)
        grammar = server.backend.generations[-1].choices[0].grammar
        assert "apply_patch" in grammar and "find" not in grammar


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": CODEX_TOOLS, "tool_choice": {"type": "web_search"}}, "runs no tools"),
        ({"tools": CODEX_TOOLS[-1:], "tool_choice": "required"}, "no tools"),
        ({"tools": [{"type": "local_shell"}]}, "describe it as a function"),
        ({"input": [{"type": "compaction"}]}, "of the type .?'compaction.?' is not"),
        ({"tools": [FIND | {"type": "functoin"}]}, r"tools\[0\].type"),
        ({"tools": [*CODEX_TOOLS, FIND | {"name": "notes__find"}]}, "same name"),
    ],
)
def test_a_tool_that_cannot_be_served_is_refused(server, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        respond(server, False, **{"input": "?", **options})


def claude_code(server, mark, messages, **options):
    billing = text_part(f"x-anthropic-billing-header: cc_version=2.1; cch={mark};")
    tools = [
        {"name": "Search", "input_schema": QUERY, "input_examples": [{"query": "sample"}]},
        {"name": "Later", "input_schema": QUERY, "defer_loading": True},
        {"type": "web_search_20250305", "name": "web_search"},
    ]
    hints = {
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "max"},
        "metadata": {"user_id": "u"},
    }
    system = [billing, text_part("Help.")]
    create(server, True, messages, system=system, tools=tools, extra_body=hints | options)
    return last_prompt(server)


def test_claude_codes_turns_extend_one_prompt(scripted_for):
    server = scripted_for("thinker")
    first = [*user([text_part("Hi")]), {"role": "system", "content": [text_part("Today")]}]
    prompt = claude_code(server, "a1", first, thinking={"type": "adaptive", "display": "updates"})
    assert "sample" in prompt and "Today" in prompt and prompt.endswith("<think>\n")
    assert not any(word in prompt for word in ("billing", "Later", "web_search"))

    call = {"type": "tool_use", "id": "t", "name": "Search", "input": {"query": "q"}}
    answer = {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, call]}

    def after(content):
        result = {"type": "tool_result", "tool_use_id": "t", "content": content}
        chat = [*first, answer, *user([result, text_part("Go on")])]
        return claude_code(server, "b2", chat, thinking={"type": "between_tools"})

    assert after("nothing").startswith(prompt.removesuffix("<think>\n"))
    assert '"name": "Later"' in after([{"type": "tool_reference", "tool_name": "Later"}])


def test_system_messages_can_change_the_tools_and_expire(server):
    def change(kind, name):
        return {"type": kind, "tool": {"type": "tool_reference", "name": name}}

    changes = [change("tool_addition", "Later"), change("tool_removal", "Search")]
    passing = {"role": "system", "content": "Hurry", "clear_at": "next_user_message"}
    chat = [*user("?"), {"role": "system", "content": changes}, passing]
    prompt = claude_code(server, "", chat)
    assert "Later" in prompt and "Hurry" in prompt and "Search" not in prompt
    assert "Hurry" not in claude_code(server, "", [*chat, *user("?")])


@pytest.mark.parametrize("stream", [False, True])
def test_no_tokens_only_warm_the_cache(server, stream):
    reply = create(server, stream, max_tokens=0)
    assert (reply.content, reply.stop_reason, reply.usage.output_tokens) == ([], "max_tokens", 0)
    assert reply.usage.input_tokens == server.backend.generations[0].prompt.length
