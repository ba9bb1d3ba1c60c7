"""Whose work goes next. Workers and frontends divide themselves by the same rule."""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Container, Iterable
from typing import Generic, Protocol, TypeVar

from dynamo_mm.protocol.codec import message

Party = tuple[str, bool]

_BATCH_SHARE = 1 / 16
# One turn in so many goes to a party's oldest work, so that none of it starves.
_OLDEST_TURN = 4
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


class Work(Protocol):
    @property
    def standing(self) -> Standing: ...


_T = TypeVar("_T", bound=Work)


class Ledger:
    """What each party has used. With a half-life, use fades as work is done, not as time passes.

    Without one, it is what each holds, and a negative charge gives some back.
    """

    def __init__(self, half_life: float = math.inf) -> None:
        self._half_life = half_life
        self._used: dict[Party, float] = {}
        self._scale = 1.0  # later charges count for more, so no entry has to be aged

    @staticmethod
    def counting(works: Iterable[Work]) -> "Ledger":
        ledger = Ledger()
        ledger._used.update(Counter(work.standing.party for work in works))
        return ledger

    def used(self, standing: Standing, more: float = 0) -> float:
        """For its share, and as if it had used so much `more`."""
        return (self._used.get(standing.party, 0.0) / self._scale + more) / standing.share

    def charge(self, standing: Standing, cost: float) -> None:
        party = standing.party
        self._scale *= 2 ** min(cost / self._half_life, 16)
        if total := self._used.pop(party, 0.0) + self._scale * cost:
            self._used[party] = total
        if self._scale > _LARGEST_SCALE:
            least = self._half_life / _LARGEST_SCALE
            self._used = {p: u for p, old in self._used.items() if (u := old / self._scale) > least}
            self._scale = 1.0

    def order(
        self, oldest_first: Iterable[_T], size: Callable[[_T], int] | None = None, turn: int = 0
    ) -> list[_T]:
        """The party that has used least goes first, and of its work the most urgent and shortest.

        Without sizes, and in some turns, it is the oldest.
        """
        works = list(oldest_first)
        if len(works) > 1:
            if size and not _is_oldest(turn):
                works.sort(key=lambda work: (work.standing.priority, size(work)))
            works.sort(key=lambda work: self.used(work.standing))
        return works

    def last(self, oldest_first: Iterable[_T]) -> _T:
        """What has to make room: the youngest of the party that has used most."""
        return self.order(oldest_first)[-1]


class FairQueue(Generic[_T]):
    """`Ledger.order`, kept up to date, for a queue that is too long to sort at every turn."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._by_age: dict[Party, dict[_T, tuple[float, int, int, _T]]] = {}  # with their ranks
        self._by_rank: dict[Party, list[tuple[float, int, int, _T]]] = {}
        self._turns: Counter[Party] = Counter()
        self._arrivals = itertools.count()

    def __len__(self) -> int:
        return sum(map(len, self._by_age.values()))

    def add(self, work: _T, size: int = 0, *, first: bool = False) -> None:
        standing, arrival = work.standing, next(self._arrivals)
        rank = (-math.inf, 0, -arrival, work) if first else (standing.priority, size, arrival, work)
        self._by_age.setdefault(standing.party, {})[work] = rank
        bisect.insort(self._by_rank.setdefault(standing.party, []), rank)

    def heads(self, passed: Container[_T] = ()) -> list[_T]:
        """Each party's next work, in the order of their turns."""
        heads: list[_T] = []
        for party, by_age in self._by_age.items():
            ranks = by_age.values() if _is_oldest(self._turns[party]) else self._by_rank[party]
            heads += itertools.islice((work for *_, work in ranks if work not in passed), 1)
        return self._ledger.order(heads)

    def take(self, work: _T | None = None) -> _T:
        """That work, or else the next."""
        work = work or self.heads()[0]
        self._turns[work.standing.party] += 1
        self.discard(work)
        return work

    def discard(self, work: _T) -> None:
        party = work.standing.party
        if rank := self._by_age.get(party, {}).pop(work, None):
            ranks = self._by_rank[party]
            del ranks[bisect.bisect_left(ranks, rank)]
            if not ranks:
                del self._by_age[party], self._by_rank[party], self._turns[party]


def _is_oldest(turn: int) -> bool:
    return turn % _OLDEST_TURN == _OLDEST_TURN - 1
