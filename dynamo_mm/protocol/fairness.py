"""Whose work goes next. Workers and frontends divide themselves by the same rule."""

import bisect
import itertools
import math
from collections.abc import Container, Hashable, Iterator
from typing import Generic, TypeVar

from dynamo_mm.protocol.codec import message

_T = TypeVar("_T", bound=Hashable)
Party = tuple[str, bool]

_BATCH_SHARE = 1 / 16
# One turn in so many goes to a party's oldest work, so that none of it starves.
OLDEST_TURN = 4
_LARGEST_SCALE = 2.0**16


@message
class Standing:
    tenant: str = ""
    weight: float = 1.0
    priority: int = 0  # within the tenant; the lowest goes first
    is_batch: bool = False

    @property
    def party(self) -> Party:
        return self.tenant, self.is_batch

    @property
    def share(self) -> float:
        return self.weight * (_BATCH_SHARE if self.is_batch else 1)


class Ledger:
    """What each party has used for its share. Use fades as work is done, not as time passes."""

    def __init__(self, half_life: float) -> None:
        self._half_life = half_life
        self._used: dict[Party, float] = {}
        self._scale = 1.0  # later charges count for more, so no entry has to be aged

    def used(self, party: Party) -> float:
        return self._used.get(party, 0.0) / self._scale

    def charge(self, standing: Standing, cost: float) -> None:
        party = standing.party
        self._scale *= 2 ** min(cost / self._half_life, 16)
        self._used[party] = self._used.get(party, 0.0) + self._scale * cost / standing.share
        if self._scale > _LARGEST_SCALE:
            least = self._half_life / _LARGEST_SCALE
            self._used = {p: used for p in self._used if (used := self.used(p)) > least}
            self._scale = 1.0


class FairQueue(Generic[_T]):
    """The party that has used least goes first, and of its work the most urgent and shortest."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._entries: dict[_T, tuple[Party, tuple[float, int, int, _T]]] = {}
        self._by_age: dict[Party, dict[_T, None]] = {}
        self._by_rank: dict[Party, list[tuple[float, int, int, _T]]] = {}
        self._turns: dict[Party, int] = {}
        self._arrivals = itertools.count()

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, item: _T, standing: Standing, size: int = 0, *, first: bool = False) -> None:
        party, arrival = standing.party, next(self._arrivals)
        urgency = -math.inf if first else standing.priority
        rank = (urgency, 0, -arrival, item) if first else (urgency, size, arrival, item)
        self._entries[item] = party, rank
        self._by_age.setdefault(party, {})[item] = None
        bisect.insort(self._by_rank.setdefault(party, []), rank)

    def heads(self, passed: Container[_T] = ()) -> Iterator[_T]:
        """Each party's next item, in the order of their turns."""
        for party in sorted(self._by_age, key=self._ledger.used):
            is_oldest_turn = self._turns.get(party, 0) % OLDEST_TURN == OLDEST_TURN - 1
            items = self._by_age[party] if is_oldest_turn else (r[-1] for r in self._by_rank[party])
            yield from itertools.islice((each for each in items if each not in passed), 1)

    def take(self, item: _T) -> None:
        party = self._entries[item][0]
        self._turns[party] = self._turns.get(party, 0) + 1
        self.discard(item)

    def discard(self, item: _T) -> None:
        if (entry := self._entries.pop(item, None)) is None:
            return
        party, rank = entry
        ranks = self._by_rank[party]
        del self._by_age[party][item], ranks[bisect.bisect_left(ranks, rank)]
        if not ranks:
            del self._by_age[party], self._by_rank[party]
            self._turns.pop(party, None)
