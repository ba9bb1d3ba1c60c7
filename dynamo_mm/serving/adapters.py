"""A LoRA adapter as a frontend holds it, and what it changes in a request."""

import hashlib
import logging
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from dynamo_mm.protocol import codec
from dynamo_mm.protocol.request import (
    AdapterData,
    PendingTile,
    Tile,
    TileData,
    TileSource,
    needs_tower,
)
from dynamo_mm.serving.prompt.builder import BuiltPrompt

if TYPE_CHECKING:
    from dynamo_mm.models.loading.lora.peft_files import AdaptableLayers

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Adapter:
    data: AdapterData
    changes_tower: bool

    def applied_to(self, built: BuiltPrompt) -> BuiltPrompt:
        key, tiles, items = self.data.key, built.assets, built.prompt.items
        if self.changes_tower:
            own = {old: _rekeyed(tile, key) for old, tile in tiles.items() if needs_tower(tile)}

            def adapted(tile: Tile) -> Tile:
                return Tile(own[tile.key].key, tile.rows, key) if tile.key in own else tile

            items = tuple(replace(item, tiles=tuple(map(adapted, item.tiles))) for item in items)
            tiles = {tile.key: tile for tile in {**tiles, **own}.values()}
        prompt = replace(built.prompt, items=items, adapter=key)
        return replace(built, prompt=prompt, assets={**tiles, key: self.data})


def open_adapter(name: str, config: bytes, weights: bytes, layers: "AdaptableLayers") -> Adapter:
    """Raises `StartupError`."""
    from dynamo_mm.models.loading.lora.peft_files import read_adapter

    read = read_adapter(config, weights, layers)
    if read.idle:
        reason = "The adapter %r changes %d layers that no answer depends on, such as %s"
        logger.warning(reason, name, len(read.idle), read.idle[0])
    content = codec.encode(read.layers)
    return Adapter(AdapterData(hashlib.sha256(content).digest(), content), read.changes_tower)


def _rekeyed(tile: TileSource, adapter: bytes) -> TileSource:
    key = hashlib.sha256(adapter + tile.key).digest()
    if isinstance(tile, TileData):
        return replace(tile, key=key)

    async def load() -> TileData:
        return replace(await tile.load(), key=key)

    return PendingTile(key, tile.nbytes, load)
