"""Words a run's tokens as a response."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Literal

from dynamo_mm.api.common.logprobs import chat_logprob
from dynamo_mm.api.common.replies import Generated, ReplySchema
from dynamo_mm.api.http.endpoint import Writer
from dynamo_mm.api.http.wording import Text
from dynamo_mm.api.responses.body import ResponsesRequest
from dynamo_mm.api.responses.growing import GrowingResponse
from dynamo_mm.api.responses.history import History
from dynamo_mm.api.responses.shelf import Record, record_of
from dynamo_mm.api.responses.tools import FreeformInput
from dynamo_mm.errors import RequestError
from dynamo_mm.serving.output.choice import Delta
from dynamo_mm.serving.run import Run
from dynamo_mm.serving.service import Service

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


class OutputItem(ReplySchema):
    id: str
    type: Literal["message", "reasoning", "function_call", "custom_tool_call", "tool_search_call"]
    status: Literal["completed", "incomplete"]
    content: list[dict[str, Any]] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    execution: Literal["client"] | None = None


class ResponseUsage(ReplySchema):
    input_tokens: int
    output_tokens: int
    total_tokens: int
    input_tokens_details: dict[str, int]
    output_tokens_details: dict[str, int]


class Response(Generated):
    object: Literal["response"]
    created_at: int
    status: Literal["in_progress", "completed", "incomplete", "cancelled", "failed"]
    output: list[OutputItem]
    usage: ResponseUsage | None


class Deleted(ReplySchema):
    id: str
    object: Literal["response"]
    deleted: Literal[True]


class ResponseWriter(Writer):
    def __init__(
        self,
        service: Service,
        run: Run,
        request: ResponsesRequest,
        history: History,
        put: Callable[[Record], Awaitable[None]] | None = None,
    ) -> None:
        self._run = run
        self._extra_fields = request.nvext.extra_fields
        self._has_logprobs = request.has_logprobs
        self._to_store = history.to_store
        self._call_items = history.call_items
        self._call_type, self._input = "", FreeformInput()  # of the call that is being written
        self._put, self._must_store = put, request.store
        fields = {
            "id": run.id,
            "object": "response",
            "created_at": run.created,
            "model": run.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            "store": history.to_store is not None,
            **request.model_dump(include=_ECHOED, by_alias=True),
        }
        self._response = GrowingResponse(
            fields,
            partial(chat_logprob, service.vocabulary),
            has_events=run.streams or request.background,
        )

    def whole(self, deltas: list[Delta]) -> dict[str, Any]:
        self.events(deltas)
        return self._response.fields

    def opening(self) -> list[Text]:
        self._response.begin()
        return self._response.take_events()

    def events(self, deltas: list[Delta]) -> list[Text]:
        response = self._response
        for delta in deltas:
            if self._has_logprobs:
                response.logprobs.append(delta.token)
            if delta.reasoning:
                response.append("reasoning", delta.reasoning)
            if delta.content:
                response.append("message", delta.content)
            for call in delta.calls:
                if call.id:
                    response.open_call(item := self._call_items[call.name])
                    self._call_type, self._input = item["type"], FreeformInput()
                is_freeform = self._call_type == "custom_tool_call"
                if text := self._input.feed(call.arguments) if is_freeform else call.arguments:
                    response.append(self._call_type, text)
            if delta.finish_reason:
                is_cut = delta.finish_reason == "length"
                response.end(
                    "incomplete" if is_cut else "completed",
                    incomplete_details={"reason": "max_output_tokens"} if is_cut else None,
                    usage=self.usage(),
                    **self._run.extension(self._extra_fields),
                )
        # A client takes the last of them as a sign that the response is stored.
        return [] if self._run.finished else response.take_events()

    def closing(self) -> list[Text]:
        return self._response.take_events()

    def failure(self, error: RequestError) -> Text:
        self._response.fail(error, self.usage())
        return self._response.take_events()

    async def record(self) -> Record:
        return await record_of(self._response.fields, self._to_store or ())

    async def keep(self) -> None:
        if not self._put or self._to_store is None:
            return
        try:
            await self._put(await self.record())
        except RequestError as error:
            # Answers go on while a cluster has no supervisor, and say that they were not stored.
            if error.status != 503 or self._must_store:
                self._response.take_back_end()
                raise
            self._response.fields["store"] = False

    def usage(self) -> dict[str, Any]:
        usage = self._run.usage()
        return {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {**usage["prompt_tokens_details"], "cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": usage["completion_tokens_details"],
            "total_tokens": usage["total_tokens"],
        }
