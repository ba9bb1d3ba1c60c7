"""A chat's messages as a template is given them, and as the rewrites change them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from dynamo_mm.serving.ask import Call, Utterance
from dynamo_mm.serving.body import check_values, load_json


@dataclass(frozen=True)
class Slot:
    """The place of one image or clip."""

    modality: str


@dataclass
class Turn:
    role: str
    parts: list[Any]  # text, and a `MediaPart` until it is replaced by a `Slot` for each item
    is_string: bool = False  # whether the client sent a string and not a list
    fields: dict[str, Any] = field(default_factory=dict)  # what a template reads beside content


def turns_of(messages: Sequence[Utterance]) -> list[Turn]:
    arguments = (call.arguments for message in messages for call in message.calls)
    check_values(*(text.encode() for text in arguments if isinstance(text, str)))
    return list(map(_turn, messages))


def _turn(message: Utterance) -> Turn:
    fields = {
        "name": message.name,
        "tool_call_id": message.call_id,
        "reasoning_content": message.reasoning,
        "tool_calls": list(map(_call, message.calls)),
    }
    content = message.content or ""
    return Turn(
        "system" if message.role == "developer" else message.role,
        [content] if isinstance(content, str) else list(content),
        isinstance(content, str),
        {name: value for name, value in fields.items() if value},
    )


def _call(call: Call) -> dict[str, Any]:
    arguments = call.arguments
    with suppress(ValueError):  # a call that was cut off is still part of the history
        if isinstance(arguments, str):
            arguments = load_json(arguments.encode() or b"{}")
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def count_characters(value: Any) -> int:
    """A lower bound on the length of a JSON value, or of a turn's parts, as text."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(len, value)) + sum(map(count_characters, value.values()))
    return sum(map(count_characters, value)) if isinstance(value, list) else 1
