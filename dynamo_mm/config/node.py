"""Settings of one host in a cluster."""

import ipaddress
from collections.abc import Mapping
from dataclasses import dataclass

from dynamo_mm.config.setting import setting
from dynamo_mm.config.values import label, not_negative, refuse, whole

HEAD_PORT = 6379
# Counted from a node's first port, which only a head listens on.
SCHEDULER_PORT, OBJECT_PORT, AGENT_PORT, FIRST_ACTOR_PORT, LAST_ACTOR_PORT = 1, 2, 3, 21, 620


def _ip(text: str) -> str:
    try:
        address = ipaddress.ip_address(text.strip().strip("[]"))
    except ValueError:
        refuse(text, "an IP address of this host")
    return refuse(text, "one address of this host") if address.is_unspecified else str(address)


def _labels(text: str) -> dict[str, str]:
    return {key: value for item in text.split(",") for key, value in label(item).items()}


@dataclass(frozen=True)
class NodeConfig:
    head_address: str | None = None  # None for the head itself
    node_ip: str | None = setting(
        None, _ip, "this host's private address (default: found from its routes)", form="IP"
    )
    port: int = setting(HEAD_PORT, whole(1024, 65535 - LAST_ACTOR_PORT), "the first of its ports")
    cpus: int | None = setting(None, whole(0), "cores for workers; 0 hosts none (default: all)")
    gpus: int | None = setting(None, whole(0), "GPUs for workers (default: all)")
    labels: Mapping[str, str] = setting(
        {}, _labels, "what `serve --labels` chooses nodes by", form="KEY=VALUE[,...]", repeats=True
    )
    drain_timeout: float = setting(60.0, not_negative, "how long a stop waits for this node's work")
