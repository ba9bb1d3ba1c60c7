"""Offers a prompt's KV chunk by chunk as it is computed, and takes such offers in."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from dynamo_mm.engine.cache.groups import Group
from dynamo_mm.engine.cache.reads import PendingReads
from dynamo_mm.engine.reporter import Reporter
from dynamo_mm.engine.scheduler import Scheduler
from dynamo_mm.engine.sequence import Sequence
from dynamo_mm.protocol import codec
from dynamo_mm.protocol.messages import Offer, Received
from dynamo_mm.transfer.interface import Transport, cache_region


@codec.message
class GroupHandoff:
    """Some entries of a sequence's table in one cache group."""

    group: int
    first: int
    end: int
    source: bytes


@codec.message
class KvHandoff:
    end_token: int
    parts: tuple[GroupHandoff, ...]
    logits: np.ndarray | None  # of the last token, so that the reader need not run it again


@dataclass
class _Import:
    offers: deque[Offer] = field(default_factory=deque)
    reading: int = 0  # parts of the first offer


class KvExchange:
    def __init__(
        self,
        transport: Transport,
        reads: PendingReads,
        scheduler: Scheduler,
        reporter: Reporter,
        on_exported: Callable[[str], None],
    ) -> None:
        """`on_exported` hears of each job that has offered all of its KV, and only keeps it."""
        self._transport = transport
        self._reads = reads
        self._scheduler = scheduler
        self._on_exported = on_exported
        self._reporter = reporter
        self._offered_tokens: dict[str, int] = {}
        self._imports: dict[str, _Import] = {}
        self.unsampled: list[tuple[Sequence, np.ndarray]] = []  # all their KV has arrived

    @property
    def leases(self) -> int:
        return len(self._offered_tokens)

    def export(self, sequence: Sequence, tokens: int, logits: np.ndarray | None = None) -> None:
        """Offer what is new among the first `tokens`.

        Only the last offer has a partial block, a window or a state.
        """
        job, last = sequence.job, tokens == sequence.known
        start = self._offered_tokens.get(job, 0)
        end = tokens if last else tokens - tokens % self._scheduler.block_size
        parts = []
        for number, (group, table) in enumerate(self._scheduler.tables(sequence)):
            if last or (group.is_final and end > start):
                sent = group.outgoing(sequence, table, start * group.is_final, end)
                blocks = table.blocks[sent.start : sent.stop]
                source = self._transport.offer(job, cache_region(number), blocks)
                parts.append(GroupHandoff(number, sent.start, sent.stop, source))
        if parts:
            self._offered_tokens[job], sequence.is_pinned = end, True
            handoff = KvHandoff(end, tuple(parts), logits)
            self._reporter.events.append(Offer(job, codec.encode(handoff), last))
        if last:
            self._scheduler.retire(sequence)
            self._on_exported(job)

    def accept(self, sequence: Sequence, offer: Offer) -> None:
        if sequence.awaits_kv:
            sequence.is_pinned = True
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
        if self._offered_tokens.pop(job, None) is not None:
            self._transport.revoke(job)

    def _read(self, sequence: Sequence, state: _Import, handoff: KvHandoff) -> None:
        def recompute() -> None:
            if self._imports.get(sequence.job) is state:
                self._reporter.counters["failed_reads"] += 1
                self._finish(sequence)
                self._scheduler.restart(sequence)

        def ended(group: Group, blocks: list[int], succeeded: bool) -> None:
            group.unpin(blocks)
            state.reading -= 1
            if not succeeded:
                recompute()
            elif not state.reading and self._imports.get(sequence.job) is state:
                received = handoff.end_token - sequence.computed
                self._reporter.counters["prompt_tokens_received"] += received
                sequence.computed = handoff.end_token
                self._scheduler.publish(sequence, handoff.end_token)
                self.resume(sequence)

        state.reading = len(handoff.parts)
        for part in handoff.parts:
            group, table = self._scheduler.groups[part.group], sequence.tables[part.group]
            lacking = group.incoming(table, range(part.first, part.end))
            blocks = table.blocks[lacking.start : lacking.stop]
            group.pin(blocks)
            where = part.source, cache_region(part.group), lacking.start - part.first
            self._reads.start(*where, blocks, partial(ended, group, blocks), recompute)

    def _finish(self, sequence: Sequence) -> None:
        del self._imports[sequence.job]
        sequence.awaits_kv = False
        self._reporter.events.append(Received(sequence.job))
