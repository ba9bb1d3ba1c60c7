"""The life of a host in a cluster, from its start until its actors have left."""

import logging
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from dynamo_mm.config.node import NodeConfig
from dynamo_mm.control.ray import runtime
from dynamo_mm.errors import StartupError

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.2
_HEAD_ANSWER_SECONDS = 5.0


def run_node(config: NodeConfig, command: Sequence[str] = ()) -> int:
    """Run until a signal comes or `command` ends, and return the exit status."""
    # SIGINT too, which a shell's background jobs are born ignoring.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with runtime.running_node(config) as node:
        child = _spawn(command) if command else None
        try:
            with suppress(KeyboardInterrupt):
                print(_greeting(config, node), flush=True)
                return _watch(node, child)
            logger.info("Waiting for this node's work to end. Interrupt again to stop at once.")
            deadline = time.monotonic() + config.drain_timeout
            if child:
                child.terminate()
                with suppress(subprocess.TimeoutExpired):
                    child.wait(config.drain_timeout)
            else:
                _drain(node, deadline)
            return 0
        finally:
            if child:
                child.kill()
                child.wait()


def _spawn(command: Sequence[str]) -> subprocess.Popen[bytes]:
    try:
        # In our group it would get a terminal's interrupt twice, and so skip its drain.
        return subprocess.Popen(command, start_new_session=True)
    except OSError as error:
        raise StartupError(f"cannot run {command[0]}: {error.strerror}") from None


def _greeting(config: NodeConfig, node: Any) -> str:
    if config.head_address:
        return f"Joined the cluster at {node.address} as {node.node_ip_address}"
    return (
        f"The head is at {node.address}. Give other hosts its token "
        f"(RAY_AUTH_TOKEN or ~/.ray/auth_token), then run:\n\n"
        f"  dynamo-mm join {node.address}                  # on each other host\n"
        f"  dynamo-mm serve --ray-address {node.address}   # on one host\n"
    )


def _watch(node: Any, child: subprocess.Popen[bytes] | None) -> int:
    while not (ended := node.dead_processes()):
        if child and (status := child.poll()) is not None:
            return status if status >= 0 else 128 - status
        time.sleep(_TICK_SECONDS)
    raise StartupError(
        f"Ray's {ended[0][0]} has ended, as it does when the head is lost or has dropped this "
        f"node; its logs are in {node.get_logs_dir_path()}"
    )


def _drain(node: Any, deadline: float) -> None:
    """Ray places nothing more on a draining node, and ends it once its actors have left."""
    from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION
    from ray.exceptions import RayError

    ends_at_ms = int((time.time() + deadline - time.monotonic()) * 1000)
    with suppress(RayError):  # with no head, nobody will move them
        node.get_gcs_client().drain_node(
            node.node_id,
            DRAIN_NODE_REASON_PREEMPTION,
            "it was told to stop",
            ends_at_ms,
            timeout=_HEAD_ANSWER_SECONDS,
        )
        while not node.dead_processes() and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS)
