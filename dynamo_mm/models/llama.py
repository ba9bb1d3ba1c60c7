"""The text decoders of the Llama, Mistral and Qwen lines, which is every family's default."""

from dataclasses import replace
from typing import Any

from dynamo_mm.kernels import Reach, Routing
from dynamo_mm.models.config import Json, ModelConfig, TextConfig, require
from dynamo_mm.models.layers.attention import Attention
from dynamo_mm.models.layers.decoder import DecoderSpec
from dynamo_mm.models.layers.experts import Experts
from dynamo_mm.models.layers.mlp import Mlp
from dynamo_mm.models.layers.rotary import Rope
from dynamo_mm.models.layers.specs import LayerSpec, Norms, NormSpec

FULL, SLIDING = "full_attention", "sliding_attention"
QKV = ("q_proj", "k_proj", "v_proj")
_MROPE_SECTIONS = dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "paddleocr_vl"), (16, 24, 24))
_MROPE_SECTIONS |= {"glm_ocr": (8, 12, 12)}
_MROPE_SECTIONS |= dict.fromkeys(("qwen3_vl", "qwen3_vl_moe"), (24, 20, 20))


def describe(config: ModelConfig) -> DecoderSpec:
    text = config.text
    require("hidden_act", text.settings.get("hidden_act", "silu"), "silu")
    rope, windows = read_rope(config), _windows(text)
    return DecoderSpec(
        text.vocab_size,
        text.hidden_size,
        [_layer(index, text, rope, window) for index, window in enumerate(windows)],
        NormSpec("norm", text.rms_norm_eps),
        tied=text.tied,
        deep_inputs=len(config.vision.get("deepstack_visual_indexes", ())),
    )


def read_rope(config: ModelConfig) -> Rope:
    text = config.text
    # These models turn the whole head whatever their config says, or fail.
    require("partial_rotary_factor", text.rope.get("partial_rotary_factor") or 1, 1)
    rope = Rope.read(text.rope, text.head_dim, config.directory)
    if text.kind not in _MROPE_SECTIONS:
        return rope
    sections = tuple(text.rope.get("mrope_section", _MROPE_SECTIONS[text.kind]))
    require("mrope_section total", sum(sections), rope.width // 2)
    return replace(rope, sections=sections, interleaved=text.kind.startswith("qwen3"))


def _windows(text: TextConfig) -> list[int]:
    """For each layer, how many tokens it sees, or 0 for all."""
    settings, count = text.settings, text.num_hidden_layers
    window = settings.get("sliding_window", 4096) or 0
    by_layer = text.kind in ("qwen2", "qwen3", "qwen2_vl", "qwen2_5_vl")
    is_optional = by_layer or text.kind == "qwen3_moe"
    if not (text.kind == "mistral" or (is_optional and settings.get("use_sliding_window"))):
        window = 0
    first = settings.get("max_window_layers", 80 if text.kind.endswith("_vl") else 28)
    usual = [SLIDING if window and (n >= first or not by_layer) else FULL for n in range(count)]
    kinds = layer_types(text, usual, *((FULL, SLIDING) if window and by_layer else usual[:1]))
    return [window * (kind == SLIDING and window < text.max_position_embeddings) for kind in kinds]


def _layer(index: int, text: TextConfig, rope: Rope, window: int) -> LayerSpec:
    name, settings, eps = f"layers.{index}", text.settings, text.rms_norm_eps
    q_norm, k_norm = (
        NormSpec(f"{name}.self_attn.{part}_norm", eps) if text.kind.startswith("qwen3") else None
        for part in "qk"
    )
    attention = self_attention(name, text, reach=Reach(window), q_norm=q_norm, k_norm=k_norm)
    if text.kind.startswith("qwen2") or text.kind == "mistral":  # they ignore attention_bias
        attention = replace(attention, biased=() if text.kind == "mistral" else QKV)
    mlp_bias = text.kind == "llama" and bool(settings.get("mlp_bias"))
    dense = Mlp(f"{name}.mlp", text.intermediate_size, bias=mlp_bias)
    experts = _experts(index, text.kind, settings) if text.kind.endswith("_moe") else None
    return LayerSpec(attention, experts or dense, usual_norms(name, eps), rope)


def layer_types(text: TextConfig, usual: list[str], *allowed: str) -> list[str]:
    kinds = text.settings.get("layer_types") or usual
    for kind in kinds:
        require("layer type", kind, *allowed)
    require("count of layer_types", len(kinds), text.num_hidden_layers)
    return kinds


def self_attention(layer: str, text: TextConfig, **options: Any) -> Attention:
    heads = text.num_attention_heads, text.num_key_value_heads, text.head_dim
    biased = (*QKV, "o_proj") if text.settings.get("attention_bias") else ()
    return Attention(f"{layer}.self_attn", *heads, biased=biased, **options)


def usual_norms(layer: str, eps: float, offset: float = 0.0) -> Norms:
    places = ("input", "post_attention")
    return Norms(*(NormSpec(f"{layer}.{place}_layernorm", eps, offset=offset) for place in places))


def _experts(index: int, kind: str, settings: Json) -> Experts | None:
    count = settings.get("num_local_experts", settings["num_experts"])
    is_dense = index in (settings.get("mlp_only_layers") or ())
    if is_dense or not count or (index + 1) % settings["decoder_sparse_step"]:
        return None
    normalized = kind == "qwen3_vl_moe" or settings["norm_topk_prob"]
    routing = Routing(count, settings["num_experts_per_tok"], normalized=normalized)
    return Experts(f"layers.{index}.mlp", settings["moe_intermediate_size"], routing)
