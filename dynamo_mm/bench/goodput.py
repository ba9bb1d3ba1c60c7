"""Searches for the highest rate at which nine requests in ten meet both targets."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import zip_longest

import numpy as np

from dynamo_mm.bench.content import RandomContent
from dynamo_mm.bench.figures import latencies, meets
from dynamo_mm.bench.plan import (
    GIVEN_UP,
    Dialogue,
    LoadPlan,
    Patience,
    Query,
    TimedReply,
    User,
    ask,
)
from dynamo_mm.bench.results import Targets

LEAST_REQUESTS = 30
# Any server takes a short burst, so arrivals go on for this many first-token targets.
_LEAST_WINDOW = 10
# It starts high for a small machine, because a run that fails is soon given up.
_LOWEST_RATE, _FIRST_RATE, _HIGHEST_RATE = 2**-8, 2.0, 2**20


def allowed_misses(requests: int) -> int:
    return requests // 10


def arrivals(count: int, rate: float, pattern: int = 0) -> list[float]:
    """Poisson arrivals. One pattern has the same bursts at every rate, so results can be ranked."""
    times = np.random.default_rng(pattern).exponential(size=count + 1).cumsum()
    return (times[:-1] / times[-1] * count / rate).tolist()


class RateSearch:
    """Takes half a step of `factor`, then whole ones until a pass and a failure, and bisects."""

    def __init__(self, first: float, factor: float = 2.0, within: float = 1.1) -> None:
        self.rate, self.best = first, 0.0
        self._failed, self._factor, self._within = math.inf, factor, within
        self._step = math.sqrt(factor)

    @property
    def is_over(self) -> bool:
        is_close = self._failed <= self.best * self._within
        return is_close or not _LOWEST_RATE <= self.rate <= _HIGHEST_RATE

    def record(self, *, passed: bool) -> None:
        self.best, self._failed = (self.rate, self._failed) if passed else (self.best, self.rate)
        if self.best and self._failed < math.inf:
            self.rate = math.sqrt(self.best * self._failed)
        else:
            self.rate *= self._step if passed else 1 / self._step
            self._step = self._factor


def search(
    queries: Callable[[RandomContent, int], Sequence[Query]],
    least_requests: int,
    content: RandomContent,
    targets: Targets,
    repeat: int,
) -> Dialogue:
    rates, shown = RateSearch(_FIRST_RATE), []
    # By their place in a run, good replies that had the server to themselves.
    alone: dict[int, TimedReply] = {}
    while not rates.is_over:
        window = _LEAST_WINDOW * targets.first_token_ms / 1000
        count = max(least_requests, round(rates.rate * window))
        starts = arrivals(count, rates.rate, repeat - 1)
        seconds = {place: reply.finished - reply.sent for place, reply in alone.items()}
        replies = yield LoadPlan(
            [
                User([query], starts[place], alone_s=seconds.get(place, math.inf))
                for place, query in enumerate(queries(content, count))
            ],
            # Its answer shows that the server has put the last run behind it.
            primer=LoadPlan([User([ask([content.text(8)], 1)])]),
            skips_idle_time=True,
            patience=Patience(partial(meets, targets=targets), allowed_misses(count)),
            note=f"at {rates.rate:.3g}/s",
        )
        lonely = set(_met_nobody(replies))
        is_sparse = len(lonely) == sum(bool(reply.sent) for reply in replies)
        alone |= {place: replies[place] for place in lonely if meets(replies[place], targets)}
        replies = [r if r.sent or r.error else alone[place] for place, r in enumerate(replies)]
        passed = sum(not meets(reply, targets) for reply in replies) <= allowed_misses(count)
        if passed or not rates.best:
            shown = [reply for reply in replies if reply.error != GIVEN_UP]
        rates.record(passed=passed)
        # Where each had the server to itself, no lower rate would do better.
        if not passed and is_sparse:
            break
    answered = [reply for reply in shown if not reply.error]
    return shown, {"highest_rate_per_s": rates.best} | latencies(answered)


def _met_nobody(replies: list[TimedReply]) -> Iterator[int]:
    sent, busy_until = [place for place, reply in enumerate(replies) if reply.sent], 0.0
    for place, following in zip_longest(sent, sent[1:]):
        reply, next_sent = replies[place], replies[following].sent if following else math.inf
        if busy_until <= reply.sent and reply.finished <= next_sent:
            yield place
        busy_until = max(busy_until, reply.finished)
