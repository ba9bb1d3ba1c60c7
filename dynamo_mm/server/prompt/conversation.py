"""A request's messages in one plain form, with their media set apart."""

from dataclasses import dataclass, field
from typing import Any

from dynamo_mm.errors import RequestError
from dynamo_mm.media.parts import MediaPart
from dynamo_mm.server.schema import chat
from dynamo_mm.server.schema.base import load_json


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


def read_turns(messages: list[chat.Message]) -> list[Turn]:
    return [_turn(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _turn(message: chat.Message, param: str) -> Turn:
    role, content = message.role, message.content
    if role != "assistant" and content is None:
        raise RequestError(f"{param} has no content.", param=f"{param}.content")
    if role != "assistant" and message.tool_calls:
        raise RequestError("Only an assistant message has tool_calls.", param=f"{param}.tool_calls")
    fields = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": [_call(call) for call in message.tool_calls],
    }
    turn = Turn("system" if role == "developer" else role, [])
    turn.fields = {name: value for name, value in fields.items() if value}
    if content and isinstance(content, list):
        turn.parts = [_part(part, f"{param}.content[{i}]") for i, part in enumerate(content)]
    else:
        turn.parts, turn.is_string = [content or ""], True
    return turn


def _call(call: chat.ToolCall) -> dict[str, Any]:
    try:
        arguments = load_json(call.function.arguments.encode() or b"{}")
    except ValueError:  # a call that was cut off is still part of the history
        arguments = call.function.arguments
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _part(part: chat.Part, param: str) -> str | MediaPart:
    if isinstance(part, chat.TextPart):
        return part.text
    value = getattr(part, part.type)
    source = value.url if isinstance(value, chat.Link | chat.File) else value
    source = value.data if isinstance(value, chat.InputAudio) else source
    if not source and not part.uuid:
        raise RequestError(f"{param} has neither data nor a uuid.", param=param)
    detail = value.detail if isinstance(value, chat.ImageLink) else "auto"
    kind = "image_url" if part.type == "file" else part.type  # which takes any kind of media
    return MediaPart(kind, source, part.uuid, detail, param)


def count_characters(value: Any) -> int:
    """A lower bound on the length of a JSON value, or of a turn's parts, as text."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, dict):
        return sum(map(len, value)) + sum(map(count_characters, value.values()))
    return sum(map(count_characters, value)) if isinstance(value, list) else 1
