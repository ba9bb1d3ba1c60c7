"""The life of a request that uses a model: read, started, answered and accounted for."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from aiohttp import web

from dynamo_mm.api.http.admins import is_admin
from dynamo_mm.api.http.events import SERVER_SENT, EventStream, failure_event
from dynamo_mm.api.http.faults import as_request_error
from dynamo_mm.api.http.site import SITE, Site
from dynamo_mm.api.http.wire import (
    CALLER,
    client_id_of,
    error_response,
    is_large,
    read_body,
    refused_if_cut,
    send_json,
)
from dynamo_mm.api.http.wording import Text
from dynamo_mm.errors import RequestError
from dynamo_mm.media.requester import requester
from dynamo_mm.offload import offload
from dynamo_mm.serving.record import HUNG_UP
from dynamo_mm.serving.run import Events, Run
from dynamo_mm.serving.service import Service

GENERATE = ("generate",)
_INLINE_EVENTS = 1024
_TRACE_HEADERS = ("traceparent", "tracestate")

# Sends the answer. It may start the stream that it is given, and then words its own failure there.
Delivery = Callable[[web.StreamResponse], Awaitable[web.StreamResponse]]


class Writer(ABC):
    """Words one request's events. A stream gets `opening`, `events` for each batch and an end."""

    stream_type = SERVER_SENT

    @abstractmethod
    def whole(self, events: list[Any], /) -> dict[str, Any] | str:
        """JSON, or plain text. Any thread may call it."""

    def opening(self) -> Text:
        return ""

    def events(self, events: list[Any], /) -> Text:
        return ""

    def closing(self) -> Text:
        return ""

    def failure(self, error: RequestError) -> Text:
        return failure_event(error)

    async def keep(self) -> None:  # noqa: B027
        """Called once the answer is whole, before the client can know that."""

    def is_slow(self, events: list[Any], /) -> bool:
        return len(events) > _INLINE_EVENTS

    async def deliver(
        self, run: Run, batches: Events, request: web.Request, stream: web.StreamResponse
    ) -> web.StreamResponse:
        if not run.streams:
            if isinstance(reply := await self.collect(batches), str):
                return web.Response(text=reply)
            return await send_json(request, reply, stream)
        sent = EventStream(request, stream, self.failure, self.stream_type)
        async with aclosing(batches), sent:
            async for batch in batches:
                if not sent.has_begun:
                    await sent.write(self.opening())
                await sent.write(self.events(batch))
            await self.keep()
            await sent.end(self.closing())
        return stream

    async def collect(self, batches: Events) -> dict[str, Any] | str:
        """The whole reply."""
        async with aclosing(batches):
            events = [event async for batch in batches for event in batch]
        reply = await offload(self.is_slow(events), lambda: self.whole(events))
        await self.keep()
        return reply


@dataclass(frozen=True)
class Endpoint:
    """An API's two halves: a body with the method `ask(service)`, and a writer."""

    name: str
    id_prefix: str
    body: Any
    writer: Any  # a `Writer`'s class, which takes the service, the run and the body
    tasks: Sequence[str] = GENERATE
    load: Callable[[web.Request, Any], Awaitable[Any]] = read_body
    id_headers: Sequence[str] = ("X-Request-Id",)
    keeps_body: bool = False  # its writer does, so the body's memory stays claimed

    async def serve(self, request: web.Request) -> web.StreamResponse:
        catalog, client_id, caller = (
            request.app[SITE].catalog,
            client_id_of(request),
            request[CALLER],
        )
        if catalog.tracer:
            given = ((name, request.headers.get(name, "")) for name in _TRACE_HEADERS)
            caller = replace(caller, trace_headers=tuple(pair for pair in given if pair[1]))
        run = catalog.begin(caller, self.name, self.id_prefix, client_id)
        headers = dict.fromkeys(self.id_headers, client_id or run.id)
        stream = web.StreamResponse(headers=headers)
        failure: RequestError | None = RequestError("", HUNG_UP)
        try:
            run.held.enter_context(await caller.admitted())
            with refused_if_cut(request):
                deliver = await self._read(request, run)
                if not self.keeps_body:
                    requester().claim.drop_body()
                response = await deliver(stream)
            failure = None
        except ConnectionError:
            response = stream if stream.prepared else web.Response(status=HUNG_UP)
        except Exception as caught:
            failure = as_request_error(caught)
            response = stream if stream.prepared else error_response(request, failure)
        finally:
            if not run.is_detached:
                run.end(failure)
        if response is not stream:
            response.headers.update(headers)
        return response

    async def _read(self, request: web.Request, run: Run) -> Delivery:
        """The body, which may be large, is let go when this returns."""
        request.app[SITE].catalog.require_task(self.tasks)
        body = await self.load(request, self.body)
        run.streams = getattr(body, "stream", False)
        return await self.accept(request, run, body)

    async def accept(self, request: web.Request, run: Run, body: Any) -> Delivery:
        catalog = request.app[SITE].catalog
        service = await catalog.assign(run, body, self.tasks, may_download=is_admin(request))
        return await self.start(request, service, run, body)

    async def start(self, request: web.Request, service: Service, run: Run, body: Any) -> Delivery:
        site = request.app[SITE]
        writer, events = await self.begin(site, service, run, body, is_large=is_large(request))
        return partial(writer.deliver, run, events, request)

    async def begin(
        self, site: Site, service: Service, run: Run, body: Any, *, is_large: bool
    ) -> tuple[Writer, Events]:
        """What needs no HTTP, and so also serves a batch's lines."""
        events = await service.start(run, await offload(is_large, lambda: body.ask(service)))
        return self.writer(service, run, body), events


@asynccontextmanager
async def asking(
    request: web.Request, kind: Any, tasks: Sequence[str] = ()
) -> AsyncIterator[tuple[Service, Any]]:
    """For a question about a model, which no worker has to answer."""
    with await request[CALLER].admitted():
        body = await read_body(request, kind)
        catalog, caller = request.app[SITE].catalog, request[CALLER]
        service = (await catalog.reach(caller, body.model, tasks, is_admin(request))).service
        with service.activity.running():
            yield service, body
