"""A response of `/v1/responses` as it grows, and the events that tell of each change."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from pydantic_core import from_json

from dynamo_mm.api.http.wording import Text, long_event, named_event
from dynamo_mm.errors import RequestError

# By item type: the prefix of its id, and the stem of its events' names.
_ITEM_TYPES = {
    "message": ("msg_", "output_text"),
    "reasoning": ("rs_", "reasoning_text"),
    "function_call": ("fc_", "function_call_arguments"),
    "custom_tool_call": ("ctc_", "custom_tool_call_input"),
    "tool_search_call": ("tsc_", ""),  # it has none
}
_CALL_FIELDS = {"function_call": "arguments", "custom_tool_call": "input"}
_BY_DELTA_EVENT = {f"response.{stem}.delta": kind for kind, (_, stem) in _ITEM_TYPES.items()}


@dataclass(frozen=True)
class _LazyLogprobs:
    """Worded anew wherever they are written, since the words take far more memory."""

    word: Callable[[Any], Any]
    tokens: Sequence[Any]

    def __iter__(self) -> Iterator[Any]:
        return map(self.word, self.tokens)


def error_event(error: RequestError) -> dict[str, Any]:
    fault = {"code": "server_error", "message": str(error)}
    # The official client raises only for an event that has an `error` field.
    return {"type": "error", **fault, "param": error.param, "error": fault}


class GrowingResponse:
    def __init__(
        self, fields: dict[str, Any], word_logprob: Callable[[Any], Any], *, has_events: bool
    ) -> None:
        self.fields = fields
        self.output: list[dict[str, Any]] = fields["output"]
        self.logprobs: list[Any] = []  # of the item that is being written
        self._word_logprob = word_logprob
        self._has_events = has_events
        self._item: dict[str, Any] | None = None
        self._pieces: list[str] = []
        self._logprobs_sent = 0
        self._events: list[Text] = []
        self._sequence_number = 0

    @classmethod
    def after(cls, events: Sequence[str]) -> Self:
        """An unfinished response, as the reader of these events knows it."""
        read = (json.loads(event.partition("\ndata: ")[2]) for event in events)
        response = cls(next(read)["response"], lambda worded: worded, has_events=False)
        for event in read:
            if event["type"] == "response.output_item.added" and "call_id" in event["item"]:
                response.open_call(event["item"])
            elif event["type"] == "response.output_item.done":
                response._close("completed")
                response.output[-1] = event["item"]  # with the logprobs of tokens that had no text
            elif kind := _BY_DELTA_EVENT.get(event["type"]):
                response.logprobs += event.get("logprobs", ())
                response.append(kind, event["delta"])
        response._has_events, response._sequence_number = True, len(events)
        return response

    def take_events(self) -> list[Text]:
        events, self._events = self._events, []
        return events

    def begin(self) -> None:
        """Its events must be written before the response changes."""
        self._emit_final({"type": "response.created", "response": self.fields})
        self._emit_final({"type": "response.in_progress", "response": self.fields})

    def open_call(self, item: Mapping[str, Any]) -> None:
        kind = item["type"]
        empty: Any = {_CALL_FIELDS[kind]: ""} if kind in _CALL_FIELDS else {"arguments": {}}
        self._open(kind, **{"call_id": self._new_id("call_")[:29], **item, **empty})

    def append(self, kind: str, text: str) -> None:
        item = self._item if self._item and self._item["type"] == kind else self._open(kind)
        self._pieces.append(text)
        fields: dict[str, Any] = {"delta": text}
        if kind == "message":
            fields["logprobs"] = map(self._word_logprob, self.logprobs[self._logprobs_sent :])
        else:
            self.logprobs.clear()  # only output text has a place for them
        self._logprobs_sent = len(self.logprobs)
        if stem := _ITEM_TYPES[kind][1]:
            self._emit(self._about(item, f"{stem}.delta", **fields))

    def end(self, status: str, **fields: Any) -> None:
        """`status` is completed, incomplete or cancelled."""
        if not self.output and status != "cancelled":
            self._open("message")
        # The API has no event for a cancelled response, and its clients refuse unknown ones.
        outcome = "completed" if status == "completed" else "incomplete"
        self._close(outcome)
        self.fields.update(fields, status=status)
        self._emit_final({"type": f"response.{outcome}", "response": self.fields})

    def take_back_end(self) -> None:
        """While its event has not been taken."""
        if self._events:
            self._events.pop()
            self._sequence_number -= 1

    def fail(self, error: RequestError, usage: Mapping[str, Any]) -> None:
        # No event says that the item is done, or a client would act on half a call.
        has_events, self._has_events = self._has_events, False
        self._close("incomplete")
        self._has_events, event = has_events, error_event(error)
        self.fields.update(status="failed", error=event["error"], usage=usage)
        self._emit(event)
        self._emit_final({"type": "response.failed", "response": self.fields})

    def _new_id(self, prefix: str) -> str:
        """Not random, so that whoever takes the response over gives the same."""
        place = f"{self.fields['id']} {prefix} {len(self.output)}"
        return prefix + hashlib.sha256(place.encode()).hexdigest()[:32]

    def _emit(self, event: dict[str, Any], word: Callable[[Any], Text] = named_event) -> None:
        if self._has_events:
            number = {"type": event["type"], "sequence_number": self._sequence_number}
            self._events.append(word(number | event))
            self._sequence_number += 1

    def _emit_final(self, event: dict[str, Any]) -> None:
        """For one that may be large, and whose fields stay as they are."""
        self._emit(event, lambda fields: long_event(fields, event["type"]))

    def _about(self, item: dict[str, Any], kind: str, **fields: Any) -> dict[str, Any]:
        if "content" in item:
            fields["content_index"] = 0
        place = {"item_id": item["id"], "output_index": len(self.output) - 1}
        return {"type": f"response.{kind}", **place, **fields}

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
        index = len(self.output)
        self._emit({"type": "response.output_item.added", "output_index": index, "item": item})
        self.output.append(item)
        if part:
            item["content"].append(part)
            self._emit(self._about(item, "content_part.added", part=part))
        return item

    def _close(self, status: str) -> None:
        item, self._item = self._item, None
        if item is None:
            return
        text, self._pieces = "".join(self._pieces), []
        item["status"] = status
        done = f"{_ITEM_TYPES[item['type']][1]}.done"
        if field := _CALL_FIELDS.get(item["type"]):
            item[field] = text
            self._emit_final(self._about(item, done, name=item["name"], **{field: text}))
        elif item["type"] == "tool_search_call":
            item["arguments"] = from_json(text or "{}", allow_partial=True)
        else:
            fields: dict[str, Any] = {"text": text}
            if item["type"] == "message":
                fields["logprobs"] = _LazyLogprobs(self._word_logprob, self.logprobs)
                self.logprobs, self._logprobs_sent = [], 0
            item["content"][0].update(fields)
            self._emit_final(self._about(item, done, **fields))
            self._emit_final(self._about(item, "content_part.done", part=item["content"][0]))
        index = len(self.output) - 1
        self._emit_final({"type": "response.output_item.done", "output_index": index, "item": item})
