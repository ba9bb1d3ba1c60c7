"""What a worker is told when it starts. The supervisor imports this, so it stays free of torch."""

from collections.abc import Collection
from dataclasses import dataclass

from dynamo_mm.config.engine import EngineConfig


def parts_for(role: str, roles: Collection[str]) -> tuple[bool, bool]:
    """Whether a worker loads the decoder, and whether it loads the vision tower."""
    return role != "encode", role == "encode" or (role != "decode" and "encode" not in roles)


@dataclass(frozen=True)
class WorkerSpec:
    actor_name: str
    role: str
    roles: tuple[str, ...]  # of the whole deployment
    model: str
    engine: EngineConfig
    text_only: bool
    threads: int | None
    devices: str | None
    gpu_share: float  # 0 keeps it off the GPUs
    host_bytes: int
    has_neighbours: bool  # other workers on its host
    revision: str | None = None  # the commit, where `model` is a name on the hub
    mmproj: str | None = None
    task: str = "auto"
    rank: int = 0
    group: str = ""  # the name of its first rank
