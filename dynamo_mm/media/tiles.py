"""The keys of tiles and the identifiers of items, which every later cache relies on."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dynamo_mm.media.parts import PreparedMedia
from dynamo_mm.models.media import Layout
from dynamo_mm.protocol.request import PendingTile, Tile, TileData, TileSource


def build_item(
    layout: Layout, arrays: Sequence[np.ndarray], rows: Sequence[int], salt: str
) -> PreparedMedia:
    """`arrays` are uint8 pixels, int16 samples or float32 embeddings, one per tile."""
    salted = hashlib.sha256(salt.encode(errors="surrogatepass")).digest()
    distinct: dict[bytes, TileData] = {}
    data = []
    for array in arrays:
        digest = hashlib.sha256(salted + f"{array.dtype.str}{array.shape}".encode())
        digest.update(np.ascontiguousarray(array).data)
        key = digest.digest()
        if key not in distinct:
            # A view would keep all of its base alive, unseen by the cache's count of bytes.
            own = np.require(array, requirements=("C_CONTIGUOUS", "OWNDATA"))
            distinct[key] = (
                TileData(key, None, own) if own.dtype == np.float32 else TileData(key, own)
            )
        data.append(distinct[key])
    tiles = tuple(Tile(tile.key, count) for tile, count in zip(data, rows, strict=True))
    return PreparedMedia(identify(layout, tiles, 0), layout, tiles, tuple(data), 0)


def kept_rows(frames: int, rows_per_frame: int, rate: float) -> int:
    """By Efficient Video Sampling. The first frame always stays whole."""
    return max(rows_per_frame, int(frames * rows_per_frame * (1 - rate)))


def pruned(item: PreparedMedia, rate: float) -> PreparedMedia:
    if not rate or item.layout.modality != "video":
        return item
    frames, rows = len(item.tiles), item.tiles[0].rows
    dropped = frames * rows - kept_rows(frames, rows, rate)
    identifier = identify(item.layout, item.tiles, dropped)
    return replace(item, identifier=identifier, dropped_rows=dropped)


def tile_bytes(tile: TileSource) -> int:
    if isinstance(tile, PendingTile):
        return tile.nbytes
    return sum(array.nbytes for array in (tile.pixels, tile.embedding) if array is not None)


def identify(layout: Layout, tiles: Sequence[Tile], dropped_rows: int) -> bytes:
    seconds = [float(value) for value in (layout.duration, *layout.times)]
    text = json.dumps([layout.modality, list(map(int, layout.grid)), seconds, dropped_rows])
    return hashlib.sha256(text.encode() + b"".join(tile.key for tile in tiles)).digest()
