"""Words a response, and its events."""

import hashlib
from collections.abc import Callable
from typing import Any

from dynamo_mm.errors import RequestError
from dynamo_mm.server.http.events import named_event
from dynamo_mm.server.http.routes.generating import Writer
from dynamo_mm.server.http.wire import dumps
from dynamo_mm.server.output.choice import Delta
from dynamo_mm.server.output.logprobs import chat_logprob
from dynamo_mm.server.run import Run
from dynamo_mm.server.schema.responses import ResponsesRequest
from dynamo_mm.server.service import Service
from dynamo_mm.server.store.history import History
from dynamo_mm.server.store.shelf import Record

_ECHOED = {
    "background",
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
    "truncation",
    "user",
}
# By item type: the prefix of its id, and the stem of its events' names.
_ITEM_TYPES = {
    "message": ("msg_", "output_text"),
    "reasoning": ("rs_", "reasoning_text"),
    "function_call": ("fc_", "function_call_arguments"),
}


class ResponseWriter(Writer):
    """Builds the output items, and for a stream the events that tell of each change."""

    def __init__(
        self,
        service: Service,
        run: Run,
        request: ResponsesRequest,
        history: History,
        put: Callable[[Record], None] | None = None,
    ) -> None:
        self._run = run
        self._has_events = run.streams or request.background
        self._vocabulary = service.vocabulary
        self._extra_fields = request.nvext.extra_fields
        self._has_logprobs = history.chat.logprobs
        self._to_store = history.to_store
        self._put = put
        self._output: list[dict[str, Any]] = []
        self._response: dict[str, Any] = {
            "id": run.id,
            "object": "response",
            "created_at": run.created,
            "model": run.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "usage": None,
            "store": history.to_store is not None,
            **request.model_dump(include=_ECHOED, by_alias=True),
        }
        self._item: dict[str, Any] | None = None  # the one being written
        self._pieces: list[str] = []
        self._logprobs: list[dict[str, Any]] = []
        self._logprobs_sent = 0
        self._events: list[str] = []
        self._sequence_number = 0

    def whole(self, deltas: list[Delta]) -> dict[str, Any]:
        self.events(deltas)
        return self._response

    def opening(self) -> str:
        self._emit("response.created", response=self._response)
        self._emit("response.in_progress", response=self._response)
        return self._flush()

    def events(self, deltas: list[Delta]) -> str:
        for delta in deltas:
            if self._has_logprobs:
                self._logprobs.append(chat_logprob(self._vocabulary, delta.token))
            if delta.reasoning:
                self._append("reasoning", delta.reasoning)
            if delta.content:
                self._append("message", delta.content)
            for call in delta.calls:
                if call.id:
                    self._open(
                        "function_call",
                        call_id=self._new_id("call_")[:29],
                        name=call.name,
                        arguments="",
                    )
                if call.arguments:
                    self._append("function_call", call.arguments)
            if delta.finish_reason:
                self._finish("incomplete" if delta.finish_reason == "length" else "completed")
        return self._flush()

    def closing(self) -> str:
        self._emit(f"response.{self._response['status']}", response=self._response)
        return self._flush()

    def record(self) -> Record:
        output = {item["id"]: dumps(item).encode() for item in self._output}
        return Record(self._run.id, dumps(self._response).encode(), self._to_store or (), output)

    def keep(self) -> None:
        if self._put and self._to_store is not None:
            self._put(self.record())

    def failure(self, error: RequestError) -> str:
        fault = {"code": "server_error", "message": str(error)}
        self._response.update(status="failed", error=fault)
        # The official client raises only for an event that has an `error` field.
        self._emit("error", **fault, param=error.param, error=fault)
        return self.closing()

    def _new_id(self, prefix: str) -> str:
        """Not random, so that a frontend that takes the response over gives the same."""
        place = f"{self._run.id} {prefix} {len(self._output)}"
        return prefix + hashlib.sha256(place.encode()).hexdigest()[:32]

    def _emit(self, kind: str, **fields: Any) -> None:
        if self._has_events:
            event = {"type": kind, "sequence_number": self._sequence_number, **fields}
            self._events.append(named_event(event))
            self._sequence_number += 1

    def _emit_for(self, item: dict[str, Any], kind: str, **fields: Any) -> None:
        if item["type"] != "function_call":
            fields["content_index"] = 0
        index = len(self._output) - 1
        self._emit(f"response.{kind}", item_id=item["id"], output_index=index, **fields)

    def _flush(self) -> str:
        text, self._events = "".join(self._events), []
        return text

    def _open(self, kind: str, **fields: Any) -> dict[str, Any]:
        self._close("completed")
        item_id = self._new_id(_ITEM_TYPES[kind][0])
        self._item = item = {"id": item_id, "type": kind, "status": "in_progress", **fields}
        part = None
        if kind == "message":
            item.update(role="assistant", content=[])
            part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        elif kind == "reasoning":
            item.update(summary=[], content=[])
            part = {"type": "reasoning_text", "text": ""}
        self._emit("response.output_item.added", output_index=len(self._output), item=item)
        self._output.append(item)
        if part:
            item["content"].append(part)
            self._emit_for(item, "content_part.added", part=part)
        return item

    def _append(self, kind: str, text: str) -> None:
        item = self._item if self._item and self._item["type"] == kind else self._open(kind)
        self._pieces.append(text)
        fields = {"logprobs": self._logprobs[self._logprobs_sent :]} if kind == "message" else {}
        if kind != "message":
            self._logprobs.clear()  # only output text has a place for them
        self._logprobs_sent = len(self._logprobs)
        self._emit_for(item, f"{_ITEM_TYPES[kind][1]}.delta", delta=text, **fields)

    def _close(self, status: str) -> None:
        item, self._item = self._item, None
        if item is None:
            return
        text, self._pieces = "".join(self._pieces), []
        item["status"] = status
        done = f"{_ITEM_TYPES[item['type']][1]}.done"
        if item["type"] == "function_call":
            item["arguments"] = text
            self._emit_for(item, done, name=item["name"], arguments=text)
        else:
            fields: dict[str, Any] = {"text": text}
            if item["type"] == "message":
                fields["logprobs"], self._logprobs, self._logprobs_sent = self._logprobs, [], 0
            item["content"][0].update(fields)
            self._emit_for(item, done, **fields)
            self._emit_for(item, "content_part.done", part=item["content"][0])
        self._emit("response.output_item.done", output_index=len(self._output) - 1, item=item)

    def _finish(self, status: str) -> None:
        if not self._output:
            self._open("message")
        self._close(status)
        usage = self._run.usage()
        self._response.update(
            status=status,
            incomplete_details={"reason": "max_output_tokens"} if status == "incomplete" else None,
            usage={
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": {**usage["prompt_tokens_details"], "cache_write_tokens": 0},
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": usage["completion_tokens_details"],
                "total_tokens": usage["total_tokens"],
            },
            **self._run.extension(self._extra_fields),
        )
