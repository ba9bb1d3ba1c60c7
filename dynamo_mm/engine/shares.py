"""Divides a worker among its tenants: who goes first, and who has to make room."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable

from dynamo_mm.engine.sequence import Chunk, Sequence
from dynamo_mm.protocol.fairness import OLDEST_TURN, Ledger, Party, Standing

# In units of one prompt token.
_HALF_LIFE = 16_384
_OUTPUT_TOKEN_COST = 2
_PIXELS_PER_COST = 768
_SHORT_TOKENS = 256
# A party with this many times another's running work is not paced for at the other's expense.
_CROWDING = 4


def size_class(sequence: Sequence) -> int:
    """Classes are wide, so that prompts of about one length keep their order."""
    return (((sequence.known - 1) // _SHORT_TOKENS).bit_length() + 1) // 2


class Shares:
    def __init__(self) -> None:
        self.ledger = Ledger(_HALF_LIFE)
        self._turns = itertools.cycle(range(OLDEST_TURN))

    def used(self, standing: Standing) -> float:
        return self.ledger.used(standing.party)

    def charge_chunk(self, chunk: Chunk) -> None:
        cost = chunk.end - chunk.start + (_OUTPUT_TOKEN_COST - 1) * chunk.samples
        self.ledger.charge(chunk.sequence.standing, cost)

    def charge_tile(self, standing: Standing, pixels: int) -> None:
        self.ledger.charge(standing, pixels / _PIXELS_PER_COST)

    def prefill_order(self, oldest_first: list[Sequence]) -> list[Sequence]:
        if len(oldest_first) < 2:
            return oldest_first
        if next(self._turns) == OLDEST_TURN - 1:
            return sorted(oldest_first, key=lambda each: self.used(each.standing))
        return sorted(
            oldest_first,
            key=lambda s: (self.used(s.standing), s.standing.priority, s.known - s.computed),
        )

    def to_preempt(self, oldest_first: Iterable[Sequence]) -> Sequence:
        """The youngest of the party that has used most."""
        return max(reversed(list(oldest_first)), key=lambda each: self.used(each.standing))

    def to_displace(self, newcomer: Sequence, running: Collection[Sequence]) -> Sequence | None:
        """One that was itself displaced waits its turn, so two never push each other about."""
        own = newcomer.standing
        if newcomer.started:
            return None
        counts, used = _count(running), self.used(own)

        def owes(other: Standing) -> bool:
            return (
                self.used(other) > used
                and other.is_batch >= own.is_batch
                and (counts[other.party] - 1) / other.share >= counts[own.party] / own.share
            )

        debtors = {each for each in {sequence.standing for sequence in running} if owes(each)}
        movable = [s for s in running if s.standing in debtors and not (s.is_pinned or s.inspector)]
        return self.to_preempt(movable) if movable else None

    def crowding(self, running: Collection[Sequence]) -> set[Party]:
        """The parties whose streams may wait for the prompt that is first in line."""
        prompts = [s for s in running if not (s.is_decoding or s.awaits_kv)]
        if not prompts or len(counts := _count(running)) < 2:
            return set()
        own = min((sequence.standing for sequence in prompts), key=self.used)
        least = _CROWDING * counts[own.party] / own.share
        return {
            other.party
            for other in {sequence.standing for sequence in running}
            if counts[other.party] / other.share >= least and self.used(other) > self.used(own)
        }


def _count(running: Iterable[Sequence]) -> Counter[Party]:
    return Counter(sequence.party for sequence in running)
