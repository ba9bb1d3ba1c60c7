"""From the command line to the settings of `--engine trtllm`."""

import math
from collections.abc import Collection
from importlib.util import find_spec
from typing import Any

from dynamo_mm.cli.serve_flags import FLAGS
from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.config.engine_keys import SETTINGS
from dynamo_mm.config.trtllm import (
    NOT_INSTALLED,
    RANK_KEYS,
    TrtllmConfig,
    nested,
    read_trtllm_file,
)
from dynamo_mm.errors import StartupError

_OURS_ALONE = ("quantization", "token_gap_target_ms", "embedding_cache_gb", "video_pruning_rate")


def trtllm_engines(given: dict[str, Any], roles: Collection[str]) -> dict[str, EngineConfig]:
    """As with our own engine, a role's file overrides the common one, which overrides flags."""
    if not (given.keys() & {"runtime_env", "ray_address"} or find_spec("tensorrt_llm")):
        raise StartupError(NOT_INSTALLED)
    for name in (*_OURS_ALONE, "encode"):
        if given.get(name):
            raise StartupError(f"{FLAGS[name].names[0]} does not apply to --engine trtllm")
    flags = {
        key: given[name]
        for key, (name, _) in SETTINGS.items()
        if name in given and name not in _OURS_ALONE
    }
    engines: dict[str, EngineConfig] = {}
    for role in roles:
        values = dict(flags)
        for scope in ("extra", role):
            if path := given.get(f"{scope}_engine_args"):
                file = read_trtllm_file(path)
                off = tuple(f"{key}." for key, value in file.items() if value is None)
                values = {key: values[key] for key in values if not key.startswith(off)} | file
        engines[role] = TrtllmConfig(
            tensor_parallel_size=math.prod(values.get(key, 1) for key in RANK_KEYS),
            arguments=nested(values),
            runtime_env=given.get("runtime_env", {}),
        )
    return engines
