"""Runs a workload on several servers in turn."""

import sys
import time
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from itertools import count

from dynamo_mm.bench.content import RandomContent
from dynamo_mm.bench.figures import TITLES, measure
from dynamo_mm.bench.plan import Contender, Dialogue, LoadPlan, TimedReply
from dynamo_mm.bench.report import number
from dynamo_mm.bench.results import Results, Trial
from dynamo_mm.bench.workloads import Workload

# vLLM keeps a core busy for a second after its last answer, which would slow the next server.
SETTLE_S = 1.5


def run_workload(
    workload: Workload,
    servers: Sequence[Contender],
    repeats: int,
    results: Results,
    before_turn: Callable[[str], None] = lambda label: None,
) -> None:
    """Add a warm-up and `repeats` trials for each server. One server is loaded at a time."""
    info = workload.info
    if info not in results.workloads:
        results.workloads.append(info)
    servers = [server for server in servers if workload.suits_baseline or not server.is_baseline]
    for repeat in range(repeats + 1):
        stage = f"{info.name} {repeat}/{repeats}" if repeat else f"{info.name} warm-up"
        # The order alternates, so that a machine that drifts favours nobody.
        ordered = servers if repeat % 2 else servers[::-1]
        dialogues = _dialogues(workload, ordered, repeat, results)
        turns = deque((server, each, next(each)) for server, each in dialogues)
        while turns:
            server, dialogue, plan = turns.popleft()
            if len(servers) > 1:
                time.sleep(SETTLE_S)
            if repeat:
                before_turn(server.info.label)
            title = f"{stage} {server.info.label}"
            if plan.note:
                _show(f"{title}: {plan.note}\n")
            primed = _send(server, plan.primer, title) if plan.primer else []
            try:
                turns.append((server, dialogue, dialogue.send(_send(server, plan, title))))
            except StopIteration as end:
                replies, figures = end.value
                trial = Trial(
                    workload=info.name,
                    server=server.info.label,
                    repeat=repeat,
                    requests=len(primed + replies),
                    failures=Counter(reply.error for reply in primed + replies if reply.error),
                    figures=figures,
                )
                results.trials.append(trial)
                _show(f"{title}: {_outcome(trial, info.headline)}\n")


def _dialogues(
    workload: Workload, servers: Sequence[Contender], repeat: int, results: Results
) -> Iterator[tuple[Contender, Dialogue]]:
    seed = results.seed, zlib.crc32(workload.info.name.encode()), repeat
    if repeat and workload.dialogue:
        for server in servers:
            content = RandomContent(*seed, zlib.crc32(server.info.label.encode()))
            yield server, workload.dialogue(content, server.info, results.targets, repeat)
        return
    plan = workload.plan(RandomContent(*seed))

    def once() -> Dialogue:
        replies = yield plan if repeat else plan.shortened()
        return replies, measure(replies, results.targets) if repeat else {}

    yield from ((server, once()) for server in servers)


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
