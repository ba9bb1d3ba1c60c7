"""The routes that show and change the deployment."""

import asyncio
import ipaddress
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest

from dynamo_mm.errors import RequestError
from dynamo_mm.server.http.wire import json_response, read_body
from dynamo_mm.server.schema.options import ModelRequest
from dynamo_mm.server.schema.plain import ScaleRequest
from dynamo_mm.server.service import Service

Resize = Callable[[Mapping[str, int]], Awaitable[None]]

# Behind a proxy or in a browser, a loopback connection acts for someone else.
_ON_BEHALF_HEADERS = ("origin", "forwarded", "via", "x-real-ip", "x-forwarded-")


class Operations:
    def __init__(self, service: Service, resize: Resize | None) -> None:
        self.draining = False
        self._service = service
        self._resize = resize
        self._started = int(time.time())

    async def live(self, request: web.Request) -> web.Response:
        return json_response({"status": "live"})

    async def health(self, request: web.Request) -> web.Response:
        if self._service.backend.ready and not self.draining:
            return json_response({"status": "healthy"})
        response = json_response({"status": "draining" if self.draining else "unhealthy"}, 503)
        response.headers["Retry-After"] = "1"
        return response

    async def metrics(self, request: web.Request) -> web.Response:
        # The backend is read on the loop. Only the wording, which grows with it, is not.
        snapshot = _Snapshot(list(self._service.metrics.registry.collect()))
        text = await asyncio.to_thread(generate_latest, snapshot)
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def models(self, request: web.Request) -> web.Response:
        cards = list(map(self._model, self._service.config.model_names))
        return json_response({"object": "list", "data": cards})

    async def model(self, request: web.Request) -> web.Response:
        self._service.check_model(ModelRequest.model_construct(model=request.match_info["model"]))
        return json_response(self._model(request.match_info["model"]))

    async def workers(self, request: web.Request) -> web.Response:
        rows = [asdict(worker) for worker in self._service.backend.workers()]
        for row in rows:
            row.update(row.pop("stats"))
        return json_response({"workers": rows})

    async def scale(self, request: web.Request) -> web.Response:
        if not self._service.config.api_key and not _is_local_program(request):
            raise RequestError(
                "Without --api-key, only a program on the server's own machine may scale it, "
                "and it must send application/json.",
                403,
            )
        counts = (await read_body(request, ScaleRequest)).model_dump(exclude_none=True)
        if not counts:
            raise RequestError("Give a count for aggregated, encode, prefill or decode.")
        if self._resize is None:
            raise RequestError("This deployment cannot be resized.", 409)
        # A client that hangs up must not leave the change half made.
        await asyncio.shield(self._resize(counts))
        return await self.workers(request)

    def _model(self, name: str) -> dict[str, Any]:
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "dynamo-mm",
            "max_model_len": self._service.max_tokens,
            "task": self._service.task,
            **self._service.page_facts,
        }


@dataclass(frozen=True)
class _Snapshot:
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


def _is_local_program(request: web.Request) -> bool:
    return (
        request.remote is not None
        and ipaddress.ip_address(request.remote).is_loopback
        and request.content_type == "application/json"
        and not any(name.lower().startswith(_ON_BEHALF_HEADERS) for name in request.headers)
    )
