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
    if count < 2:
        return turns
    parts = [part for turn in turns[:count] for part in ("\n\n", *turn.parts)]
    return [Turn("system", _join_texts(parts[1:])), *turns[count:]]


def _join_texts(parts: list[Any]) -> list[Any]:
    joined: list[Any] = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        group = list(run)
        joined += ["".join(group)] if is_text else group
    return joined
