"""Settings of a TensorRT-LLM worker. Its library checks them, so they pass through unread."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dynamo_mm.config import engine_keys as keys
from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.config.values import Reader, whole
from dynamo_mm.config.yaml_file import read_yaml

NOT_INSTALLED = (
    "--engine trtllm needs TensorRT-LLM 1.2 where its workers run: use the image that "
    "deploy/trtllm/Dockerfile builds, or name its Python with --runtime-env "
    '\'{"py_executable": "/path/to/python"}\''
)
RANK_KEYS = ("tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size")

_READERS: dict[str, Reader] = {
    **dict.fromkeys(RANK_KEYS, whole(1)),
    "cache_transceiver_config.backend": str.upper,
}
# The frontend would tokenize for one model, and the workers would run another.
_CHOOSE_THE_MODEL = ("model", "tokenizer", "revision", "tokenizer_revision")


@dataclass(frozen=True)
class TrtllmConfig(EngineConfig):
    """Of the inherited fields only `tensor_parallel_size` is used, as the count of all ranks."""

    arguments: Mapping[str, Any] = field(default_factory=dict)  # of `LLM`
    runtime_env: Mapping[str, Any] = field(default_factory=dict)


def read_trtllm_file(path: Path) -> dict[str, Any]:
    """Values by their dotted keys."""
    values: dict[str, Any] = {}
    for name, key in read_yaml(path, keys.current, keys.SECTIONS).items():
        if name == keys.GRAPHS:  # null turns them off
            values[name] = None if key.is_null else {}
        elif name not in keys.SECTIONS and not key.is_null:
            if name in _CHOOSE_THE_MODEL:
                raise key.error(f"is not supported: {keys.UNSUPPORTED[name]}")
            values[name] = key.read(_READERS[name]) if name in _READERS else key.plain()
            if name.startswith(f"{keys.GRAPHS}."):  # on again, if an earlier file turned them off
                values.setdefault(keys.GRAPHS, {})
    return values


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """From dotted keys to the arguments of `LLM`."""
    arguments = {key: value for key, value in values.items() if "." not in key}
    for key, value in values.items():
        section, dot, name = key.partition(".")
        if dot and arguments.get(section, {}) is not None:
            arguments[section] = {**arguments.get(section, {}), name: value}
    return arguments
