"""The only place where Ray starts. Left to itself, it would contact other hosts and listen widely.

Nothing may import Ray before `_configure` has run: it reads the environment on import.
"""

import logging
import os
import sys
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from dynamo_mm import logs
from dynamo_mm.config import node as ports
from dynamo_mm.config.node import NodeConfig
from dynamo_mm.control.ray import network, quick_start, spawning
from dynamo_mm.errors import StartupError
from dynamo_mm.scratch import scratch_folder

OBJECT_STORE_BYTES = 1 << 30
# Ray makes sockets some 70 characters below its folder, and their paths may have 107.
_LONGEST_TEMP_PATH = 20
# With either, Ray gives every actor a runtime environment.
_RUNTIME_ENV_SOURCES = {"RAY_JOB_CONFIG_JSON_ENV_VAR", "RAY_RUNTIME_ENV_HOOK"}
LASTING = "dynamo-mm-"  # it begins a namespace whose actors outlive their `serve`
_heard_jobs: set[str] = set()
_TOKEN_HELP = "copy the head's ~/.ray/auth_token to this host, or set RAY_AUTH_TOKEN"


@contextmanager
def connected(address: str | None, *, quickly: bool = False, identity: str = "") -> Iterator[None]:
    """Use the cluster at `address`, which this host has joined, or start one on loopback.

    One that starts `quickly` has torch imported in its actors, and no runtime environments.
    On a cluster, the actors of a server with an `identity` outlive it.
    Ray's processes end with the calling thread, so it must outlive the block.
    """
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        raise StartupError("this process already uses Ray: close the other deployment first")
    namespace = LASTING + identity if address and identity else uuid.uuid4().hex
    options = {"namespace": namespace, "logging_level": logging.ERROR}
    rewrite: quick_start.Rewrite = list
    with ExitStack() as stack:
        if address:
            address = network.reach_head(address)[0]
        else:
            folder = stack.enter_context(scratch_folder("dmm", _temp_parent()))
            options |= {
                # Our actors ask for none, and Ray would start an idle Python process for each.
                "num_cpus": 0,
                "include_dashboard": False,
                "object_store_memory": OBJECT_STORE_BYTES,
                "_temp_dir": str(folder),
            }
            if quickly and sys.platform == "linux" and not os.environ.keys() & _RUNTIME_ENV_SOURCES:
                rewrite = stack.enter_context(quick_start.forking_workers(folder))
        ray = _configure(rewrite, is_private=not address)
        stack.callback(_heard_jobs.clear)
        stack.callback(ray.shutdown)
        with _explaining(f"use the cluster at {address}" if address else "start Ray"):
            if address:
                _check_token(ray, address)
                if not ray._private.services.find_node_ids():
                    raise StartupError(
                        f"this host is not in the cluster: run `dynamo-mm join {address}` first"
                    )
            ray.init(address or "local", **options)
        yield


@contextmanager
def running_node(config: NodeConfig) -> Iterator[Any]:
    """Start a head, or a node that joins one. Yields Ray's `Node`. Call it on the main thread."""
    address, ip = config.head_address, config.node_ip
    if address:
        address, own_ip = network.reach_head(address)
        ip = ip or own_ip
    ip = ip or network.default_ip()
    os.environ["RAY_AUTH_MODE"] = "token"
    # Ray would keep an idle Python process for each core.
    os.environ.setdefault("RAY_enable_worker_prestart", "0")
    os.environ.setdefault("RAY_prestart_worker_first_driver", "0")
    ray = _configure()
    from ray._private.label_utils import validate_node_label_syntax
    from ray._private.parameter import RayParams

    with _explaining(f"join the cluster at {address}" if address else "start a head"):
        validate_node_label_syntax(dict(config.labels))
        # Parts of Ray look it up again, and would get loopback.
        ray._private.services.get_node_ip_address = lambda *_, **__: ip
        first = config.port
        for port in range(first + bool(address), first + ports.AGENT_PORT + 1):
            network.check_port(ip, port, "--node-ip")
        if address:
            _check_token(ray, address)
        else:
            ray._raylet.AuthenticationTokenLoader.instance().create_token_if_missing()
        os.environ.setdefault("UCX_NET_DEVICES", network.transfer_devices(ip))
        parameters = RayParams(
            gcs_address=address,
            gcs_server_port=None if address else first,
            node_ip_address=ip,
            node_name=ip,
            node_manager_port=first + ports.SCHEDULER_PORT,
            object_manager_port=first + ports.OBJECT_PORT,
            runtime_env_agent_port=first + ports.AGENT_PORT,
            min_worker_port=first + ports.FIRST_ACTOR_PORT,
            max_worker_port=first + ports.LAST_ACTOR_PORT,
            num_cpus=config.cpus,
            num_gpus=config.gpus,
            labels=dict(config.labels),
            object_store_memory=OBJECT_STORE_BYTES,
            temp_dir=str(Path(_temp_parent(), "ray")),
            include_dashboard=False,
        )
        node = ray._private.node.Node(parameters, head=not address, shutdown_at_exit=False)
    try:
        yield node
    finally:
        node.kill_all_processes(check_alive=False, allow_graceful=True)


def own_address() -> str:
    """That of this host's node, which is loopback in a private cluster."""
    return sys.modules["ray"].util.get_node_ip_address()


def hear_logs_of(jobs: Set[str]) -> None:
    """Ray passes on the lines of our own job's actors, or else those of every job."""
    ray: Any = sys.modules["ray"]
    if jobs:
        _heard_jobs.update(jobs, [ray.get_runtime_context().get_job_id()])
        ray._private.worker.global_worker._filter_logs_by_job = False


def _relay(batch: Mapping[str, Any], **_: Any) -> None:
    if not (_heard_jobs and batch["job"]) or batch["job"] in _heard_jobs:
        logs.relay(batch)


def leaving_nodes() -> set[str]:
    """The ids of the nodes that are waiting for their actors to leave."""
    from ray._private.state import state

    return set(state.get_draining_nodes())


def has_node_with(labels: Mapping[str, str]) -> bool:
    ray: Any = sys.modules["ray"]
    matches = ray._raylet.node_labels_match_selector
    return any(matches(node["Labels"], dict(labels)) for node in ray.nodes())


def _temp_parent() -> str:
    parent = tempfile.gettempdir()
    return parent if len(parent) <= _LONGEST_TEMP_PATH else "/tmp"


def _check_token(ray: Any, address: str) -> None:
    raylet = ray._raylet
    if raylet.get_authentication_mode() == raylet.AuthenticationMode.TOKEN and not (
        raylet.AuthenticationTokenLoader.instance().has_token(ignore_auth_mode=True)
    ):
        raise StartupError(f"this host has no token for the cluster: {_TOKEN_HELP}")
    try:
        with _native_logs_dropped():
            raylet.GcsClient(address=address)
    except ray.exceptions.AuthenticationError:
        raise StartupError(f"the head at {address} refused the token: {_TOKEN_HELP}") from None


@contextmanager
def _native_logs_dropped() -> Iterator[None]:
    """Ray's C++ prints its own version of an error before it raises it."""
    with Path(os.devnull).open("w") as nowhere:
        kept = {number: os.dup(number) for number in (1, 2)}
        try:
            for number in kept:
                os.dup2(nowhere.fileno(), number)
            yield
        finally:
            for number, copy in kept.items():
                os.dup2(copy, number)
                os.close(copy)


@contextmanager
def _explaining(action: str) -> Iterator[None]:
    from ray.exceptions import RayError

    try:
        yield
    except (OSError, ValueError, RuntimeError, RayError) as error:
        raise StartupError(f"cannot {action}: {' '.join(str(error).split())}") from error


def _configure(rewrite: quick_start.Rewrite = list, *, is_private: bool = False) -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Despite its name, 0 selects loopback on Linux too, wherever Ray was not given an address.
    # Otherwise its processes look for one by a route to a public address, and then by DNS.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    # Ray's handler would print a crash report for an ordinary SIGTERM.
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
    # At Ray's default of 15, one busy program on the host leaves an actor 3% of a core.
    os.environ.setdefault("RAY_worker_niceness", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    os.environ.setdefault("RAY_enable_metrics_collection", "0")
    # The first try comes before the scheduler listens, and the next would come a second later.
    os.environ.setdefault("RAY_raylet_client_connect_timeout_milliseconds", "50")
    os.environ.setdefault("RAY_raylet_client_num_connect_attempts", "200")

    import ray
    from ray._private import node, ray_constants, services, utils, worker

    # For a program that imported Ray before us.
    ray_constants.ENABLE_RAY_CLUSTER = False
    if is_private:
        # Under `uv run`, Ray would copy the working directory and install it again for its actors.
        ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    # That process asks three clouds' metadata addresses where it runs, whatever the opt-outs say.
    node.Node.start_api_server = lambda *_, **__: None
    # One host has nothing to autoscale, and KubeRay runs that in a container of its own.
    node.Node.start_monitor = lambda *_, **__: None
    # Where ray[default] is installed, each node's agent would open a listener that accepts jobs.
    utils.get_dashboard_dependency_error = lambda: ImportError("the dashboard is off")
    worker.print_to_stdstream = _relay
    if sys.platform == "linux":
        services.ConsolePopen = lambda command, **more: spawning.spawn(rewrite(command), **more)
    return ray
