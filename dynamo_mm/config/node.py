"""Settings of one host in a cluster."""

from collections.abc import Mapping
from dataclasses import dataclass, field

HEAD_PORT = 6379
# Counted from a node's first port, which only a head listens on.
SCHEDULER_PORT, OBJECT_PORT, AGENT_PORT, FIRST_ACTOR_PORT, LAST_ACTOR_PORT = 1, 2, 3, 21, 620


@dataclass(frozen=True)
class NodeConfig:
    head_address: str | None = None  # None for the head itself
    node_ip: str | None = None
    port: int = HEAD_PORT
    cpus: int | None = None
    gpus: int | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    drain_timeout: float = 60.0
