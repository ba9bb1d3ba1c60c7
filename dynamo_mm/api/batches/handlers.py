"""Creating, listing, reading and cancelling batches."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from aiohttp import web
from pydantic import Field

from dynamo_mm.api.batches.answering import ENDPOINTS
from dynamo_mm.api.batches.stored import Terms
from dynamo_mm.api.common.replies import ReplySchema
from dynamo_mm.api.files.desk import BATCH_SECONDS
from dynamo_mm.api.files.handlers import Lifetime, Paged
from dynamo_mm.api.files.listing import PageChosen
from dynamo_mm.api.http.site import SITE
from dynamo_mm.api.http.wire import CALLER, json_response, read_body
from dynamo_mm.errors import RequestError
from dynamo_mm.serving.body import Body, Label

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_Metadata = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]


class OutputLifetime(Body):
    anchor: Literal["created_at"] = "created_at"
    seconds: Lifetime = BATCH_SECONDS


class NewBatch(Body):
    input_file_id: Label
    endpoint: Label = Field(examples=list(ENDPOINTS))
    completion_window: str = Field("24h", pattern=r"^[1-9][0-9]{0,4}[smhd]$")
    metadata: _Metadata | None = Field(None, max_length=16)
    output_expires_after: OutputLifetime = Field(default_factory=OutputLifetime)


class BatchObject(ReplySchema):
    id: str
    object: Literal["batch"]
    endpoint: str
    input_file_id: str
    completion_window: str
    status: Literal[
        "validating",
        "in_progress",
        "finalizing",
        "completed",
        "failed",
        "expired",
        "cancelling",
        "cancelled",
    ]
    created_at: int
    expires_at: int
    model: str | None
    metadata: dict[str, str] | None
    output_file_id: str | None
    error_file_id: str | None
    errors: dict[str, Any] | None
    output_bytes: int
    request_counts: dict[Literal["total", "completed", "failed"], int]
    usage: dict[str, int | dict[str, int]]


class BatchList(Paged):
    data: list[BatchObject]


async def create_batch(request: web.Request) -> web.Response:
    site, caller = request.app[SITE], request[CALLER]
    with await caller.admitted():
        body = await read_body(request, NewBatch)
    if body.endpoint not in ENDPOINTS:
        raise RequestError(f"endpoint must be one of {', '.join(ENDPOINTS)}.", param="endpoint")
    site.catalog.require_task(ENDPOINTS[body.endpoint].tasks)
    window = body.completion_window
    terms = Terms(
        body.input_file_id,
        body.endpoint,
        window,
        int(window[:-1]) * _UNIT_SECONDS[window[-1]],
        body.metadata,
        body.output_expires_after.seconds,
    )
    behind = replace(caller, standing=replace(caller.standing, is_batch=True))
    return json_response(
        await site.order("batches.create", caller.standing, behind.as_json(), terms)
    )


async def list_batches(request: web.Request) -> web.Response:
    return await _order("batches.page", request, PageChosen.of(request, 20, 100))


async def get_batch(request: web.Request) -> web.Response:
    return await _order("batches.get", request, request.match_info["batch_id"])


async def cancel_batch(request: web.Request) -> web.Response:
    return await _order("batches.cancel", request, request.match_info["batch_id"])


async def _order(name: str, request: web.Request, about: object) -> web.Response:
    return json_response(await request.app[SITE].order(name, request[CALLER].tenant, about))
