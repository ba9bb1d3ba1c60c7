"""What the three generating routes share: the life of a request, streamed or whole."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from dynamo_mm.errors import RequestError
from dynamo_mm.offload import offload
from dynamo_mm.server.http.faults import as_request_error, error_body
from dynamo_mm.server.http.routes.accounting import serve_run
from dynamo_mm.server.http.wire import dumps, read_body, tenant_of
from dynamo_mm.server.output.choice import Delta
from dynamo_mm.server.run import Run
from dynamo_mm.server.schema.options import SamplingOptions
from dynamo_mm.server.service import Service

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx holds the tokens back
}
_INLINE_TOKENS = 1024


class Writer(ABC):
    """Words one request's reply. A stream gets `opening`, `events` for each batch and an end."""

    @abstractmethod
    def whole(self, deltas: list[Delta]) -> dict[str, Any]: ...

    @abstractmethod
    def opening(self) -> str: ...

    @abstractmethod
    def events(self, deltas: list[Delta]) -> str: ...

    @abstractmethod
    def closing(self) -> str: ...

    def failure(self, error: RequestError) -> str:
        return f"data: {dumps(error_body(error))}\n\ndata: [DONE]\n\n"


@dataclass(frozen=True)
class Endpoint:
    name: str
    id_prefix: str
    body: type[SamplingOptions]
    start: Callable[[Service, Run, Any, str], Awaitable[Writer]]  # takes the body and the tenant

    async def serve(self, service: Service, request: web.Request) -> web.StreamResponse:
        async def answer(run: Run, stream: web.StreamResponse) -> web.StreamResponse:
            writer = await self._start(service, run, request)
            if not run.streams:
                return await _whole(run, writer)
            try:
                return await _stream(request, stream, run, writer)
            except ConnectionError:
                raise
            except Exception as caught:
                error = as_request_error(caught)
                if stream.prepared:
                    with suppress(ConnectionError):
                        await stream.write_eof(writer.failure(error).encode())
                raise error from None

        return await serve_run(request, service.metrics, self.name, self.id_prefix, answer)

    async def _start(self, service: Service, run: Run, request: web.Request) -> Writer:
        """The body, which may be large, is let go when this returns."""
        service.require_text_model()
        body = await read_body(request, self.body)
        run.streams = body.stream
        service.check_model(body)
        return await self.start(service, run, body, tenant_of(request))


async def _whole(run: Run, writer: Writer) -> web.StreamResponse:
    deltas: list[Delta] = []
    async for batch in run.deltas():
        deltas += batch
    body = await offload(len(deltas) > _INLINE_TOKENS, lambda: dumps(writer.whole(deltas)))
    return web.Response(body=body.encode(), content_type="application/json")


async def _stream(
    request: web.Request, stream: web.StreamResponse, run: Run, writer: Writer
) -> web.StreamResponse:
    async with aclosing(run.deltas()) as batches:
        async for batch in batches:
            if stream.prepared:
                text = writer.events(batch)
            else:
                text = writer.opening() + writer.events(batch)
                stream.headers.update(_STREAM_HEADERS)
                await stream.prepare(request)
            if run.finished:
                await stream.write_eof((text + writer.closing()).encode())
            elif text:
                await stream.write(text.encode())
    return stream


class ChunkWriter(Writer):
    """The chunks and the envelope that chat and plain completions have in common."""

    def __init__(
        self, service: Service, run: Run, options: SamplingOptions, kinds: tuple[str, str]
    ) -> None:
        """`kinds` are the `object` names of a whole reply and of a chunk."""
        self._run = run
        self._vocabulary = service.vocabulary
        self._extra_fields = options.nvext.extra_fields
        self._ends_with_usage = options.stream_options.include_usage
        self._always_has_usage = options.stream_options.continuous_usage_stats
        self._envelope = {
            "id": run.id,
            "object": kinds[options.stream],
            "created": run.created,
            "model": service.config.served_model_name,
        }
        self._head = f'data: {dumps(self._envelope)[:-1]},"choices":['

    def _reply(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        extension = self._run.extension(self._extra_fields)
        return {**self._envelope, "choices": choices, "usage": self._run.usage(), **extension}

    def _by_choice(self, deltas: list[Delta]) -> list[list[Delta]]:
        groups: list[list[Delta]] = [[] for _ in self._run.choices]
        for delta in deltas:
            groups[delta.index].append(delta)
        return groups

    def _chunk(self, choice: dict[str, Any], *, last_of_batch: bool = False) -> str:
        chunk = {**self._envelope, "choices": [choice]}
        if self._always_has_usage:
            chunk["usage"] = self._run.usage()
        if last_of_batch and self._run.finished and not self._ends_with_usage:
            chunk |= self._run.extension(self._extra_fields)
        return f"data: {dumps(chunk)}\n\n"

    def closing(self) -> str:
        usage = f"data: {dumps(self._reply([]))}\n\n" if self._ends_with_usage else ""
        return usage + "data: [DONE]\n\n"
