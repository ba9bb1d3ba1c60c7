"""The frontend's entry to media."""

import base64
import hashlib
import io
from collections.abc import Sequence
from typing import TYPE_CHECKING

from PIL import Image

from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.errors import RequestError
from dynamo_mm.frontend.media.parts import MediaOptions, MediaPart, PreparedMedia
from dynamo_mm.models.interface import MediaAdapter
from dynamo_mm.protocol.request import Tile, TileData

if TYPE_CHECKING:
    from dynamo_mm.models.registry import Model


class MediaPipeline:
    def __init__(
        self, config: FrontendConfig, model: "Model", adapter: MediaAdapter | None
    ) -> None:
        self._adapter = adapter
        self.cache_hits = self.cache_misses = self.cache_bytes = 0

    async def prepare(
        self, parts: Sequence[MediaPart], options: MediaOptions, max_tokens: int
    ) -> list[list[PreparedMedia]]:
        """The items of each part. `max_tokens` is the context length."""
        return [[self._image(part, options)] for part in parts]

    def _image(self, part: MediaPart, options: MediaOptions) -> PreparedMedia:
        if self._adapter is None or part.kind != "image_url" or not isinstance(part.source, str):
            raise RequestError("This media is not supported.", param=part.param)
        image = Image.open(io.BytesIO(base64.b64decode(part.source.partition(",")[2])))
        done = self._adapter.process_image(
            image.convert("RGB"), options.mm_processor_kwargs or {}, low_detail=part.low_detail
        )
        keys = [hashlib.sha256(t.tobytes() + options.salt.encode()).digest() for t in done.tiles]
        return PreparedMedia(
            hashlib.sha256(b"".join(keys)).digest(),
            done.layout,
            tuple(map(Tile, keys, self._adapter.tile_rows(done.layout))),
            tuple(map(TileData, keys, done.tiles)),
            0,
        )

    async def close(self) -> None:
        """Release connections and threads."""
