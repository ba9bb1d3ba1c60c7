"""Offers a prompt's KV chunk by chunk as it is computed, and takes such offers in."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from dynamo_mm.engine.cache.block_pool import BlockPool
from dynamo_mm.engine.cache.reads import Reads
from dynamo_mm.engine.journal import Journal
from dynamo_mm.engine.scheduler import Scheduler
from dynamo_mm.engine.sequence import Sequence
from dynamo_mm.protocol import codec
from dynamo_mm.protocol.messages import Offer, Received
from dynamo_mm.transfer.interface import KV, Transport


@codec.message
class KvHandoff:
    first_block: int
    end_token: int
    source: bytes
    logits: np.ndarray | None  # of the last token, so that the reader need not run it again


@dataclass
class _Import:
    offers: deque[Offer] = field(default_factory=deque)
    reading: bool = False


class KvExchange:
    def __init__(
        self,
        transport: Transport,
        reads: Reads,
        scheduler: Scheduler,
        pool: BlockPool,
        block_size: int,
        journal: Journal,
    ) -> None:
        self._transport = transport
        self._reads = reads
        self._scheduler = scheduler
        self._pool = pool
        self._block_size = block_size
        self._journal = journal
        self._offered_blocks: dict[str, int] = {}
        self._imports: dict[str, _Import] = {}
        self.unsampled: list[tuple[Sequence, np.ndarray]] = []  # all their KV has arrived

    @property
    def leases(self) -> int:
        return len(self._offered_blocks)

    def export(self, sequence: Sequence, tokens: int, logits: np.ndarray | None = None) -> None:
        """Offer what is new among the first `tokens`. Only the last offer has a partial block."""
        last = tokens == sequence.known
        first_block = self._offered_blocks.get(sequence.job, 0)
        end_block = len(sequence.blocks) if last else tokens // self._block_size
        if last or end_block > first_block:
            self._offered_blocks[sequence.job] = end_block
            source = self._transport.offer(sequence.job, KV, sequence.blocks[first_block:end_block])
            end_token = min(tokens, end_block * self._block_size)
            handoff = KvHandoff(first_block, end_token, source, logits)
            self._journal.events.append(Offer(sequence.job, codec.encode(handoff), last))
        if last:
            self._scheduler.retire(sequence)

    def accept(self, sequence: Sequence, offer: Offer) -> None:
        if sequence.awaits_kv:
            self._imports.setdefault(sequence.job, _Import()).offers.append(offer)
            self.resume(sequence)

    def resume(self, sequence: Sequence) -> None:
        """Read the next offered blocks that the sequence lacks, if it has room for them yet."""
        state = self._imports.get(sequence.job)
        if state is None or sequence.job not in self._scheduler.running:
            return
        while state.offers and not state.reading:
            offer = state.offers[0]
            handoff: KvHandoff = codec.decode(offer.handoff)
            if sequence.computed < handoff.end_token:
                self._read(sequence, state, handoff)
            elif state.offers.popleft().last:
                assert handoff.logits is not None
                self._finish(sequence)
                self.unsampled.append((sequence, handoff.logits))

    def forget(self, job: str) -> None:
        """Call this before the job's blocks are released."""
        self._imports.pop(job, None)
        if self._offered_blocks.pop(job, None) is not None:
            self._transport.revoke(job)

    def _read(self, sequence: Sequence, state: _Import, handoff: KvHandoff) -> None:
        first = sequence.computed // self._block_size
        blocks = sequence.blocks[first : -(-handoff.end_token // self._block_size)]
        # The read has its own hold, since it may outlive the sequence.
        self._pool.retain(blocks)
        state.reading = True

        def recompute() -> None:
            if self._imports.get(sequence.job) is state:
                self._journal.counters["failed_reads"] += 1
                self._finish(sequence)
                self._scheduler.restart(sequence)

        def ended(succeeded: bool) -> None:
            self._pool.release(blocks)
            if not succeeded:
                recompute()
            elif self._imports.get(sequence.job) is state:
                received = handoff.end_token - sequence.computed
                self._journal.counters["prompt_tokens_received"] += received
                state.reading = False
                sequence.computed = handoff.end_token
                self._scheduler.publish(sequence, handoff.end_token)
                self.resume(sequence)

        self._reads.start(handoff.source, KV, first - handoff.first_block, blocks, ended, recompute)

    def _finish(self, sequence: Sequence) -> None:
        del self._imports[sequence.job]
        sequence.awaits_kv = False
        self._journal.events.append(Received(sequence.job))
