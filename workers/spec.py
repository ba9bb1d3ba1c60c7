"""What a worker is told when it starts. The supervisor imports this, so it stays free of torch."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from dynamo_mm.config.deployment import RoleConfig


def parts_for(role: str, roles: Collection[str]) -> tuple[bool, bool]:
    """Whether a worker loads the decoder, and whether it loads the vision tower."""
    return role != "encode", role == "encode" or (role != "decode" and "encode" not in roles)


@dataclass(frozen=True)
class WorkerSpec:
    name: str  # of its Ray actor
    role: str
    roles: tuple[str, ...]  # of the whole deployment
    model: str
    config: RoleConfig
    text_only: bool
    gpu_share: float
    host_share: float  # of its host's free memory
    cores_file: str  # workers that name the same one share their host's cores
    alone: bool


@dataclass(frozen=True)
class Host:
    """Where a worker has landed."""

    address: str
    pid: int
    free_bytes: int
    session: Path
