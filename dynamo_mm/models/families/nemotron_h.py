"""Nemotron-H: each layer is Mamba-2, attention without positions, an MLP or experts."""

import math

from dynamo_mm.kernels import Routing
from dynamo_mm.kernels.mamba import MambaShape
from dynamo_mm.models.config import Json, ModelConfig, TextConfig, require
from dynamo_mm.models.layers.attention import Attention
from dynamo_mm.models.layers.decoder import DecoderSpec
from dynamo_mm.models.layers.experts import Experts
from dynamo_mm.models.layers.mamba import Mamba
from dynamo_mm.models.layers.mlp import Mlp
from dynamo_mm.models.layers.specs import LayerSpec, Norms, NormSpec
from dynamo_mm.models.loading.sharding import LLAMA_SPLITS, Split

_MAMBA, _ATTENTION, _MLP, _EXPERTS = "M*-E"
_KINDS = {
    **dict.fromkeys(("linear_attention", "mamba"), _MAMBA),
    **dict.fromkeys(("full_attention", "attention"), _ATTENTION),
    "mlp": _MLP,
    "moe": _EXPERTS,
}
# Every published checkpoint has these values, and no other is computed.
_FIXED: Json = {
    "model_type": "nemotron_h",
    "mlp_hidden_act": "relu2",
    "mamba_hidden_act": "silu",
    "mlp_bias": False,
    "sliding_window": None,
    "tie_word_embeddings": False,
    "moe_latent_size": None,
    "n_group": 1,
}
DEFAULTS: Json = _FIXED | {
    "vocab_size": 131072,
    "hidden_size": 4096,
    "intermediate_size": 21504,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "layer_norm_epsilon": 1e-5,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "ssm_state_size": 128,
    "conv_kernel": 4,
    "use_conv_bias": True,
    "use_bias": False,
    "time_step_limit": (0.0, math.inf),
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 7688,
    "moe_shared_expert_intermediate_size": 7688,
    "routed_scaling_factor": 1.0,
    "norm_topk_prob": True,
    "num_nextn_predict_layers": 0,
}


def respell(given: Json) -> Json:
    """A text config for `read_text_config`."""
    text = DEFAULTS | given
    for name, value in _FIXED.items():
        require(f"text {name}", text[name], value)
    names = text.get("layers_block_type") or text.get("layer_types") or ()
    kinds = [_KINDS.get(name, name) for name in names] or [*text.get("hybrid_override_pattern", "")]
    for kind in kinds:
        require("layer type", kind, _MAMBA, _ATTENTION, _MLP, _EXPERTS)
    require("mix of Mamba and attention layers", {_MAMBA, _ATTENTION} <= set(kinds), True)
    return text | {
        "layer_kinds": kinds,
        "num_hidden_layers": len(kinds),
        "rms_norm_eps": text["layer_norm_epsilon"],
    }


def describe(config: ModelConfig) -> DecoderSpec:
    text = config.text
    return DecoderSpec(
        text.vocab_size,
        text.hidden_size,
        [_layer(index, text) for index in range(text.num_hidden_layers)],
        NormSpec("backbone.norm_f", text.rms_norm_eps),
        embedding="backbone.embeddings",
        splits={**LLAMA_SPLITS, "embeddings": Split.VOCABULARY},
    )


def _layer(index: int, text: TextConfig) -> LayerSpec:
    name, kind = f"backbone.layers.{index}.mixer", text.settings["layer_kinds"][index]
    norm = NormSpec(f"backbone.layers.{index}.norm", text.rms_norm_eps)
    if kind == _MAMBA:
        return LayerSpec(_mamba(name, text.settings), None, Norms(mixer=norm))
    if kind == _ATTENTION:
        heads = text.num_attention_heads, text.num_key_value_heads, text.head_dim
        return LayerSpec(Attention(name, *heads), None, Norms(mixer=norm))
    if kind == _EXPERTS:
        return LayerSpec(None, _experts(name, text.settings), Norms(ffn=norm))
    return LayerSpec(None, Mlp(name, text.intermediate_size, "relu2"), Norms(ffn=norm))


def _mamba(name: str, text: Json) -> Mamba:
    # transformers writes infinity as {"__float__": "Infinity"}.
    low, high = (
        float(limit["__float__"] if isinstance(limit, dict) else limit)
        for limit in text["time_step_limit"]
    )
    sizes = "mamba_num_heads", "mamba_head_dim", "n_groups", "ssm_state_size", "conv_kernel"
    return Mamba(
        name,
        MambaShape(*(text[size] for size in sizes)),
        conv_bias=text["use_conv_bias"],
        bias=text["use_bias"],
        step_limits=(low, high),
        eps=text["rms_norm_eps"],
    )


def _experts(name: str, text: Json) -> Experts:
    counts = text["n_routed_experts"], text["num_experts_per_tok"]
    return Experts(
        name,
        text["moe_intermediate_size"],
        Routing(*counts, "sigmoid", text["norm_topk_prob"], text["routed_scaling_factor"]),
        "relu2",
        favour="gate.e_score_correction_bias",
        shared=Mlp(f"{name}.shared_experts", text["moe_shared_expert_intermediate_size"], "relu2"),
    )
