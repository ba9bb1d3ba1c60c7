"""Qwen3.5: gated delta-nets between layers of gated attention, and Qwen3-VL's tower and prompts."""

from dataclasses import replace
from functools import partial

from dynamo_mm.kernels import Routing
from dynamo_mm.kernels.delta import DeltaShape
from dynamo_mm.models import llama
from dynamo_mm.models.config import Json, ModelConfig, TextConfig, require
from dynamo_mm.models.families import qwen_vl
from dynamo_mm.models.family import Family
from dynamo_mm.models.layers.decoder import DecoderSpec
from dynamo_mm.models.layers.delta_net import DELTA_SPLITS, DeltaNet, separate_projections
from dynamo_mm.models.layers.experts import Experts
from dynamo_mm.models.layers.mlp import Mlp
from dynamo_mm.models.layers.predictor import PredictorSpec
from dynamo_mm.models.layers.rotary import Rope
from dynamo_mm.models.layers.specs import LayerSpec, NormSpec
from dynamo_mm.models.loading.sharding import LLAMA_SPLITS

_LINEAR = "linear_attention"
_MROPE_SECTIONS = (11, 11, 10)
_DENSE: Json = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_MOE = _DENSE | {
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
TEXT_DEFAULTS = {"qwen3_5": _DENSE, "qwen3_5_moe": _MOE}


def describe(config: ModelConfig) -> DecoderSpec:
    text, settings = config.text, config.text.settings
    require("hidden_act", settings.get("hidden_act", "silu"), "silu")
    require("attn_output_gate", settings.get("attn_output_gate", True), True)
    rope = Rope.read(text.rope, text.head_dim, config.directory)
    if config.vision:  # without media, the three axes are always equal
        sections = tuple(text.rope.get("mrope_section", _MROPE_SECTIONS))
        require("count of mrope_section", len(sections), 3)
        rope = replace(rope, sections=sections, interleaved=True)
    delta = _delta_shape(settings)
    return DecoderSpec(
        text.vocab_size,
        text.hidden_size,
        [
            _layer(f"layers.{index}", text, delta if kind == _LINEAR else rope)
            for index, kind in enumerate(_layer_types(text))
        ],
        NormSpec("norm", text.rms_norm_eps, offset=1.0),
        tied=text.tied,
        splits={**LLAMA_SPLITS, **DELTA_SPLITS},
        wrap_source=partial(separate_projections, delta),
    )


def _predictor(config: ModelConfig) -> PredictorSpec:
    main, eps = describe(config), config.text.rms_norm_eps
    rope = next(layer.rope for layer in main.layers if layer.rope)
    token_norm, state_norm, final_norm = (
        NormSpec(f"mtp.{name}", eps, offset=1.0)
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    )
    layer = _layer("mtp.layers.0", config.text, rope)
    return PredictorSpec(main, layer, token_norm, state_norm, "mtp.fc", final_norm)


def _layer_types(text: TextConfig) -> list[str]:
    count, interval = text.num_hidden_layers, text.settings.get("full_attention_interval", 4)
    usual = [_LINEAR if (index + 1) % interval else llama.FULL for index in range(count)]
    return llama.layer_types(text, usual, _LINEAR, llama.FULL)


def _delta_shape(settings: Json) -> DeltaShape:
    key_heads = settings["linear_num_key_heads"]
    sharing, left_over = divmod(settings["linear_num_value_heads"], key_heads)
    require("linear_num_value_heads, modulo its key heads,", left_over, 0)
    dims = (settings[f"linear_{part}_dim"] for part in ("key_head", "value_head", "conv_kernel"))
    return DeltaShape(key_heads, sharing, *dims)


def _layer(name: str, text: TextConfig, mixing: DeltaShape | Rope) -> LayerSpec:
    eps, ffn = text.rms_norm_eps, _ffn(f"{name}.mlp", text)
    norms = llama.usual_norms(name, eps, offset=1.0)
    if isinstance(mixing, DeltaShape):
        return LayerSpec(DeltaNet(f"{name}.linear_attn", mixing, eps), ffn, norms)
    q_norm, k_norm = (NormSpec(f"{name}.self_attn.{part}_norm", eps, offset=1.0) for part in "qk")
    attention = llama.self_attention(name, text, q_norm=q_norm, k_norm=k_norm, gated=True)
    return LayerSpec(attention, ffn, norms, mixing)


def _ffn(name: str, text: TextConfig) -> Mlp | Experts:
    if not text.kind.endswith("_moe"):
        return Mlp(name, text.intermediate_size)
    settings = text.settings
    return Experts(
        name,
        settings["moe_intermediate_size"],
        Routing(settings["num_experts"], settings["num_experts_per_tok"], normalized=True),
        shared_gate="shared_expert_gate",
        shared=Mlp(f"{name}.shared_expert", settings["shared_expert_intermediate_size"]),
    )


def _without_deep_inputs(config: Json) -> Json:
    vision = (config.get("vision_config") or {}) | {"deepstack_visual_indexes": ()}
    return config | {"vision_config": vision}


def _without_tower(config: Json) -> Json:
    return config | {"vision_config": None}


def _families(kind: str, prefix: str) -> dict[str, Family]:
    text_only = Family(
        f"{prefix}ForCausalLM",
        kind,
        text_defaults=TEXT_DEFAULTS,
        decoder=describe,
        predictor=_predictor,
        respell=_without_tower,
    )
    with_tower = replace(
        qwen_vl.QWEN3_VL,
        architecture=f"{prefix}ForConditionalGeneration",
        text_type=kind,
        vision_defaults=qwen_vl.QWEN3_VL.vision_defaults | {"deepstack_visual_indexes": ()},
        text_defaults=TEXT_DEFAULTS,
        decoder=describe,
        predictor=_predictor,
        respell=_without_deep_inputs,
    )
    return {kind: with_tower, f"{kind}_text": text_only}


FAMILIES = _families("qwen3_5", "Qwen3_5") | _families("qwen3_5_moe", "Qwen3_5Moe")
