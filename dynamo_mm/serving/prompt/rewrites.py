"""Rewrites a chat into one that means the same, and that a given template can write."""

import hashlib
import json
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, groupby, zip_longest
from typing import Any

from dynamo_mm.serving.output.markup import CallFormat
from dynamo_mm.serving.prompt.conversation import Turn

_ID_LENGTH = 9
_TOOL_INSTRUCTIONS = (
    "You can call these functions:\n<tools>\n{tools}\n</tools>\n\n"
    "To call one, answer in this form, with its arguments as a JSON object:\n{example}"
)


def spell_out_tools(
    turns: list[Turn], tools: list[dict[str, Any]], role: str, form: CallFormat
) -> list[Turn]:
    """Write tools, calls and results as text, for a template that has no place for them.

    The list of tools goes into the first turn, which is given `role`.
    """
    spelled: list[Turn] = []
    follows_results = False
    for are_results, run in groupby(turns, lambda turn: turn.role == "tool"):
        group = list(run)
        if follows_results and group[0].role == "user":  # many templates make the roles alternate
            spelled[-1].parts = _join_texts([*spelled[-1].parts, "\n\n", *group.pop(0).parts])
        spelled += [_results_as_text(group)] if are_results else group
        follows_results = are_results
    for turn in spelled:
        if calls := turn.fields.pop("tool_calls", None):
            text = form.write(*((c["function"]["name"], c["function"]["arguments"]) for c in calls))
            turn.parts = _join_texts([*turn.parts, "\n" if any(turn.parts) else "", text])
    if tools:
        instructions = _TOOL_INSTRUCTIONS.format(
            tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
            example=form.write(("NAME", "ARGUMENTS")),
        )
        if spelled[0].role == role:
            spelled[0].parts = _join_texts([*spelled[0].parts, "\n\n" + instructions])
        else:
            spelled.insert(0, Turn(role, [instructions]))
    return spelled


def _results_as_text(results: Iterable[Turn]) -> Turn:
    wrapped = [("\n", "<tool_response>\n", *turn.parts, "\n</tool_response>") for turn in results]
    return Turn("user", _join_texts([*chain.from_iterable(wrapped)][1:]))


def shorten_call_ids(turns: list[Turn]) -> list[Turn]:
    """Mistral's ids are nine letters or digits, and some of its templates take no others."""

    def short(id_: str) -> str:
        is_short = len(id_) == _ID_LENGTH and id_.isascii() and id_.isalnum()
        return id_ if is_short else hashlib.sha256(id_.encode()).hexdigest()[:_ID_LENGTH]

    for turn in turns:
        for call in turn.fields.get("tool_calls", ()):
            call["id"] = short(call["id"])
        if turn.role == "tool":
            turn.fields["tool_call_id"] = short(turn.fields.get("tool_call_id", ""))
    return turns


def one_call_per_turn(turns: list[Turn]) -> list[Turn]:
    """Calls that were made together become turns of their own, each before its result."""
    rewritten: list[Turn] = []
    waiting = deque(turns)
    while waiting:
        turn = waiting.popleft()
        if len(calls := turn.fields.get("tool_calls", ())) < 2:
            rewritten.append(turn)
            continue
        places, results = {call["id"]: place for place, call in enumerate(calls)}, []
        while waiting and waiting[0].role == "tool":
            results.append(waiting.popleft())
        results.sort(key=lambda result: places.get(result.fields.get("tool_call_id"), len(calls)))
        callers = [Turn(turn.role, [""], True, {"tool_calls": [call]}) for call in calls]
        callers[0] = replace(turn, fields=turn.fields | callers[0].fields)
        rewritten += filter(None, chain.from_iterable(zip_longest(callers, results)))
    return rewritten


def text_before_calls(turns: list[Turn]) -> list[Turn]:
    """Gemma 4's template takes the text beside calls for the answer that follows their results."""
    rewritten: list[Turn] = []
    for turn in turns:
        if any(turn.parts) and (calls := turn.fields.pop("tool_calls", None)):
            rewritten += [turn, Turn(turn.role, [""], True, {"tool_calls": calls})]
        else:
            rewritten.append(turn)
    return rewritten


def system_in_last_question(turns: list[Turn]) -> list[Turn]:
    """That is its place for early Mistral models, whose templates lose it once a result follows."""
    questions = [turn for turn in turns if turn.role == "user"]
    if turns[0].role != "system" or not questions:
        return turns
    questions[-1].parts = _join_texts([*turns[0].parts, "\n\n", *questions[-1].parts])
    return turns[1:]


def join_opening_system_turns(turns: list[Turn]) -> list[Turn]:
    count = next((i for i, turn in enumerate(turns) if turn.role != "system"), len(turns))
    return [_merged(turns[:count]), *turns[count:]] if count else turns


def system_as_user(turns: list[Turn], start: int) -> list[Turn]:
    """Each stays in its place, so that the chat before it stays in the prefix cache."""
    later = (replace(t, role="user") if t.role == "system" else t for t in turns[start:])
    return [*turns[:start], *later]


def drop_empty_answers(turns: list[Turn]) -> list[Turn]:
    kept = (t for t in turns if t.role != "assistant" or any(t.parts) or "tool_calls" in t.fields)
    return list(kept)


def open_with_question(turns: list[Turn]) -> list[Turn]:
    """For a chat that begins with the assistant's greeting."""
    at = next((i for i, turn in enumerate(turns) if turn.role != "system"), len(turns))
    if at < len(turns) and turns[at].role == "user":
        return turns
    return [*turns[:at], Turn("user", [""], True), *turns[at:]]


def have_a_question(turns: list[Turn]) -> list[Turn]:
    return turns if any(turn.role == "user" for turn in turns) else open_with_question(turns)


def join_neighbours(turns: list[Turn], role: str) -> list[Turn]:
    joined: list[Turn] = []
    for is_meant, run in groupby(turns, lambda turn: turn.role == role):
        group = list(run)
        joined += [_merged(group)] if is_meant else group
    return joined


def questions_into_results(turns: list[Turn]) -> list[Turn]:
    """For Mistral, only the assistant may follow a result, and it may not be silent."""
    groups: list[list[Turn]] = []
    for turn in turns:
        if turn.role == "user" and groups and groups[-1][0].role == "tool":
            groups[-1].append(turn)
        else:
            groups.append([turn])
    return list(map(_merged, groups))


def arguments_as_objects(turns: list[Turn]) -> list[Turn]:
    """Those of a call that was cut off are only text."""
    for function in (call["function"] for t in turns for call in t.fields.get("tool_calls", ())):
        if not isinstance(function["arguments"], dict):
            function["arguments"] = {"arguments": function["arguments"]}
    return turns


def _merged(turns: list[Turn]) -> Turn:
    if len(turns) == 1:
        return turns[0]
    parts = [part for turn in turns if any(turn.parts) for part in ("\n\n", *turn.parts)]
    fields = {name: value for turn in reversed(turns) for name, value in turn.fields.items()}
    if calls := [call for turn in turns for call in turn.fields.get("tool_calls", ())]:
        fields["tool_calls"] = calls
    is_string = all(turn.is_string for turn in turns)
    return Turn(turns[0].role, _join_texts(parts[1:]) or [""], is_string, fields)


def _join_texts(parts: list[Any]) -> list[Any]:
    joined: list[Any] = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        group = list(run)
        joined += ["".join(group)] if is_text else group
    return joined
