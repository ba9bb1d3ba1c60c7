"""The routes that show the deployment."""

import asyncio
from dataclasses import asdict
from typing import Any, Literal

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from dynamo_mm.api.common.replies import ReplySchema
from dynamo_mm.api.http.admins import is_admin
from dynamo_mm.api.http.site import SITE
from dynamo_mm.api.http.wire import CALLER, json_response
from dynamo_mm.config.models import SERVER_WIDE
from dynamo_mm.errors import RequestError
from dynamo_mm.serving.catalog import Listed
from dynamo_mm.serving.scrape import take_snapshot

_LONGEST_SETTING = 200  # a chat template is one


class Status(ReplySchema):
    status: Literal["live", "healthy", "unhealthy", "draining"]


class ModelCard(ReplySchema):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    task: Literal["generate", "transcribe", "speak", "embed", "rerank"]
    loaded: bool = True  # the fields below are known only then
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
    settings: dict[str, dict[str, str]]  # by model, those that are not at their defaults


async def live(request: web.Request) -> web.Response:
    return json_response({"status": "live"})


async def health(request: web.Request) -> web.Response:
    site = request.app[SITE]
    if site.catalog.can_serve and not site.draining:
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
    cards = []
    for each in await request.app[SITE].catalog.listing(request[CALLER]):
        try:
            cards.append(_card(each))
        except RequestError:  # its workers have yet to start
            cards.append(_card(each._replace(target=None)))
    return json_response({"object": "list", "data": cards})


async def model(request: web.Request) -> web.Response:
    """It is loaded, since only then is its card whole."""
    name, caller = request.match_info["model"], request[CALLER]
    target = await request.app[SITE].catalog.reach(caller, name, (), is_admin(request))
    return json_response(_card(Listed(name, target.service.facts, target)))


async def workers(request: web.Request) -> web.Response:
    caller, rows = request[CALLER], list[dict[str, Any]]()
    # They name the server's files.
    shown = request.app[SITE].catalog.serving if is_admin(request) else ()
    settings = {each.name: _worded(each.settings) for each in shown}
    for service in request.app[SITE].catalog.services:
        if caller.may_use(service.config.model_names) or caller.is_admin:
            rows += [asdict(w) | {"model": service.name} for w in service.backend.workers()]
    for row in rows:
        row.update(row.pop("stats"))
    return json_response({"workers": rows, "settings": settings})


def _worded(settings: dict[str, Any]) -> dict[str, str]:
    return {
        name.replace("_", "-"): str(value)[:_LONGEST_SETTING]
        for name, value in settings.items()
        if name not in {*SERVER_WIDE, "served_model_name"}
    }


def _card(model: Listed) -> dict[str, Any]:
    name, facts, target, _ = model
    card = {"id": name, "object": "model", "owned_by": "dynamo-mm", "task": facts.task}
    if target is None:
        return card | {
            "created": int(facts.modified),
            "max_model_len": facts.context,
            "loaded": False,
        }
    service = target.service
    return card | {
        "created": service.created,
        "max_model_len": service.max_tokens,
        "parent": service.name if target.adapter else None,
        "fingerprint": service.fingerprint(target.adapter),
        **service.page_facts,
    }
