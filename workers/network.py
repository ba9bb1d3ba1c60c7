"""The network devices of a worker's process."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

_VERBS = "/dev/infiniband/uverbs"


def choose_nccl_interface(address: str) -> None:
    """NCCL would take the first that it finds, which may not reach the other hosts."""
    for name, held in psutil.net_if_addrs().items():
        if any(each.address == address for each in held):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")  # without the sign, a prefix


def network_in_use(transport: str, descriptors: Path = Path("/proc/self/fd")) -> str:
    """UCX keeps open the RDMA devices that it can use, and otherwise falls back in silence."""
    if transport != "ray":
        for descriptor in descriptors.glob("*"):
            with suppress(OSError):  # it has been closed since
                if str(descriptor.readlink()).startswith(_VERBS):
                    return "rdma"
    return "tcp"
