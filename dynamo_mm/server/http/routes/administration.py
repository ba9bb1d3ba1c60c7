"""The routes that change the deployment."""

import ipaddress
import json
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.errors import RequestError
from dynamo_mm.server.http.routes.operations import Operations
from dynamo_mm.server.http.wire import CALLER, read_body
from dynamo_mm.server.orders import Order
from dynamo_mm.server.schema import plain

# Behind a proxy or in a browser, a loopback connection acts for someone else.
_ON_BEHALF_HEADERS = ("origin", "forwarded", "via", "x-real-ip", "x-forwarded-")


@dataclass(frozen=True)
class Administration:
    config: FrontendConfig
    operations: Operations
    order: Order

    async def scale(self, request: web.Request) -> web.Response:
        self._guard(request, "scale it")
        counts = (await read_body(request, plain.ScaleRequest)).model_dump(exclude_none=True)
        model = counts.pop("model", None)
        if not counts:
            raise RequestError("Give a count for aggregated, encode, prefill or decode.")
        await self.order("resize", counts, model)
        return await self.operations.workers(request)

    async def put_model(self, request: web.Request) -> web.Response:
        self._guard(request, "change its models", trusts_shared_key=False)
        given = (await read_body(request, plain.ModelSettings)).model_dump(exclude_none=True)
        texts = {name: _texts(value) for name, value in given.items()}
        await self.order("put_model", request.match_info["model"], texts)
        return await self.operations.workers(request)

    async def remove_model(self, request: web.Request) -> web.Response:
        self._guard(request, "change its models", trusts_shared_key=False)
        await self.order("remove_model", request.match_info["model"])
        return await self.operations.workers(request)

    async def load_adapter(self, request: web.Request) -> web.Response:
        self._guard(request, "load adapters")
        body = await read_body(request, plain.LoadAdapterRequest)
        await self.order(
            "load_adapter", body.lora_name, body.lora_path, body.model, body.load_inplace
        )
        return web.Response(text=f"The adapter {body.lora_name!r} is loaded.\n")

    async def unload_adapter(self, request: web.Request) -> web.Response:
        self._guard(request, "unload adapters")
        body = await read_body(request, plain.UnloadAdapterRequest)
        await self.order("unload_adapter", body.lora_name)
        return web.Response(text=f"The adapter {body.lora_name!r} is unloaded.\n")

    def _guard(self, request: web.Request, deed: str, *, trusts_shared_key: bool = True) -> None:
        """Every client has a shared key, and a model's settings name the server's files."""
        if self.config.api_keys:
            if not request[CALLER].is_admin:
                raise RequestError(f"Only a key with admin: true may {deed}.", 403)
        elif not ((self.config.api_key and trusts_shared_key) or _is_local_program(request)):
            flag = "--api-key" if trusts_shared_key else "--api-keys"
            raise RequestError(
                f"Without {flag}, only a program on the server's own machine may {deed}, "
                "and it must send application/json.",
                403,
            )


def _texts(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [each if isinstance(each, str) else json.dumps(each) for each in values]


def _is_local_program(request: web.Request) -> bool:
    return (
        request.remote is not None
        and ipaddress.ip_address(request.remote).is_loopback
        and (request.content_type == "application/json" or request.method == "DELETE")
        and not any(name.lower().startswith(_ON_BEHALF_HEADERS) for name in request.headers)
    )
