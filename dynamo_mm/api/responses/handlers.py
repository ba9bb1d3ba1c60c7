"""`POST /v1/responses`, and getting, following, cancelling and deleting a stored response."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from aiohttp import web

from dynamo_mm.api.http.endpoint import Delivery, Endpoint, Writer
from dynamo_mm.api.http.events import EventStream
from dynamo_mm.api.http.site import SITE, Site
from dynamo_mm.api.http.wire import CALLER, json_response, send_json
from dynamo_mm.api.http.wording import named_event
from dynamo_mm.api.responses.background import BACKGROUND
from dynamo_mm.api.responses.body import ResponsesRequest
from dynamo_mm.api.responses.growing import error_event
from dynamo_mm.api.responses.history import find, recall
from dynamo_mm.api.responses.writer import ResponseWriter
from dynamo_mm.errors import RequestError
from dynamo_mm.serving.run import Events, Run
from dynamo_mm.serving.service import Service

_SUPERVISOR_SECONDS = 120.0


class _Responses(Endpoint):
    """Its `Ask` also holds what was stored, and its answer may outlive the request."""

    async def start(
        self, request: web.Request, service: Service, run: Run, body: ResponsesRequest
    ) -> Delivery:
        if not body.background:
            return await super().start(request, service, run, body)
        if body.store is False:
            raise RequestError("A background response has to be stored.", param="store")
        history = await recall(request.app[SITE], body, run.caller.tenant)
        reply = await request.app[BACKGROUND].begin(service, run, body, history)
        return partial(_deliver_begun, request, run, reply)

    async def begin(
        self, site: Site, service: Service, run: Run, body: ResponsesRequest, *, is_large: bool
    ) -> tuple[Writer, Events]:
        history = await recall(site, body, run.caller.tenant)
        events = await service.start(run, history.ask)
        keep = partial(site.order, "responses.put", run.caller.standing)
        return self.writer(service, run, body, history, keep), events


RESPONSES = _Responses("responses", "resp_", ResponsesRequest, ResponseWriter)


async def get_response(request: web.Request) -> web.StreamResponse:
    if request.query.get("stream", "false").lower() == "false":
        return await send_json(request, await _find("reply", request))
    after = request.query.get("starting_after")
    if after is not None and not (after.isascii() and after.isdigit() and len(after) < 19):
        raise RequestError("starting_after must be an event's number.", param="starting_after")
    first = 0 if after is None else int(after) + 1
    if (stream := await _follow(request, web.StreamResponse(), _key(request), first)) is not None:
        return stream
    await _find("reply", request)
    raise RequestError("Only a background response can be streamed again.", param="stream")


async def cancel_response(request: web.Request) -> web.StreamResponse:
    if reply := await request.app[SITE].order(
        "responses.cancel", request[CALLER].tenant, _key(request)
    ):
        return await send_json(request, reply)
    await _find("reply", request)
    raise RequestError("Only a background response can be cancelled.", param="response_id")


async def delete_response(request: web.Request) -> web.Response:
    await _find("delete", request)
    return json_response({"id": _key(request), "object": "response", "deleted": True})


async def _deliver_begun(
    request: web.Request, run: Run, reply: bytes, stream: web.StreamResponse
) -> web.StreamResponse:
    if run.streams and await _follow(request, stream, run.id, 0) is not None:
        return stream
    return await send_json(request, reply, stream)


async def _follow(
    request: web.Request, stream: web.StreamResponse, key: str, first: int
) -> web.StreamResponse | None:
    """None if the journal has no such background response."""

    def failure(error: RequestError) -> str:
        """Only this stream fails, so the client can go on after the last number it saw."""
        return named_event(error_event(error) | {"sequence_number": first - 1})

    async def read_on() -> tuple[Sequence[str], bool] | None:
        """A stream that has begun waits for a cluster's next supervisor."""
        site, deadline = request.app[SITE], time.monotonic() + _SUPERVISOR_SECONDS
        while True:
            try:
                return await site.order("responses.read", request[CALLER].tenant, key, first)
            except RequestError as error:
                if error.status != 503 or not events.has_begun or time.monotonic() > deadline:
                    raise
            await asyncio.sleep(0.5)

    events, is_last = EventStream(request, stream, failure), False
    try:
        async with events:
            while not is_last and (read := await read_on()):
                texts, is_last = read
                first += len(texts)
                await (events.end if is_last else events.write)(texts)
            if events.has_begun and not is_last:
                raise RequestError("The response is no longer stored.", 404)
    except (ConnectionError, RequestError):
        if not events.has_begun:
            raise
    return stream if events.has_begun else None


async def _find(question: str, request: web.Request) -> Any:
    key, tenant = _key(request), request[CALLER].tenant
    return (await find(request.app[SITE], question, tenant, [key], "response_id"))[key]


def _key(request: web.Request) -> str:
    return request.match_info["response_id"]
