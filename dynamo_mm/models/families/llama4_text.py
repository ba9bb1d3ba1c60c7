"""Llama 4's decoder: experts, attention within chunks, and layers without positions."""

from functools import partial

import torch

from dynamo_mm.kernels import Reach, Routing
from dynamo_mm.models import llama
from dynamo_mm.models.config import Json, ModelConfig, TextConfig, require
from dynamo_mm.models.layers.decoder import DecoderSpec
from dynamo_mm.models.layers.experts import Experts
from dynamo_mm.models.layers.mlp import Mlp
from dynamo_mm.models.layers.rotary import Rope
from dynamo_mm.models.layers.specs import LayerSpec, NormSpec
from dynamo_mm.models.loading.views import PairedRotary

_CHUNKED = "chunked_attention"
DEFAULTS: Json = {
    "vocab_size": 202048,
    "hidden_size": 5120,
    "intermediate_size": 8192,
    "intermediate_size_mlp": 16384,
    "num_hidden_layers": 48,
    "num_attention_heads": 40,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "num_experts_per_tok": 1,
    "num_local_experts": 16,
    "interleave_moe_layer_step": 1,
    "use_qk_norm": True,
    "no_rope_layer_interval": 4,
    "attention_chunk_size": 8192,
    "attn_temperature_tuning": True,
    "floor_scale": 8192,
    "attn_scale": 0.1,
}


def describe(config: ModelConfig) -> DecoderSpec:
    text, rope = config.text, llama.read_rope(config)
    require("hidden_act", text.settings.get("hidden_act", "silu"), "silu")
    # Yarn scales as it rotates, and the kernels normalize before they rotate, not after.
    require("rope_type", rope.kind, "default", "linear", "llama3")
    return DecoderSpec(
        text.vocab_size,
        text.hidden_size,
        [_layer(index, text, rope) for index in range(text.num_hidden_layers)],
        NormSpec("norm", text.rms_norm_eps),
        wrap_source=partial(PairedRotary, head_dim=text.head_dim),
    )


def _layer(index: int, text: TextConfig, rope: Rope) -> LayerSpec:
    name, settings, eps = f"layers.{index}", text.settings, text.rms_norm_eps
    # Despite its name, no_rope_layers is true where a layer has positions.
    given = settings.get("no_rope_layers")
    rotates = given[index] if given else (index + 1) % settings["no_rope_layer_interval"]
    chunk = settings["attention_chunk_size"] or 0
    usual = _CHUNKED if rotates and chunk else llama.FULL
    kind = settings["layer_types"][index] if settings.get("layer_types") else usual
    require("layer type", kind, _CHUNKED, llama.FULL)
    unit = NormSpec(None, eps) if rotates and settings["use_qk_norm"] else None
    is_tuned = settings["attn_temperature_tuning"] and not rotates
    attention = llama.self_attention(
        name,
        text,
        reach=Reach(chunk=chunk * (kind == _CHUNKED)),
        q_norm=unit,
        k_norm=unit,
        query_scale=partial(_sharpness, settings) if is_tuned else None,
    )
    ffn = _feed_forward(index, settings)
    return LayerSpec(attention, ffn, llama.usual_norms(name, eps), rope if rotates else None)


def _sharpness(settings: Json, positions: torch.Tensor) -> torch.Tensor:
    return 1 + ((positions + 1) // settings["floor_scale"]).log1p() * settings["attn_scale"]


def _feed_forward(index: int, settings: Json) -> Experts | Mlp:
    name, inner = f"layers.{index}.feed_forward", settings["intermediate_size"]
    given, step = settings.get("moe_layers"), settings["interleave_moe_layer_step"]
    if (index + 1) % step if given is None else index not in given:
        return Mlp(name, settings["intermediate_size_mlp"])
    counts = settings["num_local_experts"], settings["num_experts_per_tok"]
    routing = Routing(*counts, "sigmoid", normalized=False, scales_inputs=True)
    shared = Mlp(f"{name}.shared_expert", inner)
    return Experts(name, inner, routing, router="router", shared=shared)
