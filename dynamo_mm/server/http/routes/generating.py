"""What the generating routes share: the life of a request, streamed or whole."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Protocol

from aiohttp import web

from dynamo_mm.errors import RequestError
from dynamo_mm.media.requester import requester
from dynamo_mm.offload import offload
from dynamo_mm.protocol.request import Scores
from dynamo_mm.server.catalog import Catalog
from dynamo_mm.server.http.events import EventStream, failure_event
from dynamo_mm.server.http.routes.accounting import serve_run
from dynamo_mm.server.http.wire import read_body, send_json
from dynamo_mm.server.output.choice import Delta
from dynamo_mm.server.output.logprobs import prompt_logprobs
from dynamo_mm.server.run import Run
from dynamo_mm.server.schema.options import GenerationOptions, SamplingOptions
from dynamo_mm.server.service import Service
from dynamo_mm.server.wording import Text, dumps, long_event

GENERATE = ("generate",)
_INLINE_TOKENS = 1024


class Delivery(Protocol):
    async def deliver(
        self, run: Run, request: web.Request, stream: web.StreamResponse
    ) -> web.StreamResponse: ...


class Writer(ABC):
    """Words one request's reply. A stream gets `opening`, `events` for each batch and an end."""

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> dict[str, Any]: ...

    @abstractmethod
    def opening(self) -> Text: ...

    @abstractmethod
    def events(self, deltas: list[Delta]) -> Text: ...

    @abstractmethod
    def closing(self) -> str: ...

    async def keep(self) -> None:  # noqa: B027
        """Called once the answer is whole, before the client can know that."""

    def failure(self, error: RequestError) -> Text:
        return failure_event(error)

    async def deliver(
        self, run: Run, request: web.Request, stream: web.StreamResponse
    ) -> web.StreamResponse:
        if not run.streams:
            return await _whole(run, self, request, stream)
        async with EventStream(request, stream, self.failure) as events:
            await _stream(events, run, self)
        return stream


@dataclass(frozen=True)
class Endpoint:
    name: str
    id_prefix: str
    body: type[SamplingOptions]
    start: Callable[[Service, Run, Any], Awaitable[Delivery]]  # takes the body

    async def serve(self, catalog: Catalog, request: web.Request) -> web.StreamResponse:
        async def answer(run: Run, stream: web.StreamResponse) -> web.StreamResponse:
            catalog.choose(run.caller, None, GENERATE)
            writer = await self._start(run, request)
            requester().claim.drop_body()
            return await writer.deliver(run, request, stream)

        return await serve_run(request, catalog, self.name, self.id_prefix, answer)

    async def _start(self, run: Run, request: web.Request) -> Delivery:
        """The body, which may be large, is let go when this returns."""
        body = await read_body(request, self.body)
        run.streams = body.stream
        return await self.start(run.choose_model(body, GENERATE), run, body)


async def _whole(
    run: Run, writer: Writer, request: web.Request, stream: web.StreamResponse
) -> web.StreamResponse:
    deltas: list[Delta] = []
    async for batch in run.deltas():
        deltas += batch
    reply = await offload(len(deltas) > _INLINE_TOKENS, lambda: writer.whole(deltas))
    await writer.keep()
    return await send_json(request, reply, stream)


async def _stream(events: EventStream, run: Run, writer: Writer) -> None:
    async with aclosing(run.deltas()) as batches:
        async for batch in batches:
            if not events.has_begun:
                await events.write(writer.opening())
            text = writer.events(batch)
            if run.finished:
                await writer.keep()
                await events.end((text, writer.closing()))
            else:
                await events.write(text)


class ChunkWriter(Writer):
    """The chunks and the envelope that chat and plain completions have in common."""

    def __init__(
        self, service: Service, run: Run, options: GenerationOptions, kinds: tuple[str, str]
    ) -> None:
        """`kinds` are the `object` names of a whole reply and of a chunk."""
        self._run = run
        self._vocabulary = service.vocabulary
        self._extra_fields = options.nvext.extra_fields
        self._ends_with_usage = options.stream_options.include_usage
        self._always_has_usage = options.stream_options.continuous_usage_stats
        self._has_ids = options.return_token_ids
        self._prompt_alternatives = options.prompt_logprobs
        self._envelope = {
            "id": run.id,
            "object": kinds[options.stream],
            "created": run.created,
            "model": run.model,
        }
        self._head = f'data: {dumps(self._envelope)[:-1]},"choices":['

    def _reply(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        extension = self._run.extension(self._extra_fields)
        return {**self._envelope, "choices": choices, "usage": self._run.usage(), **extension}

    def _about_prompt(self, choice: int) -> dict[str, Any]:
        """vLLM's fields. A stream has them in its first chunk."""
        fields: dict[str, Any] = {}
        if not self._run.keeps_prompts:
            return fields
        prompt, scores = self._run.prompt_of(choice)
        if self._has_ids:
            fields["prompt_token_ids"] = prompt.token_ids
        if (count := self._prompt_alternatives) is not None:
            assert isinstance(scores, Scores)
            fields["prompt_logprobs"] = prompt_logprobs(self._vocabulary, prompt, scores, count)
        return fields

    def _ids(self, deltas: list[Delta]) -> dict[str, Any]:
        return {"token_ids": (delta.token.token_id for delta in deltas)} if self._has_ids else {}

    def _by_choice(self, deltas: list[Delta]) -> list[list[Delta]]:
        groups: list[list[Delta]] = [[] for _ in self._run.choices]
        for delta in deltas:
            groups[delta.index].append(delta)
        return groups

    def _first_chunk(self, choice: dict[str, Any], **more: Any) -> Text:
        """It may tell of the prompt, at any length."""
        return long_event(self._chunk_fields(choice) | more)

    def _chunk(self, choice: dict[str, Any], *, last_of_batch: bool = False) -> str:
        chunk = self._chunk_fields(choice)
        if last_of_batch and self._run.finished and not self._ends_with_usage:
            chunk |= self._run.extension(self._extra_fields)
        return f"data: {dumps(chunk)}\n\n"

    def _chunk_fields(self, choice: dict[str, Any]) -> dict[str, Any]:
        usage = {"usage": self._run.usage()} if self._always_has_usage else {}
        return {**self._envelope, "choices": [choice], **usage}

    def closing(self) -> str:
        usage = f"data: {dumps(self._reply([]))}\n\n" if self._ends_with_usage else ""
        return usage + "data: [DONE]\n\n"
