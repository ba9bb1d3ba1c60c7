"""Anthropic's `POST /v1/messages` and `/v1/messages/count_tokens`."""

from typing import Any

from aiohttp import web
from pydantic_core import from_json

from dynamo_mm.errors import RequestError
from dynamo_mm.offload import offload
from dynamo_mm.server.catalog import Catalog
from dynamo_mm.server.http.faults import anthropic_error_body
from dynamo_mm.server.http.routes.generating import GENERATE, Endpoint, Writer
from dynamo_mm.server.http.routes.tokens import asking, counting_limit
from dynamo_mm.server.http.wire import CALLER, json_response
from dynamo_mm.server.output.choice import Delta
from dynamo_mm.server.run import Run
from dynamo_mm.server.schema.chat import ChatRequest
from dynamo_mm.server.schema.messages import MessagesRequest
from dynamo_mm.server.service import Service
from dynamo_mm.server.wording import named_event

# By block type: the type of its deltas, and their field.
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}
# Clients drop a thought that has no signature. Nothing checks it.
_SIGNATURE = "unsigned"
_INLINE_TURNS = 32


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
        if not self._blocks:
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


async def _as_chat(service: Service, request: MessagesRequest) -> ChatRequest:
    prompts = service.prompts
    blocks = sum(1 if isinstance(t.content, str) else len(t.content) for t in request.messages)
    return await offload(
        blocks > _INLINE_TURNS,
        lambda: request.as_chat(takes_effort=prompts.takes_effort, reasons=prompts.reasons),
    )


async def _start(service: Service, run: Run, request: MessagesRequest) -> Writer:
    # Clients must send max_tokens, and send what Anthropic's own models could write.
    await service.chat(run, await _as_chat(service, request), up_to_context=True)
    return _MessageWriter(service, run, request)


async def count_tokens(catalog: Catalog, request: web.Request) -> web.Response:
    async with asking(catalog, request, MessagesRequest, GENERATE) as (service, body):
        chat = await _as_chat(service, body)
        built = await service.prompts.chat(chat, request[CALLER].salt(), counting_limit(service))
    return json_response({"input_tokens": built.prompt.length})


MESSAGES = Endpoint("messages", "msg_", MessagesRequest, _start)
