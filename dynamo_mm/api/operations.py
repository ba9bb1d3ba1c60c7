"""The routes that show the deployment."""

import asyncio
from dataclasses import asdict
from typing import Any, Literal

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from dynamo_mm.api.common.replies import ReplySchema
from dynamo_mm.api.http.site import SITE
from dynamo_mm.api.http.wire import CALLER, json_response
from dynamo_mm.errors import RequestError
from dynamo_mm.serving.catalog import Target
from dynamo_mm.serving.scrape import take_snapshot


class Status(ReplySchema):
    status: Literal["live", "healthy", "unhealthy", "draining"]


class ModelCard(ReplySchema):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    task: Literal["generate", "transcribe", "embed", "rerank"]
    parent: str | None = None  # of an adapter
    fingerprint: str | None = None  # of the weights and settings that its answers depend on
    page_format: str | None = None  # of an OCR model's answers
    page_edge: int | None = None  # the long side, in pixels, at which pages are drawn


class ModelList(ReplySchema):
    object: Literal["list"]
    data: list[ModelCard]


class WorkerRow(ReplySchema):
    id: str
    model: str
    role: Literal["aggregated", "encode", "prefill", "decode"]
    state: Literal["starting", "ready", "unreachable", "draining", "dead"]
    node: str
    pid: int
    running: int
    waiting: int
    kv_blocks_used: int
    kv_blocks_total: int


class Workers(ReplySchema):
    workers: list[WorkerRow]


async def live(request: web.Request) -> web.Response:
    return json_response({"status": "live"})


async def health(request: web.Request) -> web.Response:
    """One model's trouble must not take the others out of a load balancer."""
    site = request.app[SITE]
    if any(each.backend.ready for each in site.catalog.serving) and not site.draining:
        return json_response({"status": "healthy"})
    response = json_response({"status": "draining" if site.draining else "unhealthy"}, 503)
    response.headers["Retry-After"] = "1"
    return response


async def metrics(request: web.Request) -> web.Response:
    site = request.app[SITE]
    try:
        caller = site.keys.identify(request.headers)
    except RequestError:
        caller = None
    # The backends are read on the loop. Only the wording, which grows with them, is not.
    text = await asyncio.to_thread(generate_latest, take_snapshot(site.catalog, caller))
    return web.Response(body=text, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})


async def models(request: web.Request) -> web.Response:
    cards = [_card(*each) for each in request.app[SITE].catalog.targets(request[CALLER])]
    return json_response({"object": "list", "data": cards})


async def model(request: web.Request) -> web.Response:
    name = request.match_info["model"]
    return json_response(_card(name, request.app[SITE].catalog.choose(request[CALLER], name)))


async def workers(request: web.Request) -> web.Response:
    caller, rows = request[CALLER], list[dict[str, Any]]()
    for service in request.app[SITE].catalog.services:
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
