"""What a worker's own pools hold, as pages."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from dynamo_mm.engine.cache.groups import Group
from dynamo_mm.engine.tiers.page_bytes import PageBytes
from dynamo_mm.engine.tiers.source import Page, PageName
from dynamo_mm.engine.tiles.embedding_cache import CachedTile, EmbeddingCache
from dynamo_mm.transfer.interface import EMBEDDINGS, cache_region


class Holdings:
    def __init__(self, groups: Sequence[Group], tiles: EmbeddingCache, memory: PageBytes) -> None:
        self.groups = {cache_region(number): group for number, group in enumerate(groups)}
        self.tiles = tiles
        self.slot_bytes = {region: slots.shape[1] for region, slots in memory.slots.items()}

    def watch(self, on_loss: Callable[[PageName], None]) -> None:
        """`on_loss` hears of each page before its slots can be reused."""

        def lost(region: str, key: bytes) -> None:
            on_loss((region, key))

        self.tiles.on_loss = partial(lost, EMBEDDINGS)
        for region, group in self.groups.items():
            group.pool.on_loss = partial(lost, region)

    def block(self, region: str, key: bytes, slot: int) -> Page:
        return Page(region, key, (slot,), self.slot_bytes[region])

    def tile(self, entry: CachedTile) -> Page:
        row_bytes = self.slot_bytes[EMBEDDINGS] // self.tiles.page_rows
        return Page(EMBEDDINGS, entry.tile.key, entry.pages, entry.tile.rows * row_bytes)

    def to_resume(self, hashes: Sequence[bytes], hit: int) -> list[PageName]:
        """What a sequence needs in order to go on after so many blocks."""
        groups = self.groups.items()
        return [(region, hashes[at]) for region, group in groups for at in group.to_resume(hit)]

    def has(self, name: PageName) -> bool:
        return name[1] in self.groups[name[0]].pool.block_of

    def blocks(self, names: Iterable[PageName]) -> Iterator[Page]:
        """Those of them that are held."""
        for region, key in names:
            if (slot := self.groups[region].pool.block_of.get(key)) is not None:
                yield self.block(region, key, slot)

    def ready_tiles(self, keys: Iterable[bytes]) -> list[CachedTile]:
        return [self.tiles.entries[key] for key in keys if self.tiles.is_ready(key)]

    def free_bytes(self) -> int:
        return sum(g.pool.free * self.slot_bytes[region] for region, g in self.groups.items())
