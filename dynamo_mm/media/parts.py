"""What goes into the media pipeline, and what comes out."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from dynamo_mm.models.media import Layout
from dynamo_mm.protocol.request import PendingTile, Tile, TileData, TileSource

Kind = Literal["image_url", "video_url", "audio_url", "input_audio", "image_embeds", "audio_embeds"]


@dataclass(frozen=True)
class MediaPart:
    kind: Kind
    # The URL, bare base64 or vLLM's `image_embeds` value. None or empty when `uuid` stands for it.
    source: str | Mapping[str, str] | None = field(repr=False)
    uuid: str | None = None
    detail: str = "auto"  # or low; any other is the full tiling
    param: str = ""  # the part's JSON path, for error messages
    is_file: bool = False  # it came as a file, so it may be a document that has only text

    @property
    def modality(self) -> str:
        return self.kind.removeprefix("input_").partition("_")[0]

    @property
    def is_embeds(self) -> bool:
        return self.kind.endswith("_embeds")


@dataclass(frozen=True)
class MediaOptions:
    """A request's own values. None stands for the server's."""

    mm_processor_kwargs: Mapping[str, Any] | None = None
    media_io_kwargs: Mapping[str, Any] | None = None
    video_pruning_rate: float | None = None
    salt: str = ""
    page_text: bool = False  # whether pages come with their text, unless the options say


@dataclass(frozen=True)
class PreparedMedia:
    """One image, page or clip, or a file's text alone. Requests share its arrays, unchanged."""

    identifier: bytes
    layout: Layout
    tiles: tuple[Tile, ...]
    data: tuple[TileSource, ...]  # one per tile; equal tiles are the same object
    dropped_rows: int
    planned_tokens: int | None = None  # the room that a clip's frames were chosen for
    source_bytes: int = 0  # of the file that pending tiles hold; on a document's first page
    text: str = ""  # a page's text layer, which is only ever a draft
    wording: str = ""  # that follows it in the prompt. A page's is left out if there is no room

    async def loaded(self) -> list[TileData]:
        pending = (tile.load() for tile in self.data if isinstance(tile, PendingTile))
        return await asyncio.gather(*pending) or [t for t in self.data if isinstance(t, TileData)]
