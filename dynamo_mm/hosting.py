"""What all of our Ray actors do to their process. It is imported only once Ray has started."""

import asyncio
import ctypes
import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import ray
from ray._private.utils import estimate_available_memory, get_num_cpus
from ray._private.worker import global_worker

from dynamo_mm import logs

# On a machine this small, a core's second thread is still worth having.
_FEW_CORES = 4


@dataclass(frozen=True)
class Placement:
    node_id: str
    address: str
    pid: int
    free_bytes: int


class BaseActor:
    def __init__(self, name: str, log_level: int) -> None:
        self._name = name
        self._note: object = (None, b"")
        logs.set_up_actor(name, log_level)

    def __repr__(self) -> str:
        """Ray puts this before each line that the actor logs."""
        return self._name

    async def locate(self) -> Placement:
        node_id = ray.get_runtime_context().get_node_id()
        # Ray's figure heeds a container's limit.
        free = estimate_available_memory()
        return Placement(node_id, ray.util.get_node_ip_address(), os.getpid(), free)

    async def keep_note(self, note: object) -> None:
        """From its supervisor, for the next one."""
        self._note = note

    async def note(self) -> object:
        return self._note

    def announce_readiness(self, is_well: Callable[[], bool]) -> None:
        """For a container's probe: the file is fresh for as long as this worker is well."""

        async def touch(path: Path) -> None:
            while is_well():
                with suppress(OSError):  # the probe then fails, as it should
                    path.touch()  # noqa: ASYNC240
                await asyncio.sleep(1)

        if name := os.environ.get("DYNAMO_MM_READY_FILE"):
            self._announcing = asyncio.create_task(touch(Path(name)))


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    physical = max(psutil.cpu_count(logical=False) or 1, _FEW_CORES)
    return max(1, min(allowed or 1, physical, get_num_cpus(override_docker_cpu_warning=True)))


@contextmanager
def importing() -> Iterator[None]:
    """Keeps the collector from walking large libraries: as they load, and later in a stream."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def return_freed_memory() -> None:
    """Packing frees each tensor's first copy, and glibc keeps those pages until it is asked."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def session_folder() -> Path:
    """Ray's own folder on this host, which goes when the cluster does."""
    return Path(global_worker.node.get_session_dir_path())
