"""Reads what a job lacks from the sources that are quicker than computing it.

A sequence is admitted as if the pools held all that its sources do, and waits while those pages
are read. If a block does not arrive, it queues again, and finds the others in the prefix cache.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from collections.abc import Sequence as Many
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from functools import cache, partial

from dynamo_mm.engine.cache.groups import common_hit
from dynamo_mm.engine.cache.reads import PendingReads
from dynamo_mm.engine.pacer import Pacer
from dynamo_mm.engine.reporter import Reporter
from dynamo_mm.engine.scheduler import Scheduler
from dynamo_mm.engine.sequence import Sequence
from dynamo_mm.engine.tiers.holdings import Holdings
from dynamo_mm.engine.tiers.source import Page, PageName, PageSource
from dynamo_mm.engine.tiles.embedding_cache import CachedTile
from dynamo_mm.engine.tiles.supply import TileSupply
from dynamo_mm.protocol.request import Tile
from dynamo_mm.transfer.interface import EMBEDDINGS

# A shared folder may stop answering. Nothing is looked up until it answers again.
_LOOKUP_SECONDS = 1.0


@dataclass(eq=False)
class _Fetch:
    own_hit: int = 0
    hit: int = 0
    seen: int = 0  # leading blocks that earlier sequences shared
    source_of: dict[PageName, PageSource] = field(default_factory=dict)
    reading: int = 0  # sources
    lacks_blocks: bool = False


class PageFetcher:
    def __init__(
        self,
        stores: Many[PageSource],
        own: Holdings,
        reads: PendingReads,
        scheduler: Scheduler,
        tiles: TileSupply,
        pacer: Pacer,
        reporter: Reporter,
        on_ready: Callable[[Sequence], None],
    ) -> None:
        """`on_ready` hears of each sequence whose reads have brought all that it waited for."""
        self.sources_of: dict[str, list[PageSource]] = {}  # by job, where they are not the stores
        self._stores = stores
        self._own = own
        self._reads = reads
        self._scheduler = scheduler
        self._tiles = tiles
        self._pacer = pacer
        self._reporter = reporter
        self._on_ready = on_ready
        self._looker = ThreadPoolExecutor(1, thread_name_prefix="lookups")
        self._lookup: Future[_Fetch] | None = None

    def find(self, sequence: Sequence, hit: int, most: int) -> tuple[int, int]:
        if sequence.awaits_kv:  # the workers before it have all that it needs
            return hit, hit
        asked = sequence.layout.tiles, sequence.hashes.values, hit, most
        fetch = sequence.fetch = self._look_up(self._sources(sequence), *asked)
        return (fetch.hit, fetch.seen) if fetch else (hit, hit)

    def fetch(self, sequence: Sequence) -> None:
        if isinstance(fetch := sequence.fetch, _Fetch):
            hashes, pages = sequence.hashes.values, []
            for (region, group), table in zip(
                self._own.groups.items(), sequence.tables, strict=True
            ):
                for index in group.to_resume(fetch.hit):
                    if (region, hashes[index]) in fetch.source_of:
                        pages.append(self._own.block(region, hashes[index], table.block_for(index)))
                        group.pin(pages[-1].slots)
            self._start(fetch, pages, sequence)

    def fetch_tile(self, tile: Tile) -> None:
        """For a job that only encodes."""
        if fetch := self._look_up(self._stores, [tile], [], 0, 0):
            self._start(fetch, [], None)

    def close(self) -> None:
        self._looker.shutdown(wait=False)

    def _sources(self, sequence: Sequence) -> Many[PageSource]:
        return self.sources_of.get(sequence.job, self._stores)

    def _look_up(
        self,
        sources: Many[PageSource],
        tiles: Iterable[Tile],
        hashes: list[bytes],
        hit: int,
        most: int,
    ) -> _Fetch | None:
        entries = (self._own.tiles.entries[tile.key] for tile in tiles)
        lacking = [self._own.tile(entry) for entry in entries if not (entry.ready or entry.filling)]
        is_stuck = self._lookup and not self._lookup.done()
        if is_stuck or not (sources and (lacking or hit < most)):
            return None
        lookup = self._lookup = self._looker.submit(
            self._choose, sources, lacking, hashes, hit, most
        )
        is_done = wait([lookup], _LOOKUP_SECONDS).done
        return lookup.result() if is_done and lookup.result().source_of else None

    def _choose(
        self, sources: Many[PageSource], tiles: list[Page], hashes: list[bytes], own: int, most: int
    ) -> _Fetch:
        quickest = sorted(sources, key=lambda source: source.rate.seconds(0))

        @cache
        def source_of(name: PageName) -> PageSource | None:
            return next((source for source in quickest if source.holds(name)), None)

        def holds(region: str, key: bytes) -> bool:
            return source_of((region, key)) is not None

        fetch = _Fetch(own, own)
        for page in tiles:
            rows = self._own.tiles.entries[page.key].tile.rows
            source = source_of(page.name)
            if source and source.rate.seconds(page.nbytes) < self._tiles.seconds_for(rows):
                fetch.source_of[page.name] = source
        if own < most:
            groups = list(self._own.groups.values())
            elsewhere = [partial(holds, region) for region in self._own.groups]
            fetch.seen = groups[0].longest_hit(hashes, most, elsewhere[0])
            hit = common_hit(groups, hashes, fetch.seen, elsewhere)
            lacking = (name for name in self._own.to_resume(hashes, hit) if not self._own.has(name))
            found = {name: source for name in lacking if (source := source_of(name))}
            sizes, size = self._own.slot_bytes, self._scheduler.block_size
            seconds = sum(source.rate.seconds(sizes[name[0]]) for name, source in found.items())
            if hit > own and seconds < self._pacer.seconds_for(own * size, hit * size):
                fetch.hit = hit
                fetch.source_of |= found
        return fetch

    def _start(self, fetch: _Fetch, blocks: list[Page], sequence: Sequence | None) -> None:
        keys = (key for region, key in fetch.source_of if region == EMBEDDINGS)
        entries = {key: entry for key in keys if (entry := self._own.tiles.begin_fill(key))}
        by_source: dict[PageSource, list[Page]] = {}
        for page in (*blocks, *map(self._own.tile, entries.values())):
            by_source.setdefault(fetch.source_of[page.name], []).append(page)
        fetch.reading = len(by_source)
        for source, pages in by_source.items():
            read = fetch, sequence, source, pages, entries
            ended, overdue = partial(self._end_read, *read), partial(self._give_up, *read)
            source.read(pages, self._reads.watch(pages[0].region, ended, overdue))

    def _end_read(
        self,
        fetch: _Fetch,
        sequence: Sequence | None,
        source: PageSource,
        pages: list[Page],
        entries: dict[bytes, CachedTile],
        arrived: Many[Page],
    ) -> None:
        names, tiles = {page.name for page in arrived}, 0
        for page in pages:
            if page.region == EMBEDDINGS:
                entries[page.key].is_encoded = page.name in names
                self._tiles.end_fill(entries[page.key], filled=page.name in names)
                tiles += page.name in names
                continue
            group = self._own.groups[page.region]
            if page.name in names:
                group.pool.publish(page.slots[0], page.key)
            else:
                fetch.lacks_blocks = True
            group.unpin(page.slots)
        if tiles:
            self._reporter.counters[f"tiles_from_{source.tier}"] += tiles
        self._reporter.counters["failed_fetches"] += len(arrived) < len(pages)
        fetch.reading -= 1
        if sequence and sequence.fetch is fetch:
            sequence.cached_tiles += tiles
            sequence.fetched += Counter({f"cached_tiles_{source.tier}": tiles})
            if len(arrived) < len(pages):
                self._distrust(sequence, source)
            if not fetch.reading:
                self._finish(fetch, sequence)

    def _give_up(
        self,
        fetch: _Fetch,
        sequence: Sequence | None,
        source: PageSource,
        pages: list[Page],
        entries: dict[bytes, CachedTile],
    ) -> None:
        source.rate.observe(pages, self._reads.timeout)
        if sequence and sequence.fetch is fetch:
            self._distrust(sequence, source)
            self._scheduler.restart(sequence)
        for page in pages:
            if page.region == EMBEDDINGS:
                self._tiles.give_up(entries[page.key])

    def _distrust(self, sequence: Sequence, source: PageSource) -> None:
        self.sources_of[sequence.job] = [s for s in self._sources(sequence) if s is not source]

    def _finish(self, fetch: _Fetch, sequence: Sequence) -> None:
        hashes, hit = sequence.hashes.values, fetch.hit
        if fetch.lacks_blocks:
            hit = common_hit(self._scheduler.groups, hashes, hit)
        # A window or a state stands for the blocks before it too.
        tier_of = {k: s.tier for (region, k), s in fetch.source_of.items() if region != EMBEDDINGS}
        blocks, tier = Counter[str](), next(iter(tier_of.values()), "")
        for key in reversed(hashes[fetch.own_hit : hit]):
            blocks[tier := tier_of.get(key, tier)] += 1
        for tier, count in blocks.items():
            tokens = count * self._scheduler.block_size
            self._reporter.counters[f"prompt_tokens_from_{tier}"] += tokens
            sequence.fetched[f"cached_tokens_{tier}"] += tokens
        sequence.fetch = None
        if fetch.lacks_blocks:
            self._scheduler.restart(sequence)
        else:
            self._scheduler.report_start(sequence)
            self._on_ready(sequence)
