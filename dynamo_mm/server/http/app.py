"""The HTTP server: its routes, what every request passes through, and how it starts and ends."""

import asyncio
from contextlib import ExitStack
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from dynamo_mm.config.frontend import MB, FrontendConfig
from dynamo_mm.errors import RequestError
from dynamo_mm.media.memory import Claim, MemoryBudget
from dynamo_mm.media.requester import REQUESTER, Requester
from dynamo_mm.server.access.keys import Keys
from dynamo_mm.server.activity import Activity
from dynamo_mm.server.catalog import Catalog
from dynamo_mm.server.http import listener
from dynamo_mm.server.http.faults import as_request_error, shutting_down
from dynamo_mm.server.http.origins import Origins
from dynamo_mm.server.http.playground import playground
from dynamo_mm.server.http.routes.administration import Administration
from dynamo_mm.server.http.routes.background import Background
from dynamo_mm.server.http.routes.chat import CHAT
from dynamo_mm.server.http.routes.completions import COMPLETIONS
from dynamo_mm.server.http.routes.digest import digest
from dynamo_mm.server.http.routes.messages import MESSAGES, count_tokens
from dynamo_mm.server.http.routes.openapi import OPEN_PATHS, RERANK_PATHS, SCORE_PATHS, openapi
from dynamo_mm.server.http.routes.operations import Operations
from dynamo_mm.server.http.routes.pooling import EMBEDDINGS, RERANK, SCORE
from dynamo_mm.server.http.routes.responses import Responses
from dynamo_mm.server.http.routes.tokens import detokenize, tokenize
from dynamo_mm.server.http.routes.transcriptions import listen
from dynamo_mm.server.http.wire import CALLER, IS_CUT, error_response, refused_if_cut
from dynamo_mm.server.orders import Order
from dynamo_mm.server.run import HUNG_UP
from dynamo_mm.server.store.lookup import Store

_CLOSE_SECONDS = 0.5
_REFUSAL_SECONDS = 2.0  # to tell the requests that a stop cuts short
# For a request's whole header, from the connection's start or its last reply. Load balancers
# keep an idle connection for 60 s, and must be the ones to close it.
_HEADER_SECONDS = 75.0


class Frontend:
    def __init__(self, config: FrontendConfig, catalog: Catalog, order: Order) -> None:
        """The catalog must have a model by `start`."""
        self._config = config
        self.catalog = catalog
        self.store = Store(config, partial(order, "answer"))
        self.memory = MemoryBudget(int(config.request_memory_mb * MB))
        self._keys = Keys(config)
        self._origins = Origins(config.allowed_origins)
        self._operations = Operations(catalog, self._keys)
        self._background = Background(catalog, self.memory, self._keys, order)
        self._activity = Activity()
        self._handlers: dict[asyncio.Task[Any], web.Request] = {}
        CHAT.body.model_rebuild()  # now, and not during the first request
        self._app = web.Application(
            middlewares=[self._admit], client_max_size=int(config.max_body_size_mb * MB)
        )
        self._app.add_routes(self._routes(order))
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
        self._listener = await listener.listen(self._config, self._runner.server)
        self._background.start()
        return self._listener.sockets[0].getsockname()[1]

    async def drain(self, timeout: float) -> None:
        """Refuse new requests, give the running ones `timeout` seconds, and fail the rest."""
        self._operations.draining, self._background.adopts = True, False
        await self._activity.wait_idle(timeout)
        for handler, request in self._handlers.items():
            request[IS_CUT] = True
            handler.cancel()
        await self._activity.wait_idle(_REFUSAL_SECONDS)
        if self._listener:
            self._listener.close()
            await self._background.close()
        await self._runner.cleanup()
        for service in self.catalog.services:
            await service.media.close()

    def _routes(self, order: Order) -> list[web.RouteDef]:
        catalog, operations = self.catalog, self._operations
        responses = Responses(catalog, self.store, self._background, order)
        administration = Administration(self._config, operations, order)
        return [
            web.post("/v1/chat/completions", partial(CHAT.serve, catalog)),
            web.post("/v1/completions", partial(COMPLETIONS.serve, catalog)),
            web.post("/v1/responses", responses.create),
            web.get("/v1/responses/{response_id}", responses.get, allow_head=False),
            web.delete("/v1/responses/{response_id}", responses.delete),
            web.post("/v1/responses/{response_id}/cancel", responses.cancel),
            web.post("/v1/messages", partial(MESSAGES.serve, catalog)),
            web.post("/v1/messages/count_tokens", partial(count_tokens, catalog)),
            web.post("/v1/audio/transcriptions", partial(listen, "transcribe", catalog)),
            web.post("/v1/audio/translations", partial(listen, "translate", catalog)),
            web.post("/v1/embeddings", partial(EMBEDDINGS.serve, catalog)),
            *(web.post(path, partial(RERANK.serve, catalog)) for path in RERANK_PATHS),
            *(web.post(path, partial(SCORE.serve, catalog)) for path in SCORE_PATHS),
            web.post("/tokenize", partial(tokenize, catalog)),
            web.post("/detokenize", partial(detokenize, catalog)),
            web.post("/digest", partial(digest, catalog)),
            web.post("/scale", administration.scale),
            web.put("/models/{model:.+}", administration.put_model),
            web.delete("/models/{model:.+}", administration.remove_model),
            web.post("/v1/load_lora_adapter", administration.load_adapter),
            web.post("/v1/unload_lora_adapter", administration.unload_adapter),
            web.get("/", playground),
            web.get("/v1/models", operations.models),
            web.get("/v1/models/{model:.+}", operations.model),
            web.get("/workers", operations.workers),
            web.get("/live", operations.live),
            web.get("/health", operations.health),
            web.get("/metrics", operations.metrics),
            web.get("/openapi.json", partial(openapi, self._config.needs_key)),
        ]

    @web.middleware
    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if self._origins.is_preflight(request):
                return self._origins.answer_preflight(request)
            if request.path in OPEN_PATHS:
                return await handler(request)
            request[CALLER] = self._keys.identify(request.headers)
            self._origins.check(request)
            if self._operations.draining and request.method in ("POST", "PUT"):
                raise shutting_down()
            with self._activity.running(), refused_if_cut(request), ExitStack() as held:
                task = asyncio.current_task()
                assert task is not None
                self._handlers[task] = request
                held.callback(self._handlers.pop, task)
                claim = Claim(self.memory, request[CALLER].tenant)
                held.callback(claim.release)
                held.callback(
                    REQUESTER.reset, REQUESTER.set(Requester(request[CALLER].standing, claim))
                )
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


async def _state_limits(request: web.Request, response: web.StreamResponse) -> None:
    if (caller := request.get(CALLER)) and caller.allowance:
        response.headers.update(caller.allowance.headers())
