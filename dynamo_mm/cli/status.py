"""`dynamo-mm status`: the workers of a running server, live in a terminal."""

import argparse
import shutil
import sys
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from dynamo_mm.cli import remote
from dynamo_mm.cli.worker_table import table
from dynamo_mm.client.terminal import one_line
from dynamo_mm.errors import StartupError

_REFRESH_SECONDS = 1.0
_OWN_SCREEN, _USUAL_SCREEN = "\x1b[?1049h", "\x1b[?1049l"
_TOP, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    remote.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    status = remote.ask_status(args)
    if not sys.stdout.isatty():
        print(table(status["workers"]) + _settings(status))
        return 0
    try:
        with suppress(KeyboardInterrupt):
            print(_OWN_SCREEN, end="")
            _follow(args, status)
    finally:
        print(_USUAL_SCREEN, end="", flush=True)
    return 0


def _follow(args: argparse.Namespace, status: Mapping[str, Any]) -> None:
    workers, asked_at = status["workers"], time.monotonic()
    _draw(_summary(workers), table(workers, workers, _REFRESH_SECONDS) + _settings(status))
    while True:
        time.sleep(_REFRESH_SECONDS)
        try:
            status = remote.ask_status(args)
        except StartupError as error:  # a frontend comes back after a fault
            _draw(str(error), "")
            continue
        earlier, workers, before, asked_at = workers, status["workers"], asked_at, time.monotonic()
        _draw(_summary(workers), table(workers, earlier, asked_at - before) + _settings(status))


def _settings(status: Mapping[str, Any]) -> str:
    lines = []
    for model, settings in status.get("settings", {}).items():
        lines += ["", f"Settings of {one_line(model)}"]
        lines += [f"  {one_line(name)}: {one_line(value)}" for name, value in settings.items()]
    return "".join(f"\n{line}" for line in lines)


def _summary(workers: list[remote.Worker]) -> str:
    listed = Counter(worker["role"] for worker in workers)
    ready = Counter(worker["role"] for worker in workers if worker["state"] == "ready")
    return "Ready: " + ", ".join(f"{ready[role]} of {n} {role}" for role, n in listed.items())


def _draw(heading: str, rows: str) -> None:
    width, height = shutil.get_terminal_size()
    lines = [heading, "", *rows.splitlines()]
    if len(lines) > height:
        lines[height - 1 :] = [f"and {len(lines) - height + 1} more: pipe this command to see all"]
    text = "\n".join(line[: width - 1] + _CLEAR_LINE for line in lines)
    print(_TOP + text + _CLEAR_BELOW, end="", flush=True)
