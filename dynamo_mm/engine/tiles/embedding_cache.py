"""Which pages of the embedding arena hold which tile, and who is waiting for them.

A job reserves pages for all of its tiles at once or not at all, so waiting jobs hold nothing
and cannot starve each other.
"""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from dynamo_mm.engine.assets import MissingAssets
from dynamo_mm.engine.reporter import Reporter
from dynamo_mm.protocol.request import Tile


@dataclass(eq=False)
class CachedTile:
    tile: Tile
    pages: list[int]
    holders: dict[str, None] = field(default_factory=dict)  # jobs, oldest first
    filling: bool = False  # the tower or a read will write to the pages
    ready: bool = False
    is_encoded: bool = False  # by this worker's tower, or read in place of that


class EmbeddingCache:
    def __init__(
        self, pages: int, page_rows: int, missing: MissingAssets, reporter: Reporter
    ) -> None:
        self.size = pages
        self.page_rows = page_rows
        self.entries: dict[bytes, CachedTile] = {}
        self._reporter = reporter
        self._blank = list(reversed(range(pages)))
        self._idle: OrderedDict[bytes, CachedTile] = OrderedDict()  # ready and unheld, oldest first
        self._idle_pages = 0
        self._held: dict[str, list[CachedTile]] = {}
        self._missing = missing
        self.on_loss: Callable[[bytes], None] = lambda key: None

    @property
    def free(self) -> int:
        return len(self._blank) + self._idle_pages

    def is_ready(self, key: bytes) -> bool:
        return key in self.entries and self.entries[key].ready

    def can_ever_hold(self, tiles: Iterable[Tile]) -> bool:
        return sum(map(self._pages_for, set(tiles))) <= self.size

    def acquire(self, job: str, tiles: Iterable[Tile]) -> int | None:
        """Hold all of `tiles` and return how many were known, or None if there is no room."""
        distinct = {tile.key: tile for tile in tiles}
        known = [self.entries[key] for key in distinct if key in self.entries]
        new = [tile for key, tile in distinct.items() if key not in self.entries]
        reclaimed = sum(len(entry.pages) for entry in known if entry.tile.key in self._idle)
        if sum(map(self._pages_for, new)) > self.free - reclaimed:
            return None
        for entry in known:
            self._idle.pop(entry.tile.key, None)
        self._idle_pages -= reclaimed
        held = self._held[job] = known + [self._create(tile) for tile in new]
        for entry in held:
            entry.holders[job] = None
        self._reporter.counters["embedding_cache_hits"] += len(known)
        self._reporter.counters["embedding_cache_misses"] += len(new)
        return len(known)

    def release(self, job: str) -> None:
        for entry in reversed(self._held.pop(job, [])):
            del entry.holders[job]
            self._settle(entry)

    def begin_fill(self, key: bytes) -> CachedTile | None:
        """Claim an entry for writing, or return None where its content is no longer wanted."""
        if key not in self.entries or not self._missing.drop(key):
            return None
        entry = self.entries[key]
        entry.filling = True
        return entry

    def end_fill(self, entry: CachedTile, *, filled: bool) -> None:
        entry.filling = False
        entry.ready = filled and self.entries.get(entry.tile.key) is entry
        if entry.ready:
            self._reporter.cache_changes[entry.tile.key] = True
        self._settle(entry)

    def disown(self, entry: CachedTile) -> None:
        """Let the tile start afresh on other pages. These stay reserved until `end_fill`."""
        if self.entries.get(entry.tile.key) is entry:
            del self.entries[entry.tile.key]
            self.on_loss(entry.tile.key)
            self._missing.drop(entry.tile.key)
            self._reporter.cache_changes[entry.tile.key] = False

    def _pages_for(self, tile: Tile) -> int:
        return -(-tile.rows // self.page_rows)

    def _create(self, tile: Tile) -> CachedTile:
        count = self._pages_for(tile)
        while len(self._blank) < count:
            _, oldest = self._idle.popitem(last=False)
            self._idle_pages -= len(oldest.pages)
            self._drop(oldest)
        entry = self.entries[tile.key] = CachedTile(tile, [self._blank.pop() for _ in range(count)])
        self._missing.want(tile.key, entry.holders)
        return entry

    def _settle(self, entry: CachedTile) -> None:
        if entry.filling:
            return
        if entry.holders:
            if not entry.ready:
                self._missing.want(entry.tile.key, entry.holders)
        elif entry.ready:
            self._idle[entry.tile.key] = entry
            self._idle_pages += len(entry.pages)
        else:
            self._drop(entry)

    def _drop(self, entry: CachedTile) -> None:
        self.disown(entry)
        self._blank += reversed(entry.pages)
