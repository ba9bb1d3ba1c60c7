"""Gives each role its engine: flags override a role's file, which overrides the common one."""

import logging
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dynamo_mm.config import trtllm
from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.config.engine_file import read_engine_file
from dynamo_mm.config.engine_keys import GRAPHS
from dynamo_mm.config.setting import pick, setting, settings_of
from dynamo_mm.config.topology import Topology
from dynamo_mm.config.values import json_object, not_negative, path, read_value
from dynamo_mm.errors import StartupError

logger = logging.getLogger(__name__)

_SETTINGS = {each.name: each for each in settings_of(EngineConfig)}
_VLLM_KV_SPACE = "VLLM_CPU_KVCACHE_SPACE"  # in GiB
_OURS_ALONE = (
    "quantization",
    "token_gap_target_ms",
    "embedding_cache_gb",
    "video_pruning_rate",
    "gpu_memory_utilization",
    "drafts",
)


@dataclass(frozen=True)
class EngineChoice:
    engine_name: str = setting(
        "torch", ("torch", "trtllm"), "ours, or TensorRT-LLM", flags=["--engine"]
    )
    runtime_env: Mapping[str, Any] = setting(
        {}, json_object, "Ray's runtime environment for trtllm workers", form="JSON"
    )
    extra_engine_args: Path | None = setting(None, path, "YAML for all workers; flags override it")
    encode_engine_args: Path | None = setting(None, path, "YAML on top of that, for this role")
    prefill_engine_args: Path | None = setting(None, path, "YAML on top of that, for this role")
    decode_engine_args: Path | None = setting(None, path, "YAML on top of that, for this role")

    def engines(self, given: dict[str, Any], topology: Topology) -> Mapping[str, EngineConfig]:
        """`given` has the values of all flags that were given."""
        if self.engine_name == "trtllm":
            return self._trtllm_engines(given, topology)
        if "runtime_env" in given:
            raise StartupError("--runtime-env needs --engine trtllm")
        flags, defaults = pick(EngineConfig, given), dict[str, Any]()
        if space := os.environ.get(_VLLM_KV_SPACE):
            size = read_value(_VLLM_KV_SPACE, not_negative, space)
            defaults["kv_max_bytes"] = int(size * 2**30) or None
        if flags.get("kv_max_bytes"):  # or the smaller of the two would apply
            flags["kv_max_tokens"] = None
        values = {role: {**defaults, **flags} for role in topology.counts}
        ignored: dict[str, None] = {}
        for source, roles in self._files(topology):
            file = read_engine_file(source)
            ignored |= dict.fromkeys(file.ignored)
            for role in roles:
                values[role] |= file.settings | flags
        # The vision tower is never divided.
        values.get("encode", {}).pop("tensor_parallel_size", None)
        engines = {role: EngineConfig(**each) for role, each in values.items()}
        _check_agreement(engines)
        if ignored:
            logger.warning("These keys do not apply to this engine: %s", ", ".join(ignored))
        return engines

    def _files(self, topology: Topology) -> Iterator[tuple[Path, list[str]]]:
        if self.extra_engine_args:
            yield self.extra_engine_args, list(topology.counts)
        for role in ("encode", "prefill", "decode"):
            if source := getattr(self, f"{role}_engine_args"):
                topology.require_role(f"--{role}-engine-args", role)
                yield source, [role]

    def _trtllm_engines(self, given: dict[str, Any], topology: Topology) -> dict[str, EngineConfig]:
        if not (given.keys() & {"runtime_env", "ray_address"} or find_spec("tensorrt_llm")):
            raise StartupError(trtllm.NOT_INSTALLED)
        for name in filter(given.get, (*_OURS_ALONE, "encode")):
            raise StartupError(f"--{name.replace('_', '-')} does not apply to --engine trtllm")
        names = [name for name in _SETTINGS if name in given and name not in _OURS_ALONE]
        flags = {_SETTINGS[name].keys[0]: given[name] for name in names}
        defaults = {}
        if flags.pop("enable_lora", False):
            # It has no default for these.
            most = given.get("max_loras", EngineConfig.max_loras)
            defaults = {"lora_config.max_loras": most, "lora_config.max_cpu_loras": most}
        if flags.pop("enforce_eager", False):
            flags[GRAPHS] = None
        if given.get("kv_max_bytes"):
            flags["kv_cache_config.max_tokens"] = None
        layers = [(trtllm.read_trtllm_file(file), roles) for file, roles in self._files(topology)]
        values: dict[str, dict[str, Any]] = dict.fromkeys(topology.counts, defaults)
        for layer, roles in [*layers, (flags, list(values))]:
            off = tuple(f"{key}." for key, value in layer.items() if value is None)
            for role in roles:
                kept = {key: old for key, old in values[role].items() if not key.startswith(off)}
                values[role] = kept | layer
        return {
            role: trtllm.TrtllmConfig(
                tensor_parallel_size=math.prod(each.get(key, 1) for key in trtllm.RANK_KEYS),
                arguments=trtllm.nested(each),
                runtime_env=self.runtime_env,
            )
            for role, each in values.items()
        }


def _check_agreement(engines: dict[str, EngineConfig]) -> None:
    """Workers would refuse each other anyway, but only after loading the model."""
    for name in ("dtype", "tokens_per_block", "transfer_backend"):
        # These defaults suit any other value, and encode workers have no blocks.
        by_role = {
            role: value
            for role, engine in engines.items()
            if (value := getattr(engine, name)) not in ("auto", "DEFAULT")
            and (name, role) != ("tokens_per_block", "encode")
        }
        if len(set(by_role.values())) > 1:
            key = _SETTINGS[name].keys[0]
            found = " and ".join(f"{value} for {role}" for role, value in by_role.items())
            raise StartupError(f"{key} must be the same for all workers, but it is {found}")
