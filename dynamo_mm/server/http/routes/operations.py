"""The routes that show the deployment."""

import asyncio
from dataclasses import asdict
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from dynamo_mm.errors import RequestError
from dynamo_mm.server.access.keys import Keys
from dynamo_mm.server.catalog import Catalog, Target
from dynamo_mm.server.http.wire import CALLER, json_response
from dynamo_mm.server.scrape import take_snapshot


class Operations:
    def __init__(self, catalog: Catalog, keys: Keys) -> None:
        self.draining = False
        self._catalog = catalog
        self._keys = keys

    async def live(self, request: web.Request) -> web.Response:
        return json_response({"status": "live"})

    async def health(self, request: web.Request) -> web.Response:
        """One model's trouble must not take the others out of a load balancer."""
        if any(each.backend.ready for each in self._catalog.serving) and not self.draining:
            return json_response({"status": "healthy"})
        response = json_response({"status": "draining" if self.draining else "unhealthy"}, 503)
        response.headers["Retry-After"] = "1"
        return response

    async def metrics(self, request: web.Request) -> web.Response:
        try:
            caller = self._keys.identify(request.headers)
        except RequestError:
            caller = None
        # The backends are read on the loop. Only the wording, which grows with them, is not.
        text = await asyncio.to_thread(generate_latest, take_snapshot(self._catalog, caller))
        return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def models(self, request: web.Request) -> web.Response:
        cards = [_card(*each) for each in self._catalog.targets(request[CALLER])]
        return json_response({"object": "list", "data": cards})

    async def model(self, request: web.Request) -> web.Response:
        name = request.match_info["model"]
        return json_response(_card(name, self._catalog.choose(request[CALLER], name)))

    async def workers(self, request: web.Request) -> web.Response:
        caller, rows = request[CALLER], list[dict[str, Any]]()
        for service in self._catalog.services:
            if caller.may_use(service.config.model_names) or caller.is_admin:
                rows += [asdict(w) | {"model": service.name} for w in service.backend.workers()]
        for row in rows:
            row.update(row.pop("stats"))
        return json_response({"workers": rows})


def _card(name: str, target: Target) -> dict[str, Any]:
    service = target.service
    return {
        "id": name,
        "object": "model",
        "created": service.created,
        "owned_by": "dynamo-mm",
        "max_model_len": service.max_tokens,
        "task": service.task,
        "parent": service.name if target.adapter else None,
        "fingerprint": service.fingerprint(target.adapter),
        **service.page_facts,
    }
