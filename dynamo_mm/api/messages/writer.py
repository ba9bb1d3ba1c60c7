"""The replies of Anthropic's `/v1/messages` and `/v1/messages/count_tokens`, and its errors."""

from typing import Any, Literal

from aiohttp import web
from pydantic_core import from_json

from dynamo_mm.api.common.replies import Generated, ReplySchema
from dynamo_mm.api.http.endpoint import GENERATE, Endpoint, Writer, asking
from dynamo_mm.api.http.faults import ERROR_TYPES
from dynamo_mm.api.http.wire import CALLER, is_large, json_response
from dynamo_mm.api.http.wording import named_event
from dynamo_mm.api.messages.body import MessagesRequest
from dynamo_mm.errors import CONTEXT_LENGTH_IS, RequestError
from dynamo_mm.offload import offload
from dynamo_mm.serving.output.choice import Delta
from dynamo_mm.serving.run import Run
from dynamo_mm.serving.service import Service

_ANTHROPIC_TYPES = ERROR_TYPES | {413: "request_too_large", 503: "overloaded_error"}
# By block type: the type of its deltas, and their field.
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}
# Clients drop a thought that has no signature. Nothing checks it.
_SIGNATURE = "unsigned"


class AnthropicError(ReplySchema):
    type: Literal["error"]
    error: dict[Literal["type", "message"], str]


class AnthropicMessage(Generated):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[dict[str, Any]]
    stop_reason: Literal[
        "end_turn", "stop_sequence", "tool_use", "max_tokens", "model_context_window_exceeded"
    ]
    stop_sequence: str | None
    usage: dict[str, int]


class InputTokens(ReplySchema):
    input_tokens: int


def anthropic_error_body(error: RequestError) -> dict[str, Any]:
    general = "invalid_request_error" if error.status < 500 else "api_error"
    # Its clients look for these words.
    lead = "prompt is too long: " if str(error).startswith(CONTEXT_LENGTH_IS) else ""
    fault = {"type": _ANTHROPIC_TYPES.get(error.status, general), "message": lead + str(error)}
    return {"type": "error", "error": fault}


class _MessageWriter(Writer):
    """Builds the content blocks, and for a stream the events that tell of each change."""

    def __init__(self, service: Service, run: Run, request: MessagesRequest) -> None:
        self._run = run
        self._model = run.model
        self._extra_fields = request.nvext.extra_fields
        self._max_tokens = request.max_tokens
        self._hides_thoughts = bool(request.thinking and request.thinking.display == "omitted")
        self._blocks: list[tuple[dict[str, Any], list[str]]] = []  # each with its pieces
        self._ending: dict[str, Any] = {"stop_reason": None, "stop_sequence": None}
        self._events: list[str] = []

    def whole(self, deltas: list[Delta]) -> dict[str, Any]:
        self.events(deltas)
        content = [_filled(block, "".join(pieces)) for block, pieces in self._blocks]
        return self._message(content) | self._run.extension(self._extra_fields)

    def opening(self) -> str:
        message = self._message([])
        message["usage"]["output_tokens"] = 0
        return named_event({"type": "message_start", "message": message})

    def events(self, deltas: list[Delta]) -> str:
        for delta in deltas:
            if delta.reasoning:
                self._append("thinking", "" if self._hides_thoughts else delta.reasoning)
            if delta.content:
                self._append("text", delta.content)
            for call in delta.calls:
                if call.id:
                    self._open({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
                self._append("tool_use", call.arguments)
            if delta.finish_reason:
                self._finish(delta.finish_reason)
        text, self._events = "".join(self._events), []
        return text

    def closing(self) -> str:
        change = {"type": "message_delta", "delta": self._ending, "usage": self._usage()}
        change |= self._run.extension(self._extra_fields)
        return named_event(change) + named_event({"type": "message_stop"})

    def failure(self, error: RequestError) -> str:
        return named_event(anthropic_error_body(error))

    def _message(self, content: list[dict[str, Any]]) -> dict[str, Any]:
        head = {"id": self._run.id, "type": "message", "role": "assistant", "model": self._model}
        return {**head, "content": content, **self._ending, "usage": self._usage()}

    def _usage(self) -> dict[str, int]:
        usage = self._run.usage()
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return {
            "input_tokens": usage["prompt_tokens"] - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage["completion_tokens"],
        }

    def _emit(self, kind: str, **fields: Any) -> None:
        if self._run.streams:
            event = {"type": f"content_block_{kind}", "index": len(self._blocks) - 1, **fields}
            self._events.append(named_event(event))

    def _open(self, block: dict[str, Any]) -> None:
        self._close()
        self._blocks.append((block, []))
        self._emit("start", content_block=block)

    def _append(self, kind: str, text: str) -> None:
        if not self._blocks or self._blocks[-1][0]["type"] != kind:
            self._open(
                {"type": kind, kind: "", **({"signature": ""} if kind == "thinking" else {})}
            )
        if text:
            self._blocks[-1][1].append(text)
            delta_type, name = _DELTAS[kind]
            self._emit("delta", delta={"type": delta_type, name: text})

    def _close(self) -> None:
        if not self._blocks:
            return
        if self._blocks[-1][0]["type"] == "thinking":
            self._emit("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        self._emit("stop")

    def _finish(self, finish_reason: str) -> None:
        if not self._blocks and self._max_tokens != 0:
            self._append("text", "")
        self._close()
        (choice,) = self._run.choices
        if finish_reason == "length":
            is_asked = choice.tokens == self._max_tokens
            reason = "max_tokens" if is_asked else "model_context_window_exceeded"
        elif finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "end_turn" if choice.stop_string is None else "stop_sequence"
        stop = choice.stop_string if reason == "stop_sequence" else None
        self._ending = {"stop_reason": reason, "stop_sequence": stop}


def _filled(block: dict[str, Any], text: str) -> dict[str, Any]:
    if block["type"] == "tool_use":
        # The token limit may have cut the call short.
        return block | {"input": from_json(text or "{}", allow_partial=True)}
    signature = {"signature": _SIGNATURE} if block["type"] == "thinking" else {}
    return block | {block["type"]: text} | signature


async def count_tokens(request: web.Request) -> web.Response:
    async with asking(request, MessagesRequest, GENERATE) as (service, body):
        chat = await offload(is_large(request), lambda: body.chat(service))
        built = await service.prompts.chat(chat, request[CALLER].salt(), service.counting_limit)
    return json_response({"input_tokens": built.prompt.length})


MESSAGES = Endpoint(
    "messages", "msg_", MessagesRequest, _MessageWriter, id_headers=("X-Request-Id", "Request-Id")
)
