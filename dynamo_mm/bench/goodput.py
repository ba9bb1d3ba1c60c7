"""Searches for the highest rate at which nine requests in ten meet both targets."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from dynamo_mm.bench.content import RandomContent
from dynamo_mm.bench.figures import latencies, meets
from dynamo_mm.bench.plan import GIVEN_UP, Dialogue, LoadPlan, Patience, Query, User, ask
from dynamo_mm.bench.results import Targets

LEAST_REQUESTS = 30
# Any server takes a short burst, so arrivals go on for this many first-token targets.
_LEAST_WINDOW = 10
_LOWEST_RATE, _HIGHEST_RATE = 2**-8, 2**20


def allowed_misses(requests: int) -> int:
    return requests // 10


def arrivals(count: int, rate: float, pattern: int = 0) -> list[float]:
    """Poisson arrivals. One pattern has the same bursts at every rate, so results can be ranked."""
    times = np.random.default_rng(pattern).exponential(size=count + 1).cumsum()
    return (times[:-1] / times[-1] * count / rate).tolist()


class RateSearch:
    """Steps by `factor` until one rate has passed and one has failed, and then bisects."""

    def __init__(self, first: float, factor: float = 2.0, within: float = 1.1) -> None:
        self.rate, self.best = first, 0.0
        self._failed, self._factor, self._within = math.inf, factor, within

    @property
    def is_over(self) -> bool:
        is_close = self._failed <= self.best * self._within
        return is_close or not _LOWEST_RATE <= self.rate <= _HIGHEST_RATE

    def record(self, *, passed: bool) -> None:
        self.best, self._failed = (self.rate, self._failed) if passed else (self.best, self.rate)
        if self.best and self._failed < math.inf:
            self.rate = math.sqrt(self.best * self._failed)
        else:
            self.rate *= self._factor if passed else 1 / self._factor


def search(
    queries: Callable[[RandomContent, int], Sequence[Query]],
    least_requests: int,
    content: RandomContent,
    targets: Targets,
    repeat: int,
) -> Dialogue:
    rates, shown = RateSearch(1.0), []
    while not rates.is_over:
        window = _LEAST_WINDOW * targets.first_token_ms / 1000
        count = max(least_requests, round(rates.rate * window))
        replies = yield LoadPlan(
            list(map(_user, queries(content, count), arrivals(count, rates.rate, repeat - 1))),
            # Its answer shows that the server has put the last run behind it.
            primer=LoadPlan([User([ask([content.text(8)], 1)])]),
            skips_idle_time=True,
            patience=Patience(partial(meets, targets=targets), allowed_misses(count)),
            note=f"at {rates.rate:.3g}/s",
        )
        passed = sum(not meets(reply, targets) for reply in replies) <= allowed_misses(count)
        if passed or not rates.best:
            shown = [reply for reply in replies if reply.error != GIVEN_UP]
        rates.record(passed=passed)
        sent = [reply for reply in replies if reply.sent]
        # Where each had the server to itself, no lower rate would do better.
        if not passed and all(one.finished <= other.sent for one, other in pairwise(sent)):
            break
    answered = [reply for reply in shown if not reply.error]
    return shown, {"highest_rate_per_s": rates.best} | latencies(answered)


def _user(query: Query, start: float) -> User:
    return User([query], start)
