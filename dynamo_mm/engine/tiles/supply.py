"""Fills the embedding cache, from pixels, ready embeddings or another worker, and offers it."""

import math
import time
from collections.abc import Callable

import torch

from dynamo_mm.engine.cache.reads import PendingReads
from dynamo_mm.engine.reporter import Reporter
from dynamo_mm.engine.sequence import Sequence
from dynamo_mm.engine.tiles.embedding_arena import EmbeddingArena
from dynamo_mm.engine.tiles.embedding_cache import CachedTile, EmbeddingCache
from dynamo_mm.engine.tiles.encoder import Owner, TileEncoder
from dynamo_mm.errors import RequestError
from dynamo_mm.protocol.fairness import Ledger
from dynamo_mm.protocol.messages import Encode, MediaReady, Offer, Received, SupplyOffer
from dynamo_mm.protocol.request import Tile, TileData
from dynamo_mm.transfer.interface import EMBEDDINGS, Transport


class TileSupply:
    def __init__(
        self,
        cache: EmbeddingCache,
        arena: EmbeddingArena,
        encoder: TileEncoder | None,
        transport: Transport,
        reads: PendingReads,
        reporter: Reporter,
        fail: Callable[[str, RequestError], None],
    ) -> None:
        self.cache = cache
        self._arena = arena
        self._encoder = encoder
        self._transport = transport
        self._reads = reads
        self._reporter = reporter
        self._fail = fail
        self.fetch: Callable[[Tile], None] = lambda tile: None  # from a store, if one has it
        self.keep: Callable[[CachedTile], None] = lambda entry: None
        self._encoding_seconds, self._encoded_rows = 0.0, 0
        # `Encode` jobs pass through these three in turn.
        self.waiting: dict[str, Encode] = {}
        self.running: set[str] = set()
        self.leased: set[str] = set()
        self._missing: dict[str, tuple[Sequence, set[bytes]]] = {}

    @property
    def is_encoding(self) -> bool:
        return self._encoder is not None and self._encoder.busy

    def seconds_for(self, rows: int) -> float:
        """To encode a tile. Until one has been timed, anything is quicker."""
        known = self._encoded_rows
        return rows * self._encoding_seconds / known if known else math.inf

    def admit(self, ledger: Ledger) -> None:
        for command in ledger.order(self.waiting.values()):
            if self.cache.acquire(job := command.job, [command.tile]) is None:
                break
            del self.waiting[job]
            self.running.add(job)
            if self.cache.is_ready(command.tile.key):
                self.keep(entry := self.cache.entries[command.tile.key])
                self._offer(job, entry)
            else:
                self.fetch(command.tile)

    def watch(self, sequence: Sequence) -> None:
        """Report when the tiles of a sequence that was just admitted are all there."""
        keys = {tile.key for tile in sequence.layout.tiles if not self.cache.is_ready(tile.key)}
        if keys:
            self._missing[sequence.job] = sequence, keys

    def take_data(self, owner: Owner, data: TileData) -> None:
        if (entry := self.cache.begin_fill(data.key)) is None:
            return
        if data.embedding is not None:
            self._store(entry, torch.tensor(data.embedding))
        elif self._encoder is not None and data.pixels is not None:
            self._encoder.add(owner, entry, data.pixels.copy())
        else:
            self._store(entry, None)

    def take_offer(self, command: SupplyOffer) -> None:
        received = Received(command.job, command.key)
        if (entry := self.cache.begin_fill(command.key)) is None:
            self._reporter.events.append(received)
            return

        def ended(succeeded: bool) -> None:
            self._reporter.events.append(received)
            # A read that nobody wants any more fails because its lease was given up.
            self._reporter.counters["failed_reads"] += bool(entry.holders) and not succeeded
            self.end_fill(entry, filled=succeeded)

        def overdue() -> None:
            self._reporter.counters["failed_reads"] += 1
            self.give_up(entry)

        self._reads.start(command.handoff, EMBEDDINGS, 0, entry.pages, ended, overdue)

    def give_up(self, entry: CachedTile) -> None:
        """Its read is overdue."""
        self.cache.disown(entry)
        self._fail_holders(entry, "An embedding did not arrive in time.", 503)

    def encode(self, seconds: float) -> None:
        assert self._encoder is not None
        started = time.perf_counter()
        encoded = self._encoder.run(seconds)
        self._encoding_seconds += time.perf_counter() - started
        for entry, embedding in encoded:
            self._encoded_rows += entry.tile.rows
            entry.is_encoded = embedding is not None
            self._reporter.counters["tiles_encoded"] += embedding is not None
            self._store(entry, embedding)

    def forget(self, job: str) -> None:
        self.waiting.pop(job, None)
        self._missing.pop(job, None)
        if job in self.running or job in self.leased:
            self._transport.revoke(job)
            self.running.discard(job)
            self.leased.discard(job)
            self.cache.release(job)

    def _store(self, entry: CachedTile, embedding: torch.Tensor | None) -> None:
        filled = embedding is not None and self._arena.write(entry, embedding)
        if not filled:
            self._fail_holders(entry, "The media could not be encoded.", 500)
        self.end_fill(entry, filled=filled)

    def end_fill(self, entry: CachedTile, *, filled: bool) -> None:
        self.cache.end_fill(entry, filled=filled)
        if not entry.ready:
            return
        self.keep(entry)
        for job in entry.holders:
            if job in self.running:
                self._offer(job, entry)
            elif job in self._missing:
                sequence, keys = self._missing[job]
                keys.discard(entry.tile.key)
                if not keys:
                    del self._missing[job]
                    waited = time.monotonic() - sequence.arrived
                    self._reporter.events.append(MediaReady(job, waited))

    def _offer(self, job: str, entry: CachedTile) -> None:
        self.running.remove(job)
        self.leased.add(job)
        self._reporter.events.append(
            Offer(job, self._transport.offer(job, EMBEDDINGS, entry.pages))
        )

    def _fail_holders(self, entry: CachedTile, reason: str, status: int) -> None:
        for job in list(entry.holders):
            self._fail(job, RequestError(reason, status))
