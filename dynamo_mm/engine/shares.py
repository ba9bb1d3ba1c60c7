"""Divides a worker among its tenants: who goes first, and who has to make room."""

import math
import time
from collections.abc import Collection

from dynamo_mm.engine.sequence import Chunk, Sequence
from dynamo_mm.protocol.fairness import Ledger, Party, Standing

# In units of one prompt token.
_HALF_LIFE = 16_384
_OUTPUT_TOKEN_COST = 2
_PIXELS_PER_COST = 768
_SHORT_TOKENS = 256
# A party with this many times another's running work is not paced for at the other's expense.
_CROWDING = 4
# A step cannot be interrupted. So for a while after a request that somebody waited for, batches
# get steps that are just long enough to be worth reading the weights for.
_WARY_SECONDS = 60.0
_WARY_TOKENS = {False: 32, True: 256}  # by whether it is a GPU
WARY_SLICE_SECONDS = 0.015  # of the tower


def size_class(sequence: Sequence) -> int:
    """Classes are wide, so that prompts of about one length keep their order."""
    return (((sequence.known - 1) // _SHORT_TOKENS).bit_length() + 1) // 2


class Shares(Ledger):
    def __init__(self) -> None:
        super().__init__(_HALF_LIFE)
        self._awaited_at = -math.inf

    @property
    def is_wary(self) -> bool:
        return time.monotonic() - self._awaited_at < _WARY_SECONDS

    def batch_tokens(self, *, on_gpu: bool) -> float:
        """How many the next step may compute for batches."""
        return _WARY_TOKENS[on_gpu] if self.is_wary else math.inf

    def charge(self, standing: Standing, cost: float) -> None:
        super().charge(standing, cost)
        if not standing.is_batch:
            self._awaited_at = time.monotonic()

    def charge_chunk(self, chunk: Chunk) -> None:
        cost = chunk.end - chunk.start + (_OUTPUT_TOKEN_COST - 1) * chunk.samples
        self.charge(chunk.sequence.standing, cost)

    def charge_tile(self, standing: Standing, pixels: int) -> None:
        self.charge(standing, pixels / _PIXELS_PER_COST)

    def to_displace(self, newcomer: Sequence, running: Collection[Sequence]) -> Sequence | None:
        """One that was itself displaced waits its turn, so two never push each other about."""
        own = newcomer.standing
        if newcomer.started or all(other.party == newcomer.party for other in running):
            return None
        slots, used = Ledger.counting(running), self.used(own)
        debtors = {
            other
            for other in {sequence.standing for sequence in running}
            if self.used(other) > used
            and other.is_batch >= own.is_batch
            and slots.used(other, -1) >= slots.used(own)
        }
        movable = [s for s in running if s.standing in debtors and not (s.is_pinned or s.inspector)]
        return self.last(movable) if movable else None

    def crowding(self, running: Collection[Sequence]) -> set[Party]:
        """The parties whose streams may wait for the prompt that is first in line."""
        prompts = [s for s in running if not (s.is_decoding or s.awaits_kv)]
        if not prompts:
            return set()
        own, slots = self.order(prompts)[0].standing, Ledger.counting(running)
        return {
            other.party
            for other in {sequence.standing for sequence in running}
            if slots.used(other) >= _CROWDING * slots.used(own)
            and self.used(other) > self.used(own)
        } - {own.party}
