"""Sends one load to a running server and to its simulation, to show how far they agree."""

import secrets
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from dynamo_mm.bench.capacity.simulation import Fleet, FleetRun, Simulator
from dynamo_mm.bench.capacity.traffic import Traffic
from dynamo_mm.bench.content import RandomContent
from dynamo_mm.bench.goodput import LEAST_REQUESTS, arrivals
from dynamo_mm.bench.plan import Contender, LoadPlan, User
from dynamo_mm.errors import StartupError

_SECONDS = 30
_IN_ORDER = ("encode", "prefill", "aggregated", "decode")


def rehearse(
    simulator: Simulator,
    traffic: Traffic,
    rate: float,
    server: Contender,
    workers: Callable[[], Sequence[Mapping[str, Any]]],
) -> tuple[Fleet, FleetRun, FleetRun]:
    """The server's workers, its run, and the simulated run of the same arrivals."""
    content = RandomContent(secrets.randbits(32))
    starts = arrivals(max(LEAST_REQUESTS, round(rate * _SECONDS)), rate)
    queries = traffic.queries(content, len(starts))
    plan = LoadPlan([User([query], start) for query, start in zip(queries, starts, strict=True)])

    def send(plan: LoadPlan) -> FleetRun:
        replies = server.run(plan, lambda: None)
        if error := next((reply.error for reply in replies if reply.error), None):
            raise StartupError(f"a request to {server.info.address} failed: {error}")
        return FleetRun(replies)

    fleet = Counter(sorted((row["role"] for row in workers()), key=_IN_ORDER.index))
    send(LoadPlan([User([query]) for query in traffic.queries(content, 2 * fleet.total())]))
    before, real = workers(), send(plan)
    real.busy = dict.fromkeys(fleet, 0.0)
    seconds = max(reply.finished for reply in real.replies) - real.replies[0].sent
    for rows, sign in ((before, -1), (workers(), 1)):
        for row in rows:
            real.busy[row["role"]] += sign * row["busy_seconds"] / fleet[row["role"]] / seconds
    return fleet, real, simulator.run(fleet, starts)
