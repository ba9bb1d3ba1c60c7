"""Everything that describes one deployment."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.config.router import RouterConfig

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
ROLES = ("aggregated", "encode", "prefill", "decode")


@dataclass(frozen=True)
class RoleConfig:
    count: int
    engine: EngineConfig = field(default_factory=EngineConfig)
    gpus: float | None = None  # per worker; None shares out what the cluster has
    devices: str | None = None  # CUDA_VISIBLE_DEVICES, in place of Ray's choice
    threads: int | None = None  # None divides the host's cores among its busy workers
    labels: Mapping[str, str] = field(default_factory=dict)  # of the nodes that may host it
    max_workers: int | None = None  # the planner may add workers up to this

    @property
    def largest_count(self) -> int:
        return self.max_workers or self.count

    @property
    def ranks(self) -> int:
        return self.engine.tensor_parallel_size


@dataclass(frozen=True)
class DeploymentConfig:
    model: str  # a name on the hub, or a folder
    frontend: FrontendConfig
    # Either "aggregated", or "prefill" and "decode"; "encode" may join both.
    roles: Mapping[str, RoleConfig]
    router: RouterConfig = field(default_factory=RouterConfig)
    revision: str | None = None  # of a model on the hub: a branch, a tag or a commit
    ray_address: str | None = None  # None starts a private cluster on loopback
    frontends: int = 1
    frontend_labels: Mapping[str, str] = field(default_factory=dict)
    drain_timeout: float = 30.0
    planner_first_token_ms: float = 1000.0
    planner_token_gap_ms: float = 100.0
    planner_interval: float = 15.0

    @property
    def is_planned(self) -> bool:
        return any(role.largest_count > role.count for role in self.roles.values())
