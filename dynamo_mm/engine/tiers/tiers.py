"""Joins an engine to its stores and to other workers' caches."""

from collections.abc import Callable
from collections.abc import Sequence as Many

from dynamo_mm.engine.cache.groups import common_hit
from dynamo_mm.engine.cache.reads import PendingReads
from dynamo_mm.engine.pacer import Pacer
from dynamo_mm.engine.reporter import Reporter
from dynamo_mm.engine.scheduler import Scheduler
from dynamo_mm.engine.sequence import Sequence
from dynamo_mm.engine.tiers.fetcher import PageFetcher
from dynamo_mm.engine.tiers.holdings import Holdings
from dynamo_mm.engine.tiers.keeper import Keeper
from dynamo_mm.engine.tiers.loans import BorrowedPages, Lender
from dynamo_mm.engine.tiers.page_bytes import PageBytes
from dynamo_mm.engine.tiers.source import PageName, ReadRate
from dynamo_mm.engine.tiers.stores import DiskStore, PageStore
from dynamo_mm.engine.tiles.embedding_cache import CachedTile
from dynamo_mm.engine.tiles.supply import TileSupply
from dynamo_mm.protocol.messages import Lend, Offer
from dynamo_mm.transfer.interface import Transport


class Tiers:
    def __init__(
        self,
        stores: Many[PageStore],
        memory: PageBytes,
        transport: Transport,
        reads: PendingReads,
        scheduler: Scheduler,
        tiles: TileSupply,
        pacer: Pacer,
        reporter: Reporter,
        on_ready: Callable[[Sequence], None],
    ) -> None:
        own = self._own = Holdings(scheduler.groups, tiles.cache, memory)
        self.disk = next((store for store in stores if isinstance(store, DiskStore)), None)
        self.lender = Lender(transport)
        self._keepers = [Keeper(store, memory, lambda: reads.post(_nothing)) for store in stores]
        parts = reads, scheduler, tiles, pacer, reporter
        fetcher = self._fetcher = PageFetcher(self._keepers, own, *parts, on_ready)
        self._transport = transport
        self._scheduler = scheduler
        self._tiles = tiles
        self._pacer = pacer
        self._reporter = reporter
        self._peer_rate = ReadRate()
        self._shares_cores = not memory.is_on_gpu
        scheduler.sources, tiles.fetch, tiles.keep = fetcher, fetcher.fetch_tile, self._keep_tile
        own.watch(self._lose)

    def lend(self, command: Lend) -> None:
        own, hashes = self._own, list(command.hashes)
        hit = common_hit(self._scheduler.groups, hashes, len(hashes)) if hashes else 0
        pages = list(own.blocks(own.to_resume(hashes, hit)))
        pages += map(own.tile, own.ready_tiles(command.tiles))
        self._reporter.events.append(Offer(command.job, self.lender.lend(command.job, pages)))

    def borrow(self, job: str, description: bytes) -> None:
        loan = BorrowedPages(description, self._transport, self._peer_rate)
        self._fetcher.sources_of[job] = [loan, *self._keepers]

    def keep(self, sequence: Sequence) -> None:
        """Copy what the pools hold of it to each store that is quicker to read than computing."""
        own, hashes, size = self._own, sequence.hashes.values, self._scheduler.block_size
        for entry in own.ready_tiles(tile.key for tile in sequence.layout.tiles):
            self._keep_tile(entry)
        if not (sequence.keeps_blocks and hashes and own.groups and sequence.started):
            return
        needed = own.to_resume(hashes, len(hashes))
        nbytes = sum(own.slot_bytes[region] for region, _ in needed)
        computing = self._pacer.seconds_for(0, len(hashes) * size)
        rates = {keeper.tier: keeper.rate for keeper in self._keepers} | {"peer": self._peer_rate}
        costs = {
            tier: rate.seconds(nbytes, len(needed)) / computing for tier, rate in rates.items()
        }
        self._reporter.read_costs = tuple((tier, cost) for tier, cost in costs.items() if cost)
        for keeper in self._keepers:
            if costs[keeper.tier] < 1:
                keeper.keep(own.blocks((region, key) for key in hashes for region in own.groups))

    def forget(self, job: str) -> None:
        self.lender.forget(job)
        self._fetcher.sources_of.pop(job, None)

    def pace(self, *, is_busy: bool) -> None:
        """While the engine needs the cores, pages wait until they fill half of its free room."""
        for keeper in self._keepers:
            keeper.pace(self._own.free_bytes() // 2 if is_busy and self._shares_cores else -1)

    def end_step(self, *, is_busy: bool) -> None:
        self.pace(is_busy=is_busy)
        if self.disk:
            self._reporter.disk_changes |= self.disk.take_changes()

    def figures(self) -> dict[str, int]:
        written = {f"{keeper.tier}_bytes_written": keeper.bytes_written for keeper in self._keepers}
        return written | {"pages_unwritten": sum(keeper.waiting for keeper in self._keepers)}

    def close(self) -> None:
        self._fetcher.close()
        for keeper in self._keepers:
            keeper.close()

    def _keep_tile(self, entry: CachedTile) -> None:
        page, computing = self._own.tile(entry), self._tiles.seconds_for(entry.tile.rows)
        for keeper in self._keepers:
            if entry.is_encoded and keeper.rate.seconds(page.nbytes) < computing:
                keeper.keep([page])

    def _lose(self, name: PageName) -> None:
        self.lender.lose(name)
        for keeper in self._keepers:
            keeper.lose(name)


def _nothing() -> None:
    """It wakes the engine, which then reports."""
