"""Mistral 3 and Pixtral, and the Ministral 3 decoder that some of them have."""

from dataclasses import replace
from functools import partial

import torch

from dynamo_mm.errors import StartupError
from dynamo_mm.models import llama
from dynamo_mm.models.config import TEXT_DEFAULTS, Json, ModelConfig
from dynamo_mm.models.families import llava, pixtral
from dynamo_mm.models.family import Family
from dynamo_mm.models.layers.attention import Attention
from dynamo_mm.models.layers.decoder import DecoderSpec

_SCALING = ("llama_4_scaling_beta", "original_max_position_embeddings")
MINISTRAL3_DEFAULTS: Json = TEXT_DEFAULTS["mistral"] | {
    "vocab_size": 131072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "llama_4_scaling_beta": 0.1,
        "original_max_position_embeddings": 16384,
    },
}


def _is_pixtral(config: Json) -> bool:
    """Its config says that it is LLaVA, and only its tower tells them apart."""
    tower = config.get("vision_config") or {}
    return (config["model_type"], tower.get("model_type")) == ("llava", "pixtral")


def describe(config: ModelConfig) -> DecoderSpec:
    text = config.text
    if text.kind != "ministral3":
        return llama.describe(config)
    if missing := [key for key in _SCALING if text.rope.get(key) is None]:
        raise StartupError(f"the model's rope_parameters have no {missing[0]}")
    scale = partial(_query_scale, *(text.rope[key] for key in _SCALING))
    plain = llama.describe(replace(config, text=replace(text, kind="mistral")))
    layers = []
    for layer in plain.layers:
        assert isinstance(layer.mixer, Attention)
        layers.append(replace(layer, mixer=replace(layer.mixer, query_scale=scale)))
    return replace(plain, layers=layers)


def _query_scale(beta: float, original_context: int, positions: torch.Tensor) -> torch.Tensor:
    return 1 + beta * torch.log1p(positions // original_context)


_family = partial(
    Family,
    text_defaults={**TEXT_DEFAULTS, "ministral3": MINISTRAL3_DEFAULTS},
    decoder=describe,
)
_with_tower = partial(
    _family,
    modalities=("image",),
    adapter=pixtral.PixtralAdapter,
    vision_defaults=pixtral.VISION_DEFAULTS,
)
FAMILIES = {
    "ministral3": _family("Ministral3ForCausalLM", "ministral3"),
    "mistral3": _with_tower(
        "Mistral3ForConditionalGeneration",
        "mistral",
        tower=pixtral.MergingTower,
        defaults={
            "vision_feature_layer": -1,
            "projector_hidden_act": "gelu",
            "multimodal_projector_bias": False,
            "spatial_merge_size": 2,
            "tie_word_embeddings": True,
        },
    ),
    "pixtral": _with_tower(
        "LlavaForConditionalGeneration",
        "llama",
        tower=pixtral.PixtralTower,
        defaults=llava.LLAVA.defaults,
        claims=_is_pixtral,
    ),
}
