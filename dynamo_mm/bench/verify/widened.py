"""transformers' model with a GGUF file's weights, as the `gguf` package widens them.

transformers itself reads few architectures from GGUF, and no mmproj.
"""

from pathlib import Path
from typing import Any

import torch

from dynamo_mm.models.loading.checkpoint import short_name
from dynamo_mm.models.sources.gguf_tensors import GgufTensors


def load_widened(kind: Any, config: Any, folder: Path, dtype: torch.dtype) -> Any:
    from transformers.core_model_loading import revert_weight_conversion

    source = GgufTensors(folder)

    def read(name: str) -> torch.Tensor:
        source.read(name, out := torch.empty(source.shape(name) or (), dtype=dtype))
        return out

    with torch.device("meta"):
        empty = kind.from_config(config)
    weights = {}
    for name, like in revert_weight_conversion(empty, empty.state_dict()).items():
        parent, _, part = (short := short_name(name)).rpartition(".")
        if short in source:
            weights[name] = read(short)
        elif parent.endswith("experts"):
            halves = ("gate_proj", "up_proj") if part == "gate_up_proj" else (part,)
            each = ([read(f"{parent}.{n}.{h}.weight") for h in halves] for n in range(len(like)))
            stack = torch.stack([*map(torch.cat, each)])
            is_llama4 = parent.endswith("feed_forward.experts")  # always inputs first
            weights[name] = stack.mT if is_llama4 or stack.shape != like.shape else stack
    return type(empty).from_pretrained(None, config=config, state_dict=weights, dtype=dtype)
