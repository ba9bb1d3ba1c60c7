"""Shortens the start of a private cluster whose actors all run in this Python environment."""

import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from dynamo_mm.config.threads import shorten_spinning
from dynamo_mm.control.ray import spawning

Rewrite = Callable[[Sequence[str]], Sequence[str]]

_SCRIPT = str(Path(__file__).with_name("fork_server.py"))
_WORKER_FLAG = "--python_worker_command="
# The agents serve the dashboard and runtime environments. The scheduler insists on a command for
# each, and waits for the ports that it was not told. This one ends when its input closes.
_IDLE = 'sh -c "exec cat"'
_NO_AGENTS = (
    f"--dashboard_agent_command={_IDLE}",
    f"--runtime_env_agent_command={_IDLE}",
    "--dashboard_agent_listen_port=-1",
    "--metrics_agent_port=-1",
    "--metrics_export_port=-1",
    "--runtime_env_agent_port=-1",
)
# With no CPUs to hand out, Ray would start one process at a time.
_STARTS_AT_ONCE = 16


@contextmanager
def forking_workers(folder: Path) -> Iterator[Rewrite]:
    """Runs the fork server in a private folder. Yields the change to the commands that Ray runs."""
    path = str(folder / "fork")
    # OpenMP reads these on import. One thread is Ray's default, and a worker raises its own count.
    environment = {"OMP_NUM_THREADS": "1", **os.environ}
    shorten_spinning(environment)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen()
        server = spawning.spawn(
            [sys.executable, "-P", _SCRIPT, "serve", str(listener.fileno())],
            pass_fds=[listener.fileno()],
            stdin=subprocess.DEVNULL,
            env=environment,
        )
    try:
        yield partial(_rewrite, path)
    finally:
        server.kill()
        server.wait()


def _rewrite(path: str, command: Sequence[str]) -> Sequence[str]:
    worker = next((part for part in command if part.startswith(_WORKER_FLAG)), None)
    if worker is None:
        return command
    starter = subprocess.list2cmdline([sys.executable, "-IS", _SCRIPT, "start", path])
    # Of a repeated flag, the last counts.
    return [
        *command,
        *_NO_AGENTS,
        f"--maximum_startup_concurrency={_STARTS_AT_ONCE}",
        f"{_WORKER_FLAG}{starter} {worker.removeprefix(_WORKER_FLAG)}",
    ]
