"""The reply of `POST /v1/convert`."""

import asyncio
import base64
from dataclasses import replace
from functools import partial
from typing import Any, Literal

from aiohttp import web

from dynamo_mm.api.common.replies import ReplySchema
from dynamo_mm.api.convert.body import ConvertRequest, load_form
from dynamo_mm.api.http.admins import is_admin
from dynamo_mm.api.http.endpoint import Delivery, Endpoint, Writer
from dynamo_mm.api.http.site import SITE
from dynamo_mm.api.http.wording import Text, long_event
from dynamo_mm.media.documents.blocks import Block, Kind, ReadBy
from dynamo_mm.media.documents.chunks import to_chunks
from dynamo_mm.media.documents.outputs import Rendering, page_records
from dynamo_mm.serving.documents.served import ConvertedPage, ServedConversion
from dynamo_mm.serving.run import Run

_RENDERING = Rendering("figures")


class PageRecord(ReplySchema):
    page: int
    error: str | None
    fallback: str | None
    image: str | None = None  # a data URL, with page_images


class BlockPlace(ReplySchema):
    page: int
    box: list[float] | None


class BlockRecord(BlockPlace):
    kind: Kind
    read_by: ReadBy
    text: str
    level: int = 0
    marker: str | None = None
    rows: list[list[str]] | None = None
    language: str | None = None
    image: str | None = None  # a name among the figures


class ChunkRecord(ReplySchema):
    text: str
    headings: list[str]
    pages: list[int]
    places: list[BlockPlace]


class ConvertedDocument(ReplySchema):
    object: Literal["document"]
    pages: list[PageRecord]
    markdown: str | None = None
    blocks: list[BlockRecord] | None = None
    chunks: list[ChunkRecord] | None = None
    figures: dict[str, str] | None = None  # each file in base64, by its name


class _DocumentWriter(Writer):
    """Each event of a stream is a document of one page, with both its Markdown and its blocks.

    Chunks run across pages, so they come last, in an event of their own.
    """

    def __init__(self, request: ConvertRequest) -> None:
        self._formats = ("markdown", "json") if request.stream else (request.format,)
        self._chunk_size = request.chunk_size
        self._ends_in_chunks = request.stream and request.format == "chunks"
        self._streamed: list[list[Block]] = []
        self._last: list[dict[str, Any]] = []

    def is_slow(self, events: list[ConvertedPage], /) -> bool:
        return True

    def whole(self, events: list[ConvertedPage], /) -> dict[str, Any]:
        pages = {each.number: each.page for each in events}
        reply: dict[str, Any] = {"object": "document", "pages": page_records(pages)}
        for record, each in zip(reply["pages"], events, strict=True):
            if each.view:
                record["image"] = f"data:image/jpeg;base64,{_base64(each.view)}"
        if "chunks" in self._formats:
            blocks = (page.blocks for page in pages.values())
            return reply | {"chunks": to_chunks(blocks, self._chunk_size)}
        if "markdown" in self._formats:
            reply["markdown"] = _RENDERING.markdown(pages)
        if "json" in self._formats:
            reply["blocks"] = _RENDERING.blocks(pages)
        figures = _RENDERING.figures(pages.values())
        return reply | {"figures": {name: _base64(file) for name, file in figures.items()}}

    def streamed(self, event: ConvertedPage) -> dict[str, Any]:
        if self._ends_in_chunks:
            self._streamed.append([replace(block, image=b"") for block in event.page.blocks])
        return self.whole([event])

    async def keep(self) -> None:
        if self._ends_in_chunks:
            chunks = await asyncio.to_thread(to_chunks, self._streamed, self._chunk_size)
            self._last.append({"object": "document", "pages": [], "chunks": chunks})

    def events(self, events: list[dict[str, Any]], /) -> Text:
        return map(long_event, events)

    def closing(self) -> Text:
        return self.events(self._last), "data: [DONE]\n\n"


class _Convert(Endpoint):
    async def accept(self, request: web.Request, run: Run, body: ConvertRequest) -> Delivery:
        """No model is chosen or loaded until a page turns out to need one."""
        site, writer = request.app[SITE], _DocumentWriter(body)
        conversion = ServedConversion(site.catalog, site.config.media, run, body.ask())
        await conversion.begin(may_download=is_admin(request))
        pages = conversion.pages(writer.streamed if body.stream else None)
        return partial(writer.deliver, run, pages, request)


def _base64(file: bytes) -> str:
    return base64.b64encode(file).decode()


CONVERT = _Convert("convert", "conv-", ConvertRequest, _DocumentWriter, (), load_form)
