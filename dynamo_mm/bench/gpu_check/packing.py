"""Copies of the checkpoint with packed decoder layers, and the same values for transformers."""

import json
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from dynamo_mm.kernels.weight import pack_nibbles

_USUAL_GROUP = 128
_LARGEST_E4M3 = 448

# The tensors that stand for a layer in a checkpoint, and their values in float32.
Rounded = tuple[dict[str, torch.Tensor], torch.Tensor]


class Packing(NamedTuple):
    round: Callable[[torch.Tensor, int], Rounded]
    config: Callable[[int], dict[str, Any]]
    weight_bytes: float  # of one value, without its share of a scale


def _round_int4(weight: torch.Tensor, group: int) -> Rounded:
    groups = weight.float().unflatten(1, (-1, group))
    scales = groups.abs().amax(2, keepdim=True) / 7
    levels = (groups / scales).round()
    nibbles = pack_nibbles((levels + 8).flatten(1).to(torch.uint8))
    stored = {
        "weight_packed": F.pad(nibbles, (0, -nibbles.shape[1] % 4)).view(torch.int32),
        "weight_scale": scales[:, :, 0],
        "weight_shape": torch.tensor(weight.shape),
    }
    return stored, (levels * scales).flatten(1)


def _int4_config(group: int) -> dict[str, Any]:
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
    scheme = {"targets": ["Linear"], "weights": weights | {"group_size": group}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": scheme},
        "ignore": ["lm_head", "re:.*visual.*"],
    }


def _round_fp8(weight: torch.Tensor, side: int) -> Rounded:
    blocks = weight.float().view(-1, side, weight.shape[1] // side, side)
    scales = blocks.abs().amax((1, 3), keepdim=True) / _LARGEST_E4M3
    values = (blocks / scales).to(torch.float8_e4m3fn)
    stored = {"weight": values.view(weight.shape), "weight_scale_inv": scales[:, 0, :, 0]}
    return stored, (values.float() * scales).view(weight.shape)


def _fp8_config(side: int) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "weight_block_size": [side, side],
        "modules_to_not_convert": ["lm_head", "visual"],
    }


PACKINGS = {
    "int4": Packing(_round_int4, _int4_config, 0.5),
    "FP8": Packing(_round_fp8, _fp8_config, 1),
}


@torch.no_grad()
def write_checkpoint(model: Any, packing: Packing, source: Path, target: Path) -> None:
    """`model` was loaded from `source`."""
    weights, group = _decoder_weights(model)
    tensors = {}
    for name, tensor in model.state_dict().items():
        layer, _, part = name.rpartition(".")
        stored = packing.round(tensor, group)[0] if name in weights else {part: tensor}
        for part, values in stored.items():
            tensors[f"{layer}.{part}"] = values.to("cpu", copy=True).contiguous()
    save_file(tensors, target / "model.safetensors")
    shutil.copy(source / "preprocessor_config.json", target)
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = packing.config(group)
    (target / "config.json").write_text(json.dumps(config))


@torch.no_grad()
def round_in_place(model: Any, packing: Packing) -> None:
    weights, group = _decoder_weights(model)
    for weight in weights.values():
        weight.copy_(packing.round(weight, group)[1])


def _decoder_weights(model: Any) -> tuple[dict[str, torch.Tensor], int]:
    """Its layers' matrices by name, and a group size that divides them all."""
    layers = model.model.language_model.layers.named_parameters("model.language_model.layers")
    weights = {name: weight for name, weight in layers if weight.ndim == 2}
    sides = (side for weight in weights.values() for side in weight.shape)
    return weights, math.gcd(_USUAL_GROUP, *sides)
