"""The HTTP server: what every request passes through, and how it starts and ends."""

import asyncio
import json
from contextlib import ExitStack
from itertools import islice
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from dynamo_mm.api.batches.runs import BatchRuns
from dynamo_mm.api.http import listener
from dynamo_mm.api.http.faults import as_request_error, shutting_down
from dynamo_mm.api.http.keys import Keys
from dynamo_mm.api.http.origins import WebOrigins
from dynamo_mm.api.http.site import SITE, Site
from dynamo_mm.api.http.wire import (
    CALLER,
    ERROR_BODY,
    IS_CUT,
    client_id_of,
    error_response,
    refused_if_cut,
)
from dynamo_mm.api.orders import Order
from dynamo_mm.api.responses.background import BACKGROUND, BackgroundRuns
from dynamo_mm.api.routes import CHAT, ROUTES
from dynamo_mm.config.frontend import MB, FrontendConfig
from dynamo_mm.errors import RequestError
from dynamo_mm.media.memory import Claim, MemoryBudget
from dynamo_mm.media.requester import REQUESTER, Requester
from dynamo_mm.protocol.fairness import Standing
from dynamo_mm.protocol.origin import MOST_ORIGINS, ORIGIN_HEADER
from dynamo_mm.serving.activity import Activity
from dynamo_mm.serving.caller import Caller
from dynamo_mm.serving.catalog import Catalog
from dynamo_mm.serving.record import HUNG_UP

_REQUESTER = web.RequestKey("requester", Requester)
_BY_PATH = {route.path: route for route in ROUTES}
_CLOSE_SECONDS = 0.5
_REFUSAL_SECONDS = 2.0  # to tell the requests that a stop cuts short
# For a request's whole header, from the connection's start or its last reply. Load balancers
# keep an idle connection for 60 s, and must be the ones to close it.
_HEADER_SECONDS = 75.0


class Frontend:
    def __init__(self, config: FrontendConfig, catalog: Catalog, order: Order) -> None:
        """The catalog must have a model by `start`."""
        memory = MemoryBudget(int(config.request_memory_mb * MB))
        self.site = Site(config, catalog, Keys(config, order), memory, order)
        self._origins = WebOrigins(config)
        self._background = BackgroundRuns(self.site)
        self._batches = BatchRuns(self.site)
        catalog.media.uploads.order = catalog.media.uuids.order = order
        self._activity = Activity()
        self._handlers: dict[asyncio.Task[Any], web.Request] = {}
        CHAT.body.model_rebuild()  # now, and not during the first request
        self._app = web.Application(
            middlewares=[self._admit], client_max_size=int(config.max_body_size_mb * MB)
        )
        self._app[SITE], self._app[BACKGROUND] = self.site, self._background
        self._app.add_routes(web.route(each.method, each.path, each.handler) for each in ROUTES)
        self._app.on_response_prepare.append(_state_origin)
        if config.allowed_origins:
            self._app.on_response_prepare.append(self._origins.mark)
        if config.api_keys:
            self._app.on_response_prepare.append(_state_limits)
        self._listener: asyncio.Server | None = None
        self._runner = web.AppRunner(
            self._app,
            handler_cancellation=True,
            access_log=None,
            shutdown_timeout=_CLOSE_SECONDS,
            keepalive_timeout=_HEADER_SECONDS,
        )

    async def start(self) -> int:
        """Listen, and return the port."""
        await self._runner.setup()
        assert self._runner.server is not None
        self._listener = await listener.listen(self.site.config, self._runner.server)
        self._background.start()
        self.site.keys.usage.start()
        self._batches.start()
        return self._listener.sockets[0].getsockname()[1]

    async def drain(self, timeout: float) -> None:
        """Refuse new requests, give the running ones `timeout` seconds, and fail the rest."""
        self.site.draining = True
        await self._batches.close()
        await self._activity.wait_idle(timeout)
        for handler, request in self._handlers.items():
            request[IS_CUT] = True
            handler.cancel()
        await self._activity.wait_idle(_REFUSAL_SECONDS)
        if self._listener:
            self._listener.close()
            await self._background.close()
            await self.site.keys.usage.close()
        await self._runner.cleanup()
        for service in self.site.catalog.services:
            await service.media.close()

    @web.middleware
    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if route := _BY_PATH.get(request.path):
            request[ERROR_BODY] = route.errors.word
        try:
            self._origins.check_host(request)
            if self._origins.is_preflight(request):
                return self._origins.answer_preflight(request)
            if route and route.is_open:
                return await handler(request)
            request[CALLER] = self._identify(request)
            self._origins.check(request)
            if self.site.draining and request.method in ("POST", "PUT"):
                raise shutting_down()
            with self._activity.running(), refused_if_cut(request), ExitStack() as held:
                task = asyncio.current_task()
                assert task is not None
                self._handlers[task] = request
                held.callback(self._handlers.pop, task)
                claim = Claim(self.site.memory, request[CALLER].standing)
                held.callback(claim.release)
                request[_REQUESTER] = Requester(request[CALLER].standing, claim)
                held.callback(REQUESTER.reset, REQUESTER.set(request[_REQUESTER]))
                return await handler(request)
        except web.HTTPException as error:
            message = f"{error.reason}: {request.method} {request.raw_path[:200]}"
            response = error_response(request, RequestError(message, error.status))
            if allowed := error.headers.get("Allow"):
                response.headers["Allow"] = allowed
            return response
        except ConnectionError:
            return web.Response(status=HUNG_UP)
        except Exception as error:
            return error_response(request, as_request_error(error))

    def _identify(self, request: web.Request) -> Caller:
        try:
            return self.site.keys.identify(request.headers)
        except RequestError:
            reason = f"No valid key came from {request.remote} for {request.raw_path[:200]}"
            run = self.site.catalog.begin(Caller(Standing()), "any", "", client_id_of(request))
            run.end(RequestError(reason.partition("?")[0], 401))  # a query may hold a key
            raise


async def _state_origin(request: web.Request, response: web.StreamResponse) -> None:
    """Never with a refusal: the hash of a file that is not media may be a secret."""
    asker = request.get(_REQUESTER)
    if asker and asker.origin and response.status == 200 and request[CALLER].standing.is_batch:
        stated = dict(islice(asker.origin.items(), MOST_ORIGINS))
        response.headers[ORIGIN_HEADER] = json.dumps(stated)


async def _state_limits(request: web.Request, response: web.StreamResponse) -> None:
    if (caller := request.get(CALLER)) and caller.allowance:
        await caller.allowance.report()
        response.headers.update(caller.allowance.headers())
