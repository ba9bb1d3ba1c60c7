"""Reads an adapter as PEFT saves it, and checks it against a model. Raises `StartupError`."""

import json
import logging
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError

from dynamo_mm.errors import StartupError
from dynamo_mm.models.loading.checkpoint import short_name
from dynamo_mm.protocol.request import LowRank

logger = logging.getLogger(__name__)

_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
_APPLIED = {"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "target_modules"}
# They say how it was trained, or which tensors were made.
_HARMLESS = {
    *("auto_mapping", "base_model_name_or_path", "eva_config", "exclude_modules", "inference_mode"),
    *("layers_pattern", "layers_to_transform", "lora_dropout", "megatron_core", "peft_version"),
    *("qalora_group_size", "revision", "runtime_config", "task_type", "ensure_weight_tying"),
}
# PEFT's other settings. It ignores any key beyond them, such as a trainer's own, and so do we.
_UNSERVED = {
    *("alora_invocation_tokens", "arrow_config", "astra_config", "corda_config", "fan_in_fan_out"),
    *("kasa_config", "layer_replication", "loftq_config", "lora_bias", "lora_ga_config"),
    *("megatron_config", "modules_to_save", "monteclora_config", "target_parameters"),
    *("trainable_token_indices", "use_bdlora", "use_dora", "use_qalora", "velora_config"),
}
# Other ways to start an adapter also change the base model's weights.
_ONLY = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
_KNOWN = {*_APPLIED, *_HARMLESS, *_UNSERVED, *_ONLY}


class AdaptableLayers(NamedTuple):
    """Outputs and inputs, by the checkpoint's names."""

    decoder: Mapping[str, tuple[int, int]]
    tower: Mapping[str, tuple[int, int]]
    is_idle: Callable[[str], bool]  # the checkpoint has such a layer, and no answer depends on it
    stored_name: Callable[[str], str]


class PeftAdapter(NamedTuple):
    layers: tuple[LowRank, ...]
    changes_tower: bool
    idle: list[str]


def read_adapter(config: bytes, weights: bytes, model: AdaptableLayers) -> PeftAdapter:
    try:
        settings = json.loads(config)
        _check_settings(settings)
        pairs = dict(_pairs(safetensors.torch.load(weights)))
        scales = {name: _scale(settings, name, len(down)) for name, (down, _) in pairs.items()}
    except SafetensorError as error:
        raise StartupError(f"adapter_model.safetensors cannot be read: {error}") from None
    except (ValueError, TypeError, AttributeError, ArithmeticError, re.error) as error:
        raise StartupError(f"adapter_config.json cannot be read: {error}") from None
    shapes, layers, idle = {**model.decoder, **model.tower}, dict[str, LowRank](), []
    for name, (down, up) in sorted(pairs.items()):
        layer = short_name(name)
        # PEFT names a loaded model's layers.
        if layer not in shapes and model.stored_name(layer) in shapes:
            layer = model.stored_name(layer)
        if layer not in shapes and model.is_idle(layer):
            idle.append(name)
            continue
        if layer not in shapes or layer in layers:
            raise StartupError(
                f"it changes {name}, which cannot be adapted here: only this model's linear layers "
                "can, apart from its head, embeddings and experts"
            )
        if (shape := (len(up), down.shape[1])) != shapes[layer]:
            raise StartupError(f"it is for a {name} of {shape}, but the model's is {shapes[layer]}")
        up = up * scales[name]
        if not (down.isfinite().all() and up.isfinite().all()):
            raise StartupError(f"its {name} holds values that are not numbers")
        layers[layer] = LowRank(layer, down.numpy(), up.numpy())
    if not layers:
        raise StartupError("it changes none of the model's layers")
    # Training on text alone leaves a tower's updates at zero, though all its layers are targets.
    in_tower = any(layers[layer].up.any() for layer in layers.keys() & model.tower.keys())
    return PeftAdapter(tuple(layers.values()), in_tower, idle)


def _check_settings(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        if value and name in {*_UNSERVED, *_ONLY} and value not in _ONLY.get(name, ()):
            title = "DoRA (use_dora)" if name == "use_dora" else name
            raise StartupError(f"{title} is {json.dumps(value)[:80]}, which is not supported")
    if unknown := [name for name, value in settings.items() if value and name not in _KNOWN]:
        logger.warning("An adapter's config has keys that are ignored: %.300a", unknown)


def _pairs(tensors: dict[str, torch.Tensor]) -> Iterator[tuple[str, tuple[torch.Tensor, ...]]]:
    halves: dict[str, dict[str, torch.Tensor]] = {}
    for name, tensor in tensors.items():
        if not ((found := _TENSOR.fullmatch(name)) and tensor.ndim == 2):
            raise StartupError(
                f"its tensor {name} is not supported: only linear layers' A and B are"
            )
        halves.setdefault(found[1], {})[found[2]] = tensor.float()
    for name, half in halves.items():
        if len(half) < 2 or len(half["A"]) != half["B"].shape[1]:
            raise StartupError(f"its {name} lacks a lora_A and a lora_B of one rank")
        yield name, (half["A"], half["B"])


def _scale(settings: dict[str, Any], name: str, stored_rank: int) -> float:
    def for_layer(patterns: str, usual: str) -> Any:
        given = (settings.get(patterns) or {}).items()
        matching = (value for key, value in given if re.match(rf"(.*\.)?({key})$", name))
        return next(matching, settings.get(usual, 8))

    if not _is_target(settings.get("target_modules"), name):
        raise StartupError(f"it has tensors for {name}, which its target_modules leave out")
    if (rank := for_layer("rank_pattern", "r")) != stored_rank:
        raise StartupError(f"its {name} has rank {stored_rank}, but its config says {rank}")
    alpha = for_layer("alpha_pattern", "lora_alpha")
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _is_target(targets: str | list[str] | None, name: str) -> bool:
    if isinstance(targets, str):
        return targets == "all-linear" or re.fullmatch(targets, name) is not None
    return not targets or any(f".{name}".endswith(f".{target}") for target in targets)
