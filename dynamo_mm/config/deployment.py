"""Everything that describes one model's deployment, and the server that it is part of."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.config.frontend import FrontendConfig, absolute_path, existing_folder
from dynamo_mm.config.router import RouterConfig
from dynamo_mm.config.setting import setting
from dynamo_mm.config.values import (
    label,
    not_negative,
    number,
    one_of,
    positive,
    refuse,
    whole,
    word,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
ROLES = ("aggregated", "encode", "prefill", "decode")


def _devices(text: str) -> str:
    devices = text.replace(" ", "")
    if not re.fullmatch(r"(-1|(\d+|(GPU|MIG)-[\w/-]+)(,(\d+|(GPU|MIG)-[\w/-]+))*)?", devices):
        refuse(text, "a value for CUDA_VISIBLE_DEVICES, as in 0,1 or decode:1")
    return devices


def _task(text: str) -> str:
    in_vllm = {"embedding": "embed", "score": "rerank", "transcription": "generate"}
    return one_of("auto", "generate", "embed", "rerank", "pool")(in_vllm.get(text, text))


def adapter_name(text: str) -> str:
    is_name = text.strip() and text.isprintable() and len(text) <= 256
    return text.strip() if is_name else refuse(text, "a name of up to 256 printable characters")


def _adapters(text: str) -> dict[str, str]:
    """vLLM takes NAME=PATH, or JSON with a name and a path."""
    if text.lstrip().startswith("{"):
        try:
            pairs = [(each["name"] + "", each["path"] + "") for each in json.loads(f"[{text}]")]
        except (ValueError, LookupError, TypeError):
            refuse(text, 'NAME=PATH, or JSON as in {"name": "sql", "path": "adapters/sql"}')
    else:
        pairs = [item.partition("=")[::2] for item in re.split(r",(?=[^,=]+=)", text)]
    if not all(path.strip() for _, path in pairs):
        refuse(text, "NAME=PATH, as in sql=adapters/sql")
    adapters = {adapter_name(name): path.strip() for name, path in pairs}
    return adapters if len(adapters) == len(pairs) else refuse(text, "adapters of distinct names")


_gpus = number("from 0 to 1, or a whole number", lambda n: 0 <= n <= 1 or (n > 1 and n % 1 == 0))
_one_or_more = number("1 or more", lambda value: value >= 1)
_by_role = partial(setting, per_role=True)


@dataclass(frozen=True)
class RoleConfig:
    count: int
    engine: EngineConfig = field(default_factory=EngineConfig)
    gpus: float | None = _by_role(
        None, _gpus, "GPUs per worker, as in 0.5 or decode:1 (default: the cluster's, shared out)"
    )
    devices: str | None = _by_role(None, _devices, "their CUDA_VISIBLE_DEVICES", form="IDS")
    threads: int | None = _by_role(
        None, whole(1), "CPU threads per worker, reserved on a cluster (default: shared out)"
    )
    labels: Mapping[str, str] = _by_role({}, label, "a label of their nodes", form="KEY=VALUE")
    max_workers: int | None = _by_role(None, whole(1), "let the planner add workers up to this")

    @property
    def largest_count(self) -> int:
        return self.max_workers or self.count

    @property
    def ranks(self) -> int:
        return self.engine.tensor_parallel_size


@dataclass(frozen=True)
class DeploymentConfig:
    model: str = setting(
        DEFAULT_MODEL,
        word,
        "a Hub name, a folder, a GGUF file, OWNER/REPO:TYPE or ollama:NAME",
        form="MODEL",
        flags=["--*", "--model-path"],
    )
    frontend: FrontendConfig = field(default_factory=partial(FrontendConfig, DEFAULT_MODEL))
    # Either "aggregated", or "prefill" and "decode"; "encode" may join both.
    roles: Mapping[str, RoleConfig] = field(default_factory=lambda: {"aggregated": RoleConfig(1)})
    router: RouterConfig = field(default_factory=RouterConfig)
    revision: str | None = setting(None, word, "branch, tag or commit (default: main)", form="REF")
    mmproj: str | None = setting(
        None, word, "a GGUF model's vision file (default: one beside it)", form="FILE|none"
    )
    task: str = setting(
        "auto", _task, "auto follows the checkpoint", form="auto|generate|embed|rerank"
    )
    lora_modules: Mapping[str, str] = setting(
        {}, _adapters, "LoRA adapters: PEFT folders or Hub names", form="NAME=PATH", repeats=True
    )
    allowed_lora_path: Path | None = setting(
        None, existing_folder, "a folder whose adapters may be loaded at run time", form="DIR"
    )
    ray_address: str | None = setting(
        None, word, "a Ray cluster to run on (default: a private one on loopback)", form="HOST:PORT"
    )
    frontends: int = setting(1, whole(1), "HTTP frontends; with --host 0.0.0.0, spread over nodes")
    frontend_labels: Mapping[str, str] = setting(
        {}, label, "put one frontend on each of N nodes with this label", form="KEY=VALUE"
    )
    state_dir: Path | None = setting(
        None, absolute_path, "what outlives a restart (default: a folder for its port)", form="DIR"
    )
    drain_timeout: float = setting(30.0, not_negative, "how long a stop waits for requests")
    log_level: str | None = setting(
        None, ("debug", "info", "warning", "error"), "the least that is logged (default: info)"
    )
    log_format: str = setting("text", ("text", "json"), "json writes one object on each line")
    planner_first_token_ms: float = setting(1000.0, positive, "the planner's target, as a mean")
    planner_token_gap_ms: float = setting(100.0, positive, "the planner's target, as a mean")
    planner_interval: float = setting(15.0, _one_or_more, "the time between its decisions")
    # The other models that the server starts with. Their settings of the whole server are ours.
    others: tuple["DeploymentConfig", ...] = ()

    @property
    def name(self) -> str:
        return self.frontend.served_model_name

    @property
    def models(self) -> tuple["DeploymentConfig", ...]:
        return replace(self, others=()), *self.others

    @property
    def is_planned(self) -> bool:
        return any(role.largest_count > role.count for role in self.roles.values())
