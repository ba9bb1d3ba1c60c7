"""The routes that change the deployment."""

import json
from typing import Annotated, Any

from aiohttp import web
from pydantic import ConfigDict, Field

from dynamo_mm.api.http.admins import require_admin
from dynamo_mm.api.http.site import SITE
from dynamo_mm.api.http.wire import read_body
from dynamo_mm.api.operations import workers
from dynamo_mm.errors import RequestError
from dynamo_mm.serving.body import Body, Label

WorkerCount = Annotated[int, Field(ge=0, le=10_000, strict=True)]


class _Change(Body):
    """Half of a change is worse than none, so an unknown field is refused."""

    model_config = ConfigDict(extra="forbid")


class ScaleRequest(_Change):
    model: Label | None = None
    aggregated: WorkerCount | None = None
    workers: WorkerCount | None = None  # the same, as the command says it
    encode: WorkerCount | None = None
    prefill: WorkerCount | None = None
    decode: WorkerCount | None = None


class UnloadAdapterRequest(_Change):
    lora_name: Label
    lora_int_id: int | None = None  # vLLM's own number for it


class LoadAdapterRequest(_Change):
    lora_name: Label
    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]
    load_inplace: bool = False  # replace an adapter of that name
    model: Label | None = None  # its parent


class ModelSettings(Body):
    """Any of `serve`'s flags that belong to one model, as in a file of several models."""

    model_config = ConfigDict(extra="allow")
    model: Annotated[str, Field(min_length=1, max_length=4096)]


async def scale(request: web.Request) -> web.Response:
    require_admin(request, "scale it", trusts_shared_key=True)
    counts = (await read_body(request, ScaleRequest)).model_dump(exclude_none=True)
    model = counts.pop("model", None)
    if "workers" in counts and counts.setdefault("aggregated", counts["workers"]) != counts.pop(
        "workers"
    ):
        raise RequestError("workers and aggregated are one count, so give only one of them.")
    if not counts:
        raise RequestError("Give a count for workers, encode, prefill or decode.")
    await request.app[SITE].order("resize", counts, model)
    return await workers(request)


async def put_model(request: web.Request) -> web.Response:
    require_admin(request, "change its models")
    given = (await read_body(request, ModelSettings)).model_dump(exclude_none=True)
    texts = {name: _texts(value) for name, value in given.items()}
    await request.app[SITE].order("put_model", request.match_info["model"], texts)
    return await workers(request)


async def remove_model(request: web.Request) -> web.Response:
    require_admin(request, "change its models")
    await request.app[SITE].order("remove_model", request.match_info["model"])
    return await workers(request)


async def load_adapter(request: web.Request) -> web.Response:
    require_admin(request, "load adapters", trusts_shared_key=True)
    body = await read_body(request, LoadAdapterRequest)
    await request.app[SITE].order(
        "load_adapter", body.lora_name, body.lora_path, body.model, body.load_inplace
    )
    return web.Response(text=f"The adapter {body.lora_name!r} is loaded.\n")


async def unload_adapter(request: web.Request) -> web.Response:
    require_admin(request, "unload adapters", trusts_shared_key=True)
    body = await read_body(request, UnloadAdapterRequest)
    await request.app[SITE].order("unload_adapter", body.lora_name)
    return web.Response(text=f"The adapter {body.lora_name!r} is unloaded.\n")


def _texts(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value]
    return [each if isinstance(each, str) else json.dumps(each) for each in values]
