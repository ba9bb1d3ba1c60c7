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
from dynamo_mm.server.http.wire import dumps, read_body
from dynamo_mm.server.output.choice import Delta
from dynamo_mm.server.output.logprobs import prompt_logprobs
from dynamo_mm.server.run import Run
from dynamo_mm.server.schema.options import GenerationOptions, SamplingOptions
from dynamo_mm.server.service import Service

GENERATE = ("generate",)
_INLINE_TOKENS = 1024


class Delivery(Protocol):
    async def deliver(
        self, run: Run, request: web.Request, stream: web.StreamResponse
    ) -> web.StreamResponse: ...


class Writer(ABC):
    """Words one request's reply. A stream gets `opening`, `events` for each batch and an end."""

    prompt_work = 0  # how many of the prompts' tokens the reply words

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> dict[str, Any]: ...

    @abstractmethod
    def opening(self) -> str: ...

    @abstractmethod
    def events(self, deltas: list[Delta]) -> str: ...

    @abstractmethod
    def closing(self) -> str: ...

    def keep(self) -> None:  # noqa: B027
        """Called on the loop once the answer is whole, before the client can know that."""

    def failure(self, error: RequestError) -> str:
        return failure_event(error)

    async def deliver(
        self, run: Run, request: web.Request, stream: web.StreamResponse
    ) -> web.StreamResponse:
        if not run.streams:
            return await _whole(run, self)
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


async def _whole(run: Run, writer: Writer) -> web.StreamResponse:
    deltas: list[Delta] = []
    async for batch in run.deltas():
        deltas += batch
    is_long = len(deltas) + writer.prompt_work > _INLINE_TOKENS
    body = await offload(is_long, lambda: dumps(writer.whole(deltas)))
    writer.keep()
    return web.Response(body=body.encode(), content_type="application/json")


async def _stream(events: EventStream, run: Run, writer: Writer) -> None:
    async with aclosing(run.deltas()) as batches:
        async for batch in batches:
            text = ""
            if not events.has_begun:
                text = await offload(writer.prompt_work > _INLINE_TOKENS, writer.opening)
            text += writer.events(batch)
            if run.finished:
                writer.keep()
                await events.end(text + writer.closing())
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
        self.prompt_work = run.prompt_tokens if run.keeps_prompts else 0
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
            fields["prompt_token_ids"] = prompt.token_ids.tolist()
        if (count := self._prompt_alternatives) is not None:
            assert isinstance(scores, Scores)
            fields["prompt_logprobs"] = prompt_logprobs(self._vocabulary, prompt, scores, count)
        return fields

    def _ids(self, deltas: list[Delta]) -> dict[str, Any]:
        return {"token_ids": [delta.token.token_id for delta in deltas]} if self._has_ids else {}

    def _by_choice(self, deltas: list[Delta]) -> list[list[Delta]]:
        groups: list[list[Delta]] = [[] for _ in self._run.choices]
        for delta in deltas:
            groups[delta.index].append(delta)
        return groups

    def _chunk(self, choice: dict[str, Any], *, last_of_batch: bool = False, **more: Any) -> str:
        chunk = {**self._envelope, "choices": [choice], **more}
        if self._always_has_usage:
            chunk["usage"] = self._run.usage()
        if last_of_batch and self._run.finished and not self._ends_with_usage:
            chunk |= self._run.extension(self._extra_fields)
        return f"data: {dumps(chunk)}\n\n"

    def closing(self) -> str:
        usage = f"data: {dumps(self._reply([]))}\n\n" if self._ends_with_usage else ""
        return usage + "data: [DONE]\n\n"
