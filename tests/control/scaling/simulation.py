"""A large E/P/D deployment as three queues with random arrivals and service, under the planner.

It measures what the planner's loop measures, and the planner knows none of its constants.
Run this module for the figures of a load step.
"""

import math
from collections import Counter, deque
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from dynamo_mm.config.deployment import DeploymentConfig, RoleConfig
from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.control.planner import RoleLoad, RolePlan, WindowLoad, plan

ROLES = ("encode", "prefill", "decode")
TILES, PROMPT_TOKENS, ANSWER_TOKENS = 4, 1000, 200
TILE_SECONDS, PROMPT_SECONDS = 0.05, 0.25
STEP_SECONDS, STEP_SECONDS_PER_STREAM, MAX_BATCH = 0.02, 0.002, 64
START_SECONDS = 60
_TICK = 0.05
# Requests a second, and for how many minutes.
LOAD_STEP = ((200, 10), (850, 30), (200, 20))


@dataclass(frozen=True)
class Moment:
    minute: float
    sizes: dict
    window: WindowLoad
    refused: int


def least_sizes(rate, token_gap=0.1):
    """With these, every worker would be busy all the time."""
    streams = (token_gap - STEP_SECONDS) / STEP_SECONDS_PER_STREAM
    return {
        "encode": rate * TILES * TILE_SECONDS,
        "prefill": rate * PROMPT_SECONDS,
        "decode": rate * ANSWER_TOKENS * token_gap / streams,
    }


def planned(largest=1000, **smallest):
    counts = {"encode": 50, "prefill": 65, "decode": 125} | smallest
    roles = {role: RoleConfig(counts[role], max_workers=largest) for role in ROLES}
    return DeploymentConfig("model", FrontendConfig("model"), roles)


class Simulation:
    def __init__(self, config, seed=0, fetch_seconds=0.0, max_requests=16 * 4096):
        self._config = config
        self._random = np.random.default_rng(seed)
        self._fetch_seconds = fetch_seconds
        self._max_requests = max_requests
        self._now = 0.0
        self._plans = {role: RolePlan(config.roles[role].count) for role in ROLES}
        # By role, the time at which each worker is ready.
        self._workers = {role: [0.0] * config.roles[role].count for role in ROLES}
        # Requests keep their order, so the n-th to arrive is the n-th to pass each stage.
        self._arrivals, self._admissions, self._encoding_times = deque(), deque(), deque()
        self._queued = self._admitted = self._tiles = self._streams = 0

    def run(self, steps):
        """One moment for each of the planner's decisions."""
        per_minute = round(60 / self._config.planner_interval)
        return [self._decide(rate) for rate, minutes in steps for _ in range(minutes * per_minute)]

    def _decide(self, rate):
        seconds, sums, samples = self._config.planner_interval, Counter(), []
        for _ in range(round(seconds)):
            ready = {r: sum(at <= self._now for at in self._workers[r]) for r in ROLES}
            samples.append(self._gauges(ready))
            for _ in range(round(1 / _TICK)):
                self._tick(rate, ready, sums)
        samples.append(self._gauges(ready))
        window = self._window(seconds, sums, samples)
        self._plans = plan(self._config, self._plans, window)
        for role, workers in self._workers.items():
            size = self._plans[role].size
            workers[:] = workers[:size] + [self._now + START_SECONDS] * (size - len(workers))
        sizes = {role: each.size for role, each in self._plans.items()}
        return Moment(round(self._now / 60, 2), sizes, window, sums["refused"])

    def _tick(self, rate, ready, sums):
        self._now += _TICK
        offered = self._random.poisson(rate * _TICK)
        room = self._max_requests - self._queued - self._admitted - self._streams
        accepted = min(offered, room)
        sums["refused"] += offered - accepted
        self._arrivals += [self._now] * accepted
        self._queued += accepted
        # As in the engine, a prompt's tiles go to the encoders once its worker has admitted it.
        admitted = min(self._queued, MAX_BATCH * ready["prefill"] - self._admitted)
        admitted = max(admitted, 0)
        self._admissions += [self._now] * admitted
        self._queued -= admitted
        self._admitted += admitted
        self._tiles += admitted * TILES

        unencoded = math.ceil(self._tiles / TILES)
        tiles = self._finish(min(self._tiles, ready["encode"]), TILE_SECONDS)
        self._tiles -= tiles
        for _ in range(unencoded - math.ceil(self._tiles / TILES)):
            self._encoding_times.append(self._now + _TICK - self._admissions.popleft())

        prefilled = self._finish(min(self._admitted - unencoded, ready["prefill"]), PROMPT_SECONDS)
        self._admitted -= prefilled

        running = min(self._streams, MAX_BATCH * ready["decode"])
        gap = STEP_SECONDS + STEP_SECONDS_PER_STREAM * running / ready["decode"]
        self._streams += prefilled - self._finish(running, ANSWER_TOKENS * gap)

        sums.update(encode=tiles, prefill=prefilled * PROMPT_TOKENS, decode=running * _TICK / gap)
        sums["gaps"] += running * _TICK
        unstarted = max(0, self._streams - MAX_BATCH * ready["decode"])
        for _ in range(len(self._arrivals) - self._queued - self._admitted - unstarted):
            sums["firsts"] += 1
            sums["first_token"] += self._now + _TICK - self._arrivals.popleft()
            sums["encoding"] += self._encoding_times.popleft()

    def _finish(self, jobs, mean_seconds):
        return int(self._random.binomial(jobs, _TICK / mean_seconds))

    def _gauges(self, ready):
        prompts = self._queued + self._admitted
        jobs = {"encode": self._tiles, "prefill": prompts, "decode": self._streams}
        slots = {"encode": 1, "prefill": MAX_BATCH, "decode": MAX_BATCH}
        return {r: (ready[r], jobs[r], max(0, jobs[r] - slots[r] * ready[r])) for r in ROLES}

    def _window(self, seconds, sums, samples):
        roles = {}
        for role in ROLES:
            ready, jobs, waiting = zip(*(sample[role] for sample in samples), strict=True)
            served = sums["encode" if role == "encode" else "firsts"]
            roles[role] = RoleLoad(
                min(ready),
                sums[role] / seconds,
                fmean(jobs),
                fmean(waiting),
                jobs[0],
                jobs[-1],
                served,
            )
        first_token, encoding = (
            sums[n] / max(sums["firsts"], 1) for n in ("first_token", "encoding")
        )
        return WindowLoad(
            seconds,
            roles,
            first_token=first_token + self._fetch_seconds,
            encoding=encoding,
            computing=first_token - encoding,
            token_gap=sums["gaps"] / max(sums["decode"], 1),
        )


if __name__ == "__main__":
    sizes = None
    for moment in Simulation(planned()).run(LOAD_STEP):
        if moment.sizes != sizes or moment.minute % 5 < 0.01 or moment.window.first_token > 1:
            sizes, window = moment.sizes, moment.window
            print(
                f"minute {moment.minute:5.2f}: {sizes}, first token {window.first_token:.2f} s, "
                f"token gap {window.token_gap * 1000:.0f} ms, {moment.refused} refused"
            )
