"""The cache of processed media, and the sharing of work that is under way."""

import asyncio
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass, replace
from typing import Any

from dynamo_mm.media.parts import PreparedMedia
from dynamo_mm.media.tiles import tile_bytes
from dynamo_mm.protocol.request import TileData, TileSource

Items = tuple[PreparedMedia, ...]
# About what an entry costs beside its arrays, per tile.
_BOOKKEEPING_BYTES = 512


class ProcessorCache:
    """One model's share of a frontend's cache, which is as large as the largest share may be.

    Least recently used first out. A tile that several entries have is held and counted once.
    """

    def __init__(self, capacity_bytes: int, shares: set["ProcessorCache"]) -> None:
        self._capacity = capacity_bytes
        self._shares = shares
        self._entries: OrderedDict[Hashable, Items] = OrderedDict()
        self._used_at: dict[Hashable, float] = {}
        self._tiles: dict[bytes, TileData] = {}
        self._uses: Counter[bytes] = Counter()
        self.bytes = 0

    def get(self, key: Hashable) -> Items | None:
        items = self._entries.get(key)
        if items is not None:
            self._entries.move_to_end(key)
            self._used_at[key] = time.monotonic()
        return items

    def put(self, key: Hashable, items: Items) -> Items:
        """Returns the items, with the cache's own copy of each tile that it already had."""
        size = sum({tile.key: tile_bytes(tile) for tile in _tiles_of(items)}.values())
        if size + _overhead(items) > self._capacity:
            return items
        items = tuple(replace(item, data=tuple(map(self._hold, item.data))) for item in items)
        self.bytes += _overhead(items)
        self._release(self._entries.pop(key, ()))
        self._entries[key], self._used_at[key] = items, time.monotonic()
        self._shares.add(self)
        self._trim()
        return items

    def close(self) -> None:
        """A decoding that ends later keeps nothing either."""
        self._capacity = 0
        self._trim()
        self._shares.discard(self)

    def _trim(self) -> None:
        while self.bytes > self._capacity:
            self._drop_oldest()
        capacity = max((share._capacity for share in self._shares), default=0)
        while sum(share.bytes for share in self._shares) > capacity:
            held = (share for share in self._shares if share._entries)
            min(held, key=lambda share: share._used_at[next(iter(share._entries))])._drop_oldest()

    def _drop_oldest(self) -> None:
        key, items = self._entries.popitem(last=False)
        del self._used_at[key]
        self._release(items)

    def _hold(self, tile: TileSource) -> TileSource:
        if not isinstance(tile, TileData):
            return tile
        self.bytes += 0 if tile.key in self._tiles else tile_bytes(tile)
        self._uses[tile.key] += 1
        return self._tiles.setdefault(tile.key, tile)

    def _release(self, items: Items) -> None:
        self.bytes -= _overhead(items)
        for tile in _tiles_of(items):
            self._uses[tile.key] -= 1
            if not self._uses[tile.key]:
                del self._uses[tile.key]
                self.bytes -= tile_bytes(self._tiles.pop(tile.key))


def _tiles_of(items: Items) -> list[TileData]:
    return [tile for item in items for tile in item.data if isinstance(tile, TileData)]


def _overhead(items: Items) -> int:
    return sum(
        item.source_bytes + len(item.text) + len(item.wording) + _BOOKKEEPING_BYTES * len(item.data)
        for item in items
    )


@dataclass
class _Flight:
    task: asyncio.Task[Items]
    waiters: int = 0


class SharedWork:
    """One task for all who ask for a key at once. It ends early only if all of them leave."""

    def __init__(self) -> None:
        self._flights: dict[Hashable, _Flight] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._flights

    async def join(self, key: Hashable, start: Callable[[], Coroutine[Any, Any, Items]]) -> Items:
        flight = self._flights.get(key)
        if flight is None:
            flight = self._flights[key] = _Flight(asyncio.create_task(start()))
        flight.waiters += 1
        try:
            return await asyncio.shield(flight.task)
        finally:
            flight.waiters -= 1
            if not flight.waiters:
                del self._flights[key]
                flight.task.cancel()

    def cancel(self) -> None:
        for flight in self._flights.values():
            flight.task.cancel()
