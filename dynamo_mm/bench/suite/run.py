"""Measures a suite's sections, and prints each as a table in Markdown."""

import re
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

from dynamo_mm.bench.figures import TITLES
from dynamo_mm.bench.report import notes, number, with_range
from dynamo_mm.bench.results import Results, lower_is_better
from dynamo_mm.bench.runner import run_workload
from dynamo_mm.bench.suite.file import SuiteSection
from dynamo_mm.bench.suite.server import OwnedServer
from dynamo_mm.errors import StartupError

# The host's, just before each trial, by its workload and server.
Speeds = dict[tuple[str, str], list[float]]


class SuiteRun:
    def __init__(
        self, blank: Results, repeats: int | None, timeout_s: float, output: Path | None
    ) -> None:
        self._blank, self._repeats, self._timeout_s = blank, repeats, timeout_s
        self._output = output
        self._has_failed = False
        self._speeds: Speeds = {}

    def measure(self, sections: dict[str, SuiteSection], folder: Path) -> int:
        """Returns 1 if a server or a request failed."""
        if self._output and not self._output.is_dir():
            raise StartupError(f"With --suite, --output must be a folder: {self._output} is none")
        # As an exception, so that the servers are stopped.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        self._blank.client = f"{_processor()}, {self._blank.client}"
        print(f"{self._blank.client}.", flush=True)
        for name, section in sections.items():
            print(f"\n## {name}\n", flush=True)
            results, labels = self._blank.model_copy(deep=True), list(section.servers)
            self._speeds.clear()
            for start in range(0, len(labels), 2):
                try:
                    self._pair(name, section, labels[start : start + 2], folder, results)
                except StartupError as error:
                    self._fail(error)
            self._has_failed |= any(trial.failures for trial in results.trials)
            if results.servers:
                rows = [f"| {' | '.join(row)} |" for row in _table(section, results, self._speeds)]
                print(*rows, "", notes(results), sep="\n", flush=True)
        return int(self._has_failed)

    def _pair(
        self, name: str, section: SuiteSection, labels: list[str], folder: Path, results: Results
    ) -> None:
        with ExitStack() as running:
            started = []
            for label in labels:
                server = OwnedServer(label, section.servers[label], folder, self._timeout_s)
                if not shutil.which(server.command[0]):
                    print(f"{label} is left out, because {server.command[0]} is not installed.\n")
                    continue
                print(f"Starting {label}", file=sys.stderr, flush=True)
                running.callback(server.stop)
                try:
                    server.start()
                except StartupError as error:
                    self._fail(error)
                    continue
                started.append((server, section.servers[label].only or section.workloads))
                results.servers.append(server.info)
            for workload, repeats in section.workloads.items():
                if servers := [server for server, own in started if workload in own]:
                    count = self._repeats or repeats
                    gauge = partial(self._gauge, section, workload)
                    run_workload(section.known()[workload], servers, count, results, gauge)
                    if self._output:
                        results.save(self._output / f"{name}.json")

    def _gauge(self, section: SuiteSection, workload: str, label: str) -> None:
        from dynamo_mm.bench.suite.ceilings import speed

        if need := section.servers[label].needs.get(workload):
            self._speeds.setdefault((workload, label), []).append(speed(need[1]))

    def _fail(self, error: StartupError) -> None:
        self._has_failed = True
        print(f"FAILED: {error}\n", flush=True)


def _table(section: SuiteSection, results: Results, speeds: Speeds) -> Iterator[list[str]]:
    yield ["Figure", *(server.label for server in results.servers)]
    yield ["---"] * (1 + len(results.servers))
    for workload in results.workloads:
        first, *others = [results.series(workload, server) for server in results.servers]
        for figure in (workload.headline, *section.also.get(workload.name, ())):
            cells = [with_range(first, figure)]
            for series in others:
                ratio = series.advantage_over(first, figure)
                cells.append(with_range(series, figure) + (f", **{ratio:.2f}**" if ratio else ""))
            yield [f"`{workload.name}`, {TITLES[figure]}", *cells]
            own = [(s.label, speeds.get((workload.name, s.label))) for s in results.servers]
            if figure == workload.headline and any(found for _, found in own):
                cells = ["Its ceiling"]
                for label, found in own:
                    need = section.servers[label].needs.get(workload.name)
                    cells.append(_ceiling(figure, median(found), *need) if found and need else "-")
                yield cells


def _ceiling(figure: str, speed: float, work: float, unit: str) -> str:
    best = 1000 * work / speed if lower_is_better(figure) else speed / work
    return f"{number(best)} at {number(speed)} {unit}/s"


def _processor() -> str:
    """A virtual machine's name for it is vague, so the numbers of its design follow."""
    facts = dict(re.findall(r"(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text()))
    design = [f"{key} {facts[key]}" for key in ("cpu family", "model", "CPU part") if key in facts]
    return f"{facts.get('model name', 'ARM')} ({', '.join(design)})"
