"""`POST /v1/responses`, and getting, following, cancelling and deleting a stored response."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from aiohttp import web

from dynamo_mm.errors import RequestError
from dynamo_mm.server.catalog import Catalog
from dynamo_mm.server.http.events import EventStream
from dynamo_mm.server.http.routes.background import Background
from dynamo_mm.server.http.routes.generating import Delivery, Endpoint
from dynamo_mm.server.http.routes.response_writer import ResponseWriter
from dynamo_mm.server.http.wire import CALLER, json_response, send_json
from dynamo_mm.server.orders import Order
from dynamo_mm.server.output.response import error_event
from dynamo_mm.server.run import Run
from dynamo_mm.server.schema.responses import ResponsesRequest
from dynamo_mm.server.service import Service
from dynamo_mm.server.store.history import recall
from dynamo_mm.server.store.lookup import Store
from dynamo_mm.server.wording import named_event


@dataclass
class Responses:
    catalog: Catalog
    store: Store
    background: Background
    order: Order

    async def create(self, request: web.Request) -> web.StreamResponse:
        endpoint = Endpoint("responses", "resp_", ResponsesRequest, self._start)
        return await endpoint.serve(self.catalog, request)

    async def get(self, request: web.Request) -> web.StreamResponse:
        if request.query.get("stream", "false").lower() == "false":
            return await send_json(request, await self._find("reply", request))
        after = request.query.get("starting_after")
        if after is not None and not (after.isascii() and after.isdigit() and len(after) < 19):
            raise RequestError("starting_after must be an event's number.", param="starting_after")
        first = 0 if after is None else int(after) + 1
        if (
            stream := await self.follow(request, web.StreamResponse(), _key(request), first)
        ) is not None:
            return stream
        await self._find("reply", request)
        raise RequestError("Only a background response can be streamed again.", param="stream")

    async def cancel(self, request: web.Request) -> web.StreamResponse:
        if reply := await self.order("cancel", request[CALLER].tenant, _key(request)):
            return await send_json(request, reply)
        await self._find("reply", request)
        raise RequestError("Only a background response can be cancelled.", param="response_id")

    async def delete(self, request: web.Request) -> web.Response:
        await self._find("delete", request)
        return json_response({"id": _key(request), "object": "response", "deleted": True})

    async def _start(self, service: Service, run: Run, request: ResponsesRequest) -> Delivery:
        if request.background and request.store is False:
            raise RequestError("A background response has to be stored.", param="store")
        history = await recall(self.store, request, run.caller.tenant)
        if request.background:
            return _Follower(self, await self.background.begin(service, run, request, history))
        await service.chat(run, history.chat)
        put = partial(self.store.shelf.put, run.caller.tenant)
        return ResponseWriter(service, run, request, history, put)

    async def _find(self, question: str, request: web.Request) -> Any:
        key, tenant = _key(request), request[CALLER].tenant
        return (await self.store.find(question, tenant, [key], "response_id"))[key]

    async def follow(
        self, request: web.Request, stream: web.StreamResponse, key: str, first: int
    ) -> web.StreamResponse | None:
        """None if the journal has no such response."""

        def failure(error: RequestError) -> str:
            """Only this stream fails, so the client can go on after the last number it saw."""
            return named_event(error_event(error) | {"sequence_number": first - 1})

        events, is_last = EventStream(request, stream, failure), False
        try:
            async with events:
                while not is_last and (
                    read := await self.order("read", request[CALLER].tenant, key, first)
                ):
                    texts, is_last = read
                    first += len(texts)
                    await (events.end if is_last else events.write)(texts)
                if events.has_begun and not is_last:
                    raise RequestError("The response is no longer stored.", 404)
        except (ConnectionError, RequestError):
            if not events.has_begun:
                raise
        return stream if events.has_begun else None


@dataclass
class _Follower:
    """Delivers a response that runs in the background."""

    responses: Responses
    reply: bytes

    async def deliver(
        self, run: Run, request: web.Request, stream: web.StreamResponse
    ) -> web.StreamResponse:
        if run.streams and await self.responses.follow(request, stream, run.id, 0) is not None:
            return stream
        return await send_json(request, self.reply, stream)


def _key(request: web.Request) -> str:
    return request.match_info["response_id"]
