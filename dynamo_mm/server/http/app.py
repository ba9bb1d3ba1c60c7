"""The HTTP server: its routes, who may use them, and how it starts and ends."""

import asyncio
import hmac
import os
import socket
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from aiohttp import web
from aiohttp.typedefs import Handler

from dynamo_mm.config.frontend import MB, FrontendConfig
from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.router.interface import Backend
from dynamo_mm.server.http.faults import as_request_error
from dynamo_mm.server.http.origins import Origins
from dynamo_mm.server.http.playground import playground
from dynamo_mm.server.http.routes.chat import CHAT
from dynamo_mm.server.http.routes.completions import COMPLETIONS
from dynamo_mm.server.http.routes.messages import MESSAGES, count_tokens
from dynamo_mm.server.http.routes.openapi import OPEN_PATHS, RERANK_PATHS, SCORE_PATHS, openapi
from dynamo_mm.server.http.routes.operations import Operations, Resize
from dynamo_mm.server.http.routes.pooling import EMBEDDINGS, RERANK, SCORE
from dynamo_mm.server.http.routes.responses import RESPONSES, delete_response, get_response
from dynamo_mm.server.http.routes.tokens import detokenize, tokenize
from dynamo_mm.server.http.routes.transcriptions import listen
from dynamo_mm.server.http.wire import CLIENT_TIMEOUT_SECONDS, error_response
from dynamo_mm.server.service import Service

if TYPE_CHECKING:
    from dynamo_mm.models.registry import Model

_BACKLOG = 4096
_CLOSE_SECONDS = 0.5


class Frontend:
    def __init__(
        self, config: FrontendConfig, model: "Model", backend: Backend, resize: Resize | None = None
    ) -> None:
        self._config = config
        self._service = service = Service(config, model, backend)
        self.metrics = service.metrics
        self.store = service.store
        self.task = service.task
        self._origins = Origins(config.allowed_origins)
        self._operations = operations = Operations(service, resize)
        self._running = 0
        self._idle = asyncio.Event()
        self._idle.set()
        CHAT.body.model_rebuild()  # now, and not during the first request
        self._app = web.Application(
            middlewares=[self._admit], client_max_size=int(config.max_body_size_mb * MB)
        )
        self._app.add_routes(
            [
                web.post("/v1/chat/completions", partial(CHAT.serve, service)),
                web.post("/v1/completions", partial(COMPLETIONS.serve, service)),
                web.post("/v1/responses", partial(RESPONSES.serve, service)),
                web.get("/v1/responses/{response_id}", partial(get_response, service)),
                web.delete("/v1/responses/{response_id}", partial(delete_response, service)),
                web.post("/v1/messages", partial(MESSAGES.serve, service)),
                web.post("/v1/messages/count_tokens", partial(count_tokens, service)),
                web.post("/v1/audio/transcriptions", partial(listen, "transcribe", service)),
                web.post("/v1/audio/translations", partial(listen, "translate", service)),
                web.post("/v1/embeddings", partial(EMBEDDINGS.serve, service)),
                *(web.post(path, partial(RERANK.serve, service)) for path in RERANK_PATHS),
                *(web.post(path, partial(SCORE.serve, service)) for path in SCORE_PATHS),
                web.post("/tokenize", partial(tokenize, service)),
                web.post("/detokenize", partial(detokenize, service)),
                web.post("/scale", operations.scale),
                web.get("/", playground),
                web.get("/v1/models", operations.models),
                web.get("/v1/models/{model:.+}", operations.model),
                web.get("/workers", operations.workers),
                web.get("/live", operations.live),
                web.get("/health", operations.health),
                web.get("/metrics", operations.metrics),
                web.get("/openapi.json", partial(openapi, bool(config.api_key))),
            ]
        )
        if config.allowed_origins:
            self._app.on_response_prepare.append(self._origins.mark)
        self._runner = web.AppRunner(
            self._app, handler_cancellation=True, access_log=None, shutdown_timeout=_CLOSE_SECONDS
        )

    async def start(self) -> int:
        """Listen, and return the port."""
        tls = self._config.tls_context()
        listener = _listen(self._config.host, self._config.port)
        await self._runner.setup()
        await web.SockSite(self._runner, listener, ssl_context=tls, backlog=_BACKLOG).start()
        return listener.getsockname()[1]

    async def drain(self, timeout: float) -> None:
        """Refuse new requests, give the running ones `timeout` seconds, and close."""
        self._operations.draining = True
        with suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), timeout)
        await self._runner.cleanup()
        await self._service.media.close()

    @web.middleware
    async def _admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if self._origins.is_preflight(request):
                return self._origins.answer_preflight(request)
            if request.path not in OPEN_PATHS:
                self._check_key(request)
            if request.method != "POST":
                return await handler(request)
            if self._operations.draining:
                raise RequestError("The server is shutting down.", 503)
            self._running += 1
            self._idle.clear()
            try:
                return await handler(request)
            finally:
                self._running -= 1
                if not self._running:
                    self._idle.set()
        except web.HTTPException as error:
            message = f"{error.reason}: {request.method} {request.raw_path[:200]}"
            response = error_response(request, RequestError(message, error.status))
            if allowed := error.headers.get("Allow"):
                response.headers["Allow"] = allowed
            return response
        except Exception as error:
            return error_response(request, as_request_error(error))

    def _check_key(self, request: web.Request) -> None:
        if key := self._config.api_key:
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            # Anthropic's clients send the second.
            offers = (
                given if scheme.lower() == "bearer" else "",
                request.headers.get("X-Api-Key", ""),
            )
            encoded = (offer.strip().encode(errors="surrogateescape") for offer in offers)
            if not any(hmac.compare_digest(offer, key.encode()) for offer in encoded):
                raise RequestError(
                    "Send the API key as 'Authorization: Bearer KEY' or 'X-Api-Key: KEY'.",
                    401,
                )


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
        raise StartupError(f"Cannot listen on {host}, port {port}: {reason.lower()}.") from None
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Connections inherit this, which ends those whose client has stopped reading.
        milliseconds = CLIENT_TIMEOUT_SECONDS * 1000
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
    return listener
