"""Checks and choices about a host's network, made before Ray would hang or guess."""

import socket
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from dynamo_mm.config.node import HEAD_PORT
from dynamo_mm.errors import StartupError

# Hosts are often started together, so the head may not be listening yet.
_HEAD_WAIT_SECONDS = 10.0
# Its columns 0, 6 and 7 are the interface, the metric and the mask.
_ROUTES = Path("/proc/net/route")
_RDMA_DEVICES = Path("/sys/class/infiniband")


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def default_ip() -> str:
    """The address of the interface that has the default route."""
    with suppress(OSError):
        routes = [line.split() for line in _ROUTES.read_text().splitlines()[1:]]
        defaults = [(int(row[6]), row[0]) for row in routes if row[7] == "00000000"]
        for _, interface in sorted(defaults):
            for address in psutil.net_if_addrs().get(interface, ()):
                if address.family == socket.AF_INET:
                    return address.address
    raise StartupError("this host has no default route to take its address from: give --node-ip")


def reach_head(address: str) -> tuple[str, str]:
    """The head's address with its port, and the address of this host that leads there."""
    host, port = _split_address(address)
    deadline = time.monotonic() + _HEAD_WAIT_SECONDS
    while True:
        try:
            with socket.create_connection((host, port), _HEAD_WAIT_SECONDS) as connection:
                return join_address(host, port), connection.getsockname()[0]
        except OSError as error:
            if time.monotonic() > deadline:
                raise StartupError(
                    f"cannot reach a head at {join_address(host, port)}: {_cause(error)}. "
                    "Is `dynamo-mm head` running there?"
                ) from None
        time.sleep(0.25)


def check_port(host: str, port: int, host_flag: str) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise StartupError(
            f"cannot listen on {host}, port {port}: {_cause(error)}; "
            f"choose another --port or {host_flag}"
        ) from None


def transfer_devices(ip: str) -> str:
    """For UCX, which has no authentication and would listen on a public interface too."""
    interfaces = [
        name.partition(":")[0]
        for name, addresses in psutil.net_if_addrs().items()
        if any(each.address == ip for each in addresses)
    ]
    rdma = [f"{port.parts[-3]}:{port.name}" for port in sorted(_RDMA_DEVICES.glob("*/ports/*"))]
    return ",".join((interfaces[:1] or ["lo"]) + rdma)


def _split_address(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address.strip()}")
        if parts.hostname and parts.netloc == address.strip() and parts.username is None:
            parts.hostname.encode("idna")
            return parts.hostname, parts.port or HEAD_PORT
    except ValueError:
        pass
    raise StartupError(f"the head's address must be HOST or HOST:PORT, not {address[:80]!r}")


def _cause(error: OSError) -> str:
    return str(error.strerror or error).partition(" (")[0].lower()
