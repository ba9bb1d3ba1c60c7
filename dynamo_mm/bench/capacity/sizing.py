"""Searches for the fewest workers that take a rate, or the highest rate that some take."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from dynamo_mm.bench.capacity.simulation import Fleet, FleetRun, Simulator
from dynamo_mm.bench.goodput import RateSearch, allowed_misses, arrivals

TOPOLOGIES = {
    "aggregated": ("aggregated",),
    "pd": ("prefill", "decode"),
    "epd": ("encode", "prefill", "decode"),
}
# A run lasts this many first-token targets, so that a queue that grows slowly still misses it.
_WINDOW = 20
# Beyond the second number, a run is shortened by up to half.
_LEAST_REQUESTS, _MANY_REQUESTS = 300, 1500
_GROWTH = 1.05
# A load with more tokens in a run is sized as several equal fleets, of at least so many workers.
_TOKENS_IN_A_RUN, _LEAST_PART = 100_000, 8
# A larger fleet is run only once, and briefly, at the rate per worker that this one reached.
LARGEST_SEARCHED = 64


class SizedFleet(NamedTuple):
    fleet: Fleet
    rate: float
    run: FleetRun


class Sizer:
    def __init__(self, simulator: Simulator, roles: Sequence[str]) -> None:
        self._simulator, self._roles = simulator, roles
        self._work = _least_work(simulator, roles)
        count = len(simulator.specimens)
        apart = 100 * sum(self._work.values())
        # Each request by itself. No number of workers does better.
        self.alone = simulator.run(dict.fromkeys(roles, 1), [apart * n for n in range(count)])
        self.is_possible = _passes(self.alone)
        self._answer_seconds = max(reply.finished - reply.sent for reply in self.alone.replies)
        self._found: dict[int, SizedFleet | None] = {}

    def fewest_workers(self, rate: float) -> SizedFleet | None:
        """From as many as the bare work takes, it adds to the role that causes most misses."""
        tokens = rate * self._seconds * self._simulator.output_tokens
        parts = min(tokens / _TOKENS_IN_A_RUN, rate * sum(self._work.values()) / _LEAST_PART)
        parts = max(1, int(parts))
        fleet = {role: math.ceil(rate / parts * work) for role, work in self._work.items()}
        # By then a request all but always has workers to itself.
        while max(fleet.values()) <= _LEAST_PART + 4 * rate / parts * self._answer_seconds:
            if _passes(run := self._try(fleet, rate / parts)):
                return SizedFleet({role: n * parts for role, n in fleet.items()}, rate, run)
            role = self._most_to_blame(run)
            fleet[role] = math.ceil(fleet[role] * _GROWTH)
        return None

    def highest_rate(self, workers: int) -> SizedFleet | None:
        if workers not in self._found:
            is_large = workers > LARGEST_SEARCHED
            self._found[workers] = self._enlarge(workers) if is_large else self._search(workers)
        return self._found[workers]

    def _search(self, workers: int) -> SizedFleet | None:
        fleet, best = _divide(workers, self._work), None
        # The larger a fleet is, the less of it must stand ready for bursts.
        guess = (workers - 0.8 * math.sqrt(workers)) / sum(self._work.values())
        rates = RateSearch(guess, factor=1.2, within=1.05)
        while not rates.is_over:
            run, tried = self._try(fleet, rates.rate), {tuple(fleet.values())}
            other = fleet
            # Before a rate fails, workers are moved to the role at fault.
            while not _passes(run):
                other = _shifted(other, self._most_to_blame(run), run.misses)
                if tuple(other.values()) in tried or len(tried) > len(fleet):
                    break
                tried.add(tuple(other.values()))
                run = self._try(other, rates.rate)
            if passed := _passes(run):
                fleet, best = other, SizedFleet(other, rates.rate, run)
            rates.record(passed=passed)
        return best

    def _enlarge(self, workers: int) -> SizedFleet | None:
        if (small := self.highest_rate(LARGEST_SEARCHED)) is None:
            return None
        fleet, rate = _divide(workers, small.fleet), small.rate * workers / LARGEST_SEARCHED
        count = max(_LEAST_REQUESTS, round(rate * self._seconds / 4))
        run = self._simulator.run(fleet, arrivals(count, rate), count // 3)
        return SizedFleet(fleet, rate, run)

    @property
    def _seconds(self) -> float:
        first_token = self._simulator.targets.first_token_ms / 1000
        return max(_WINDOW * first_token, _WINDOW / 2 * self._answer_seconds)

    def _try(self, fleet: Fleet, rate: float) -> FleetRun:
        for role, work in self._work.items():
            if rate * work > fleet[role]:  # its queue would grow for ever, however slowly
                return FleetRun(misses=Counter([role]))
        count = round(rate * self._seconds)
        count = max(_LEAST_REQUESTS, min(count, _MANY_REQUESTS), count // 2)
        skipped = count // 5
        patience = allowed_misses(count - skipped)
        return self._simulator.run(fleet, arrivals(count, rate), skipped, patience)

    def _most_to_blame(self, run: FleetRun) -> str:
        return max(self._roles, key=run.misses.__getitem__)


def _passes(run: FleetRun) -> bool:
    return run.misses.total() <= allowed_misses(len(run.replies))


def _least_work(simulator: Simulator, roles: Sequence[str]) -> dict[str, float]:
    """By role, a request's seconds in the largest batches that the targets allow."""
    profile, specimens = simulator.profile, simulator.specimens
    gap = max(simulator.targets.gap_ms / 1000, min(profile.decode.values()))
    stages = {
        "encode": simulator.tower_seconds,
        "prefill": fmean(each.prompt.length for each in specimens)
        * min(seconds / tokens for tokens, seconds in profile.prefill.items()),
        "decode": simulator.output_tokens
        * min(seconds / streams for streams, seconds in profile.decode.items() if seconds <= gap),
    }
    work = dict.fromkeys(roles, 0.0)
    for stage, seconds in stages.items():
        work[stage if stage in work else roles[0]] += seconds
    return work


def _divide(workers: int, weights: dict[str, float] | Fleet) -> Fleet:
    fleet = dict.fromkeys(weights, 1)
    for _ in range(workers - len(fleet)):
        fleet[max(fleet, key=lambda role: weights[role] / fleet[role])] += 1
    return fleet


def _shifted(fleet: Fleet, needy: str, misses: Counter[str]) -> Fleet:
    spare = [role for role in fleet if role != needy and fleet[role] > 1]
    if not spare:
        return fleet
    giver = min(spare, key=lambda role: (misses[role], -fleet[role]))
    moved = math.ceil(min(fleet[giver], fleet[needy]) / 10)
    return {**fleet, needy: fleet[needy] + moved, giver: fleet[giver] - moved}
