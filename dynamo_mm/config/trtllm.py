"""Settings of a TensorRT-LLM worker. Its library checks them, so they pass through unread."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from dynamo_mm.config import engine_keys as keys
from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.config.engine_file import Entry, read_entries
from dynamo_mm.config.values import boolean, whole

NOT_INSTALLED = (
    "--engine trtllm needs TensorRT-LLM 1.2 where its workers run: use the image that "
    "deploy/trtllm/Dockerfile builds, or name its Python with --runtime-env "
    '\'{"py_executable": "/path/to/python"}\''
)
RANK_KEYS = ("tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size")

_OLD_NAMES = keys.OLD_NAMES | {
    "moe_backend": "moe_config.backend",
    "moe_max_num_tokens": "moe_config.max_num_tokens",
    "moe_load_balancer": "moe_config.load_balancer",
}
# Each old switch's key today, and that key's values for true and for false.
_OLD_SWITCHES: dict[str, tuple[str, Any, Any]] = {
    keys.GRAPH_SWITCH: (keys.GRAPHS, {}, None),
    "torch_compile_enabled": ("torch_compile_config", {}, None),
    "enable_overlap_scheduler": ("disable_overlap_scheduler", False, True),
    "enable_trtllm_sampler": ("sampler_type", "TRTLLMSampler", "TorchSampler"),
}
# The frontend would tokenize for one model, and the workers would run another.
_CHOOSE_THE_MODEL = ("model", "tokenizer", "revision", "tokenizer_revision")


@dataclass(frozen=True)
class TrtllmConfig(EngineConfig):
    """Of the inherited fields only `tensor_parallel_size` is used, as the count of all ranks."""

    arguments: Mapping[str, Any] = field(default_factory=dict)  # of `LLM`
    runtime_env: Mapping[str, Any] = field(default_factory=dict)


def read_trtllm_file(path: Path) -> dict[str, Any]:
    """Values by their dotted keys, in today's spelling."""
    values: dict[str, Any] = {}
    lines: dict[str, int] = {}
    switches: dict[str, Any] = {}
    for entry in read_entries(path):
        key = _OLD_NAMES.get(entry.name, entry.name)
        if lines.setdefault(key, entry.line) != entry.line:
            raise entry.error(f"is already set on line {lines[key]}")
        if key in _OLD_SWITCHES:
            name, on, off = _OLD_SWITCHES[key]
            switches[name] = on if entry.read(boolean) else off
        elif key in (*keys.SECTIONS, keys.OLD_SECTION):
            if key == keys.GRAPHS:  # null turns them off
                values[key] = {} if isinstance(entry.node, yaml.MappingNode) else None
        elif (value := _value(key, entry)) is not None:
            if key in _CHOOSE_THE_MODEL:
                raise entry.error(f"is not supported: {keys.UNSUPPORTED[key]}")
            values[key] = value
    off = tuple(f"{name}." for name, value in (values | switches).items() if value is None)
    kept = {key: value for key, value in values.items() if not key.startswith(off)}
    return switches | kept | {name: None for name, value in switches.items() if value is None}


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """From dotted keys to the arguments of `LLM`."""
    arguments = {key: value for key, value in values.items() if "." not in key}
    for key, value in values.items():
        section, dot, name = key.partition(".")
        if dot:
            arguments[section] = {**(arguments.get(section) or {}), name: value}
    return arguments


def _value(key: str, entry: Entry) -> Any:
    try:
        value = yaml.SafeLoader("").construct_document(entry.node)
    except (yaml.YAMLError, ValueError, RecursionError):
        raise entry.error("has a value that cannot be read") from None
    if value is None:
        return None
    if key in RANK_KEYS:
        return entry.read(whole(1))
    return entry.read(str.upper) if key == "cache_transceiver_config.backend" else value
