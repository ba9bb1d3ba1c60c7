"""The only place where Ray starts. Left to itself, it would contact other hosts and listen widely.

Nothing may import Ray before `_configure` has run: it reads the environment on import.
"""

import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dynamo_mm.errors import StartupError

OBJECT_STORE_BYTES = 1 << 30
# Ray makes sockets some 70 characters below its folder, and their paths may have 107.
_LONGEST_TEMP_PATH = 20


@contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Join the cluster at `address`, or start a private one on loopback.

    Ray's processes end with the calling thread, so it must outlive the block.
    """
    ray = _configure(private=address is None)
    if ray.is_initialized():
        raise StartupError("this process already uses Ray: close the other deployment first")
    options = {"namespace": uuid.uuid4().hex, "logging_level": logging.ERROR}
    folder = None
    if address is None:
        parent = tempfile.gettempdir()
        parent = parent if len(parent) <= _LONGEST_TEMP_PATH else "/tmp"
        folder = tempfile.mkdtemp(prefix="dmm", dir=parent)
        options |= {
            # Our actors ask for none, and Ray would start an idle Python process for each.
            "num_cpus": 0,
            "include_dashboard": False,
            "object_store_memory": OBJECT_STORE_BYTES,
            "_temp_dir": folder,
        }
    try:
        try:
            ray.init(address or "local", **options)
        except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            action = f"join Ray at {address}" if address else "start Ray"
            raise StartupError(f"cannot {action}: {' '.join(str(error).split())}") from error
        yield
    finally:
        ray.shutdown()
        if folder:
            shutil.rmtree(folder, ignore_errors=True)


def _configure(*, private: bool) -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Despite its name, 0 selects loopback on Linux too.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0" if private else "1"
    # Ray's handler would print a crash report for an ordinary SIGTERM.
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")
    os.environ.setdefault("RAY_COLOR_PREFIX", "0")
    os.environ.setdefault("RAY_enable_metrics_collection", "0")

    import ray
    from ray._private import node, ray_constants, utils

    # For a program that imported Ray before us.
    ray_constants.ENABLE_RAY_CLUSTER = not private
    # That process asks three clouds' metadata addresses where it runs, whatever the opt-outs say.
    node.Node.start_api_server = lambda *_, **__: None
    # Where ray[default] is installed, each node's agent would open a listener that accepts jobs.
    utils.get_dashboard_dependency_error = lambda: ImportError("the dashboard is off")
    return ray
