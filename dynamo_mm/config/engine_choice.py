"""Gives each role its engine: flags override a role's file, which overrides the common one."""

import logging
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dynamo_mm.config import trtllm
from dynamo_mm.config.engine import KV_LIMITS, EngineConfig
from dynamo_mm.config.engine_file import read_engine_file
from dynamo_mm.config.engine_keys import GRAPHS
from dynamo_mm.config.setting import pick, setting, settings_of
from dynamo_mm.config.topology import Topology
from dynamo_mm.config.values import json_object, not_negative, path, read_value
from dynamo_mm.errors import StartupError

logger = logging.getLogger(__name__)

_SETTINGS = {each.name: each for each in settings_of(EngineConfig)}
_VLLM_KV_SPACE = "VLLM_CPU_KVCACHE_SPACE"  # in GiB
_SUIT_ANY = (("dtype", "auto"), ("transfer_backend", "DEFAULT"))
_OURS_ALONE = (
    "quantization",
    "token_gap_target_ms",
    "embedding_cache_gb",
    "video_pruning_rate",
    "gpu_memory_utilization",
    "drafts",
    "disk_cache_gb",
    "disk_cache_dir",
    "disk_cache_hours",
    "host_cache_gb",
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
        flags, defaults, ignored = pick(EngineConfig, given), dict[str, Any](), list[str]()
        if space := os.environ.get(_VLLM_KV_SPACE):
            size = read_value(_VLLM_KV_SPACE, not_negative, space)
            defaults["kv_max_bytes"] = int(size * 2**30) or None
        engines = {}
        files = self._merged(topology, lambda file: read_engine_file(file, ignored))
        for role, values in files.items():
            for name in _displaced(flags):
                values.pop(name, None)
            if flags.get("enforce_eager") is False and not values.get("cuda_graph_batch_sizes"):
                values["cuda_graph_batch_sizes"] = None
            values = defaults | values | flags
            if role == "encode":  # the vision tower is never divided
                values["tensor_parallel_size"] = 1
            engines[role] = EngineConfig(**values)
        _check_agreement(engines)
        if names := ", ".join(dict.fromkeys(ignored)):
            logger.warning("These keys do not apply to this engine: %s", names)
        return engines

    def _merged(
        self, topology: Topology, read: Callable[[Path], dict[str, Any]]
    ) -> dict[str, dict[str, Any]]:
        """By role, what its files say."""
        common = read(self.extra_engine_args) if self.extra_engine_args else {}
        values = {role: dict(common) for role in topology.counts}
        for role in ("encode", "prefill", "decode"):
            if file := getattr(self, f"{role}_engine_args"):
                topology.require_role(f"--{role}-engine-args", role)
                values[role] |= read(file)
        return values

    def _trtllm_engines(self, given: dict[str, Any], topology: Topology) -> dict[str, EngineConfig]:
        if not (given.keys() & {"runtime_env", "ray_address"} or find_spec("tensorrt_llm")):
            raise StartupError(trtllm.NOT_INSTALLED)
        for name in filter(given.get, (*_OURS_ALONE, "encode")):
            raise StartupError(f"--{name.replace('_', '-')} does not apply to --engine trtllm")
        flags = {name: given[name] for name in _SETTINGS.keys() & given.keys() - {*_OURS_ALONE}}
        if flags.get("kv_cache_dtype") == "int8":
            flags["kv_cache_dtype"] = "fp8"  # its own 8 bits
        is_eager, defaults = flags.pop("enforce_eager", None), {}
        if flags.pop("enable_lora", False):
            # It has no default for these.
            most = given.get("max_loras", EngineConfig.max_loras)
            defaults = {"lora_config.max_loras": most, "lora_config.max_cpu_loras": most}
        engines: dict[str, EngineConfig] = {}
        for role, values in self._merged(topology, trtllm.read_trtllm_file).items():
            for name in {*_displaced(flags), *flags}:
                # A flag takes the spelling that the file has.
                keys = [key for key in _SETTINGS[name].keys if values.pop(key, None) is not None]
                if flags.get(name) is not None:
                    values |= dict.fromkeys(keys or _SETTINGS[name].keys[:1], flags[name])
            if is_eager is not None:
                values[GRAPHS] = None if is_eager else {}
            engines[role] = trtllm.TrtllmConfig(
                tensor_parallel_size=math.prod(values.get(key, 1) for key in trtllm.RANK_KEYS),
                arguments=trtllm.nested(defaults | values),
                runtime_env=self.runtime_env,
            )
        return engines


def _displaced(flags: Mapping[str, Any]) -> tuple[str, ...]:
    """A flag that sizes the KV pool replaces the files' limits, or a smaller one would win."""
    return KV_LIMITS if any(map(flags.get, KV_LIMITS)) else ()


def _check_agreement(engines: dict[str, EngineConfig]) -> None:
    """Workers would refuse each other anyway, but only after loading the model."""
    for name in ("dtype", "tokens_per_block", "kv_cache_dtype", "transfer_backend"):
        # Encode workers have no blocks.
        by_role = {
            role: value
            for role, engine in engines.items()
            if (name, value := getattr(engine, name)) not in _SUIT_ANY
            and (role != "encode" or name in ("dtype", "transfer_backend"))
        }
        if len(set(by_role.values())) > 1:
            key = _SETTINGS[name].keys[0]
            found = " and ".join(f"{value} for {role}" for role, value in by_role.items())
            raise StartupError(f"{key} must be the same for all workers, but it is {found}")
