"""Makes each page of a document an item, whose tiles are known long before their pixels."""

import asyncio
import hashlib
import json
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

from PIL import Image

from dynamo_mm.config.frontend import MediaPolicy
from dynamo_mm.errors import RequestError
from dynamo_mm.media.cache import Items, ProcessorCache, SharedWork
from dynamo_mm.media.documents.files import Document, Size, open_document
from dynamo_mm.media.documents.wording import page_wording
from dynamo_mm.media.lanes import Checkpoint, Lanes
from dynamo_mm.media.limits import check_bytes
from dynamo_mm.media.options import Settings
from dynamo_mm.media.page_choice import PageChoice
from dynamo_mm.media.parts import PreparedMedia
from dynamo_mm.media.signatures import is_tiff
from dynamo_mm.media.sources import Content
from dynamo_mm.media.tiles import identify
from dynamo_mm.models.interface import MediaAdapter, Processed
from dynamo_mm.models.media import Layout
from dynamo_mm.protocol.request import PendingTile, Tile, TileData

# Of one document, so that one whose pages all hang leaves threads for the others.
_PAGES_AT_ONCE = max(2, min((os.cpu_count() or 1) // 2, 8))


class _Shape(NamedTuple):
    layout: Layout
    rows: list[int]  # by tile
    nbytes: list[int]
    tokens: int


@dataclass(frozen=True)
class _Page:
    document: Document
    turns: asyncio.Semaphore
    index: int
    size: Size
    options: Mapping[str, Any]
    low_detail: bool
    key: bytes


class Pages:
    def __init__(
        self, policy: MediaPolicy, adapter: MediaAdapter, lanes: Lanes, cache: ProcessorCache
    ) -> None:
        self._policy = policy
        self._adapter = adapter
        self._lanes = lanes
        self._cache = cache
        self._drawing = SharedWork()
        self._shape_of = lru_cache(256)(self._find_shape)
        self.drawn = 0

    def plan(
        self,
        content: Content,
        settings: Settings,
        low_detail: bool,
        context: int,
        checkpoint: Checkpoint,
    ) -> Items | None:
        """None for a TIFF that is just a picture."""
        choice, adapter = settings.pages, self._adapter
        document = open_document(content.blob, self._policy.max_image_pixels, checkpoint)
        if document is None or (
            is_tiff(content.blob) and len(document.inches) == 1 and choice == PageChoice()
        ):
            return None
        indexes, turns = choice.indexes(len(document.inches)), asyncio.Semaphore(_PAGES_AT_ONCE)
        items: list[PreparedMedia] = []
        tokens = nbytes = 0
        for index in indexes:
            checkpoint()
            size = document.size(
                index, adapter.page_edge(settings.processor), choice.dpi, checkpoint
            )
            options = settings.processor
            if choice.dpi and not options:  # or a model that enlarges pictures would undo it
                options = adapter.budget_options(size, sys.maxsize)
            how = size, json.dumps(options, sort_keys=True), low_detail
            shape = self._shape_of(*how)
            tokens, nbytes = tokens + shape.tokens, nbytes + sum(shape.nbytes)
            if tokens >= context:
                raise _too_many(len(indexes), len(items), context)
            check_bytes(nbytes, self._policy)
            key = hashlib.sha256(
                content.digest + ascii((index, how, settings.salt)).encode()
            ).digest()
            items.append(
                self._item(_Page(document, turns, index, size, options, low_detail, key), shape)
            )
        items[0] = replace(items[0], source_bytes=content.blob.size)
        texts = document.texts(indexes, checkpoint)
        items = [replace(item, text=text) for item, text in zip(items, texts, strict=True)]
        if settings.page_text:
            for at, text in enumerate(document.trusted_texts(indexes, checkpoint)):
                items[at] = replace(items[at], wording=text and page_wording(indexes[at], text))
        return tuple(items)

    def _find_shape(self, size: Size, options: str, low_detail: bool) -> _Shape:
        """How a picture is cut depends only on its size."""
        adapter, blank = self._adapter, Image.new("RGB", size)
        cut = adapter.process_image(blank, json.loads(options), low_detail=low_detail)
        sizes = [tile.nbytes for tile in cut.tiles]
        return _Shape(
            cut.layout, adapter.tile_rows(cut.layout), sizes, adapter.count_tokens(cut.layout)
        )

    def _item(self, page: _Page, shape: _Shape) -> PreparedMedia:
        keys = [
            hashlib.sha256(page.key + bytes(str(n), "ascii")).digest()
            for n in range(len(shape.rows))
        ]
        tiles = tuple(map(Tile, keys, shape.rows))
        bare = PreparedMedia(identify(shape.layout, tiles, 0), shape.layout, tiles, (), 0)
        pending = (
            PendingTile(key, nbytes, partial(self._tile, page, bare, number))
            for number, (key, nbytes) in enumerate(zip(keys, shape.nbytes, strict=True))
        )
        return replace(bare, data=tuple(pending))

    async def _tile(self, page: _Page, bare: PreparedMedia, number: int) -> TileData:
        async def draw() -> Items:
            async with page.turns:
                cut = await self._lanes.pages.run(partial(self._cut, page))
            self.drawn += 1
            if cut.layout != bare.layout:
                raise RuntimeError(f"a page was cut as {cut.layout}, not as {bare.layout}")
            pairs = zip(bare.tiles, cut.tiles, strict=True)
            data = tuple(TileData(tile.key, pixels.copy()) for tile, pixels in pairs)
            return self._cache.put(page.key, (replace(bare, data=data),))

        (item,) = self._cache.get(page.key) or await self._drawing.join(page.key, draw)
        tile = item.data[number]
        assert isinstance(tile, TileData)
        return tile

    def _cut(self, page: _Page, checkpoint: Checkpoint) -> Processed:
        image = page.document.draw(page.index, page.size, checkpoint)
        return self._adapter.process_image(image, page.options, low_detail=page.low_detail)


def _too_many(pages: int, fitting: int, context: int) -> RequestError:
    return RequestError(
        f"{fitting} of the document's {pages} pages fit the maximum context length of {context} "
        "tokens. Choose fewer or coarser pages with media_io_kwargs.document's pages and dpi. "
        "`dynamo-mm convert` reads a document of any length."
    )
