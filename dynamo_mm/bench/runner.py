"""Runs a workload on several servers in turn."""

import sys
import time
import zlib
from collections import Counter
from collections.abc import Sequence
from itertools import count

from dynamo_mm.bench.content import RandomContent
from dynamo_mm.bench.figures import TITLES, measure
from dynamo_mm.bench.plan import Contender, LoadPlan, TimedReply
from dynamo_mm.bench.report import number
from dynamo_mm.bench.results import Results, Trial
from dynamo_mm.bench.workloads import Workload

# vLLM keeps a core busy for a second after its last answer, which would slow the next server.
SETTLE_S = 1.5


def run_workload(
    workload: Workload, servers: Sequence[Contender], repeats: int, results: Results
) -> None:
    """Add a warm-up and `repeats` trials for each server. One server is loaded at a time."""
    info = workload.info
    if info not in results.workloads:
        results.workloads.append(info)
    servers = [server for server in servers if workload.suits_baseline or not server.is_baseline]
    for repeat in range(repeats + 1):
        plan = workload.plan(RandomContent(results.seed, zlib.crc32(info.name.encode()), repeat))
        if not repeat:
            plan = plan.shortened()
        # The order alternates, so that a machine that drifts favours nobody.
        for server in servers if repeat % 2 else reversed(servers):
            if len(servers) > 1:
                time.sleep(SETTLE_S)
            stage = f"{repeat}/{repeats}" if repeat else "warm-up"
            title = f"{info.name} {stage} {server.info.label}"
            primed = _send(server, plan.primer, title) if plan.primer else []
            replies = _send(server, plan, title)
            trial = Trial(
                workload=info.name,
                server=server.info.label,
                repeat=repeat,
                requests=len(primed + replies),
                failures=Counter(reply.error for reply in primed + replies if reply.error),
                figures=measure(replies, results.targets) if repeat else {},
            )
            results.trials.append(trial)
            _show(f"{title}: {_outcome(trial, info.headline)}\n")


def _send(server: Contender, plan: LoadPlan, title: str) -> list[TimedReply]:
    done, total = count(), plan.num_requests

    def show_count() -> None:
        if sys.stderr.isatty():
            _show(f"{title}: {next(done)}/{total} requests")

    show_count()
    return server.run(plan, show_count)


def _outcome(trial: Trial, headline: str) -> str:
    if trial.failures:
        reason = next(iter(trial.failures))
        return f"{sum(trial.failures.values())} of {trial.requests} FAILED ({reason})"
    if headline not in trial.figures:
        return "done"
    return f"{number(trial.figures[headline])} ({TITLES[headline]})"


def _show(text: str) -> None:
    clear_line = "\r\x1b[K" if sys.stderr.isatty() else ""
    print(clear_line + text, end="", file=sys.stderr, flush=True)
