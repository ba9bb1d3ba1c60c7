"""Uploading, listing, reading and deleting files."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal, get_args
from urllib.parse import quote

from aiohttp import web
from pydantic import Field

from dynamo_mm.api.common.replies import ReplySchema
from dynamo_mm.api.files.desk import BATCH_SECONDS, FileLabel
from dynamo_mm.api.files.listing import PageChosen
from dynamo_mm.api.http.forms import read_form
from dynamo_mm.api.http.site import SITE
from dynamo_mm.api.http.wire import CALLER, CLIENT_TIMEOUT_SECONDS, json_response, send_json
from dynamo_mm.errors import RequestError
from dynamo_mm.media.blob import check_file_size
from dynamo_mm.media.uploads import pieces_of
from dynamo_mm.serving.body import Body, validate

BYTES = "application/octet-stream"
_MOST_LISTED = 10_000
_LONGEST_NAME = 1024

Purpose = Literal["user_data", "vision", "batch", "assistants", "fine-tune", "evals"]
Lifetime = Annotated[int, Field(ge=1, le=10 * 365 * 24 * 3600)]


class FileForm(Body):
    file: Any = Field(json_schema_extra={"type": "string", "format": "binary"})
    purpose: Purpose = "user_data"
    anchor: Literal["created_at"] = Field("created_at", validation_alias="expires_after[anchor]")
    seconds: Lifetime | None = Field(None, validation_alias="expires_after[seconds]")


class FileObject(ReplySchema):
    id: str
    object: Literal["file"]
    bytes: int
    created_at: int
    expires_at: int | None
    filename: str
    purpose: Purpose | Literal["batch_output"]
    status: Literal["processed"]


class Paged(ReplySchema):
    object: Literal["list"]
    first_id: str | None
    last_id: str | None
    has_more: bool


class FileList(Paged):
    data: list[FileObject]


class DeletedFile(ReplySchema):
    id: str
    object: Literal["file"]
    deleted: Literal[True]


async def upload_file(request: web.Request) -> web.Response:
    site, upload = request.app[SITE], secrets.token_hex(16)

    async def pass_on(name: str, pieces: AsyncIterator[bytes]) -> str:
        size = 0
        async for piece in pieces:
            check_file_size(size + len(piece), site.config.media.max_file_size_mb)
            if piece:
                await site.order("files.append", upload, size, piece)
            size += len(piece)
        if not size:
            raise RequestError("The file is empty.", param="file")
        return name[:_LONGEST_NAME].encode(errors="replace").decode() or "upload"

    try:
        with await request[CALLER].admitted():
            form = validate(FileForm, await read_form(request, pass_on))
    except BaseException:
        abandoning = asyncio.ensure_future(site.order("files.abandon", upload))
        abandoning.add_done_callback(lambda done: done.cancelled() or done.exception())
        raise
    seconds = form.seconds or (BATCH_SECONDS if form.purpose == "batch" else None)
    label = FileLabel(form.file, form.purpose, seconds)
    return json_response(await site.order("files.create", upload, request[CALLER].standing, label))


async def list_files(request: web.Request) -> web.StreamResponse:
    chosen, purpose = (
        PageChosen.of(request, _MOST_LISTED, _MOST_LISTED),
        request.query.get("purpose"),
    )
    if purpose not in (None, *(known := (*get_args(Purpose), "batch_output"))):
        raise RequestError(f"purpose must be one of {', '.join(known)}.", param="purpose")
    page = await request.app[SITE].order("files.page", request[CALLER].tenant, chosen, purpose)
    return await send_json(request, page | {"data": iter(page["data"])})


async def get_file(request: web.Request) -> web.Response:
    return json_response(await _order("files.get", request))


async def delete_file(request: web.Request) -> web.Response:
    await _order("files.delete", request)
    return json_response({"id": request.match_info["file_id"], "object": "file", "deleted": True})


async def get_content(request: web.Request) -> web.StreamResponse:
    about = await _order("files.get", request)
    # A browser must never take a user's file for a page of ours.
    disposition = f"attachment; filename*=UTF-8''{quote(about['filename'], safe='')}"
    response = web.StreamResponse(
        headers={"Content-Disposition": disposition, "X-Content-Type-Options": "nosniff"}
    )
    response.content_type, response.content_length = BYTES, about["bytes"]
    await response.prepare(request)
    try:
        if request.method != "HEAD":
            async for piece in pieces_of(request.app[SITE].order, request[CALLER].tenant, about):
                async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
                    await response.write(piece)
    except (RequestError, TimeoutError):
        if request.transport:
            request.transport.abort()  # its length tells the client that it is cut short
    return response


async def _order(name: str, request: web.Request) -> Any:
    tenant, key = request[CALLER].tenant, request.match_info["file_id"]
    return await request.app[SITE].order(name, tenant, key)
