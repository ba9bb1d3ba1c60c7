"""Nemotron-H: each layer is Mamba-2, attention without positions, an MLP or experts."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F

from dynamo_mm.kernels import AttentionBatch, Norm
from dynamo_mm.models.config import Json, ModelConfig, require
from dynamo_mm.models.interface import ModelShape
from dynamo_mm.models.layers import experts
from dynamo_mm.models.layers.mamba import Mamba2, MambaConfig, plan_runs
from dynamo_mm.models.loading.weights import Weights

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
    """A text config for `read_text_config`, whose layers are those that have KV."""
    text = DEFAULTS | given
    for name, value in _FIXED.items():
        require(f"text {name}", text[name], value)
    names = text.get("layers_block_type") or text.get("layer_types") or ()
    kinds = [_KINDS.get(name, name) for name in names] or [*text.get("hybrid_override_pattern", "")]
    for kind in kinds:
        require("layer type", kind, _MAMBA, _ATTENTION, _MLP, _EXPERTS)
    require("mix of Mamba and attention layers", {_MAMBA, _ATTENTION} <= set(kinds), True)
    return text | {
        "model_type": "llama",
        "layer_kinds": kinds,
        "layer_types": None,
        "num_hidden_layers": kinds.count(_ATTENTION),
        "rms_norm_eps": text["layer_norm_epsilon"],
    }


def reshape(config: ModelConfig, shape: ModelShape) -> ModelShape:
    text = config.top["text_config"]
    values = text["layer_kinds"].count(_MAMBA) * sum(_mamba_config(text).state_parts)
    return replace(shape, state_bytes=values * torch.float32.itemsize, capturable=False)


def _mamba_config(text: Json) -> MambaConfig:
    # transformers writes infinity as {"__float__": "Infinity"}.
    low, high = (
        float(limit["__float__"] if isinstance(limit, dict) else limit)
        for limit in text["time_step_limit"]
    )
    return MambaConfig(
        heads=text["mamba_num_heads"],
        head_dim=text["mamba_head_dim"],
        groups=text["n_groups"],
        state_size=text["ssm_state_size"],
        conv_kernel=text["conv_kernel"],
        conv_bias=text["use_conv_bias"],
        bias=text["use_bias"],
        step_limits=(low, high),
    )


class SquaredReluMlp:
    def __init__(
        self, names: tuple[str, str], widths: tuple[int, ...], norm: Norm | None, weights: Weights
    ) -> None:
        (up, down), (inputs, inner, outputs) = names, widths
        self._up = weights.linear({up: inner}, inputs, bias=False, norm=norm)
        self._down = weights.linear({down: outputs}, inner, bias=False)

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        return self._down(self._up(x).relu_().square_(), residual)


def _load_mlp(
    name: str, hidden: int, inner: int, weights: Weights, norm: Norm | None = None
) -> SquaredReluMlp:
    names = f"{name}.up_proj", f"{name}.down_proj"
    return SquaredReluMlp(names, (hidden, inner, hidden), norm, weights)


class _Attention:
    def __init__(self, name: str, config: ModelConfig, norm: Norm, weights: Weights) -> None:
        text = config.text
        heads, kv_heads, width = text.num_attention_heads, text.num_key_value_heads, text.head_dim
        counts = {"q": heads, "k": kv_heads, "v": kv_heads}
        outputs = {f"{name}.{part}_proj": count * width for part, count in counts.items()}
        self._qkv = weights.linear(outputs, text.hidden_size, bias=False, norm=norm)
        self._attend = weights.attention(heads, kv_heads, width, width**-0.5)
        self._out = weights.linear({f"{name}.o_proj": text.hidden_size}, heads * width, bias=False)

    def __call__(
        self, x: torch.Tensor, kv: torch.Tensor, layer: int, batch: AttentionBatch
    ) -> torch.Tensor:
        return self._out(self._attend(self._qkv(x), None, kv, layer, batch), x)


class _Experts:
    def __init__(self, name: str, text: Json, norm: Norm, weights: Weights) -> None:
        self._text = text
        self._norm = norm
        self._kernels = weights.kernels
        hidden, count, exact = text["hidden_size"], text["n_routed_experts"], torch.float32
        self._router = weights.tensor(f"{name}.gate.weight", count, hidden, dtype=exact)
        self._favour = weights.tensor(f"{name}.gate.e_score_correction_bias", count, dtype=exact)
        inner, shared = text["moe_intermediate_size"], text["moe_shared_expert_intermediate_size"]
        self._shared = _load_mlp(f"{name}.shared_experts", hidden, shared, weights)
        self._experts = {
            number: _load_mlp(f"{name}.experts.{number}", hidden, inner, weights)
            for number in range(count)
        }

    def __call__(self, x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        text, x = self._text, self._kernels.norm(x, self._norm)
        scores = F.linear(x.float(), self._router).sigmoid_()
        choices = (scores + self._favour).topk(text["num_experts_per_tok"]).indices
        scores = scores.gather(1, choices)
        if text["norm_topk_prob"]:
            scores /= scores.sum(1, keepdim=True) + 1e-20
        routed = experts.mix(self._experts, x, choices, scores * text["routed_scaling_factor"])
        return self._shared(x, routed.add_(residual))


class NemotronHDecoder:
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        text = config.top["text_config"]
        hidden, vocabulary, eps = text["hidden_size"], text["vocab_size"], text["rms_norm_eps"]
        mamba = _mamba_config(text)
        self._kv_layers = config.text.num_hidden_layers
        self._state_values = sum(mamba.state_parts)
        self._embed = weights.embedding("backbone.embeddings", vocabulary, hidden)
        self._layers: list[Mamba2 | _Attention | _Experts | SquaredReluMlp] = []
        for index, kind in enumerate(text["layer_kinds"]):
            norm = weights.norm(f"backbone.layers.{index}.norm", hidden, eps)
            name = f"backbone.layers.{index}.mixer"
            if kind == _MAMBA:
                self._layers.append(Mamba2(name, mamba, norm, weights))
            elif kind == _ATTENTION:
                self._layers.append(_Attention(name, config, norm, weights))
            elif kind == _EXPERTS:
                self._layers.append(_Experts(name, text, norm, weights))
            else:
                inner = text["intermediate_size"]
                self._layers.append(_load_mlp(name, hidden, inner, weights, norm))
        norm = weights.norm("backbone.norm_f", hidden, eps)
        self._head = weights.linear({"lm_head": vocabulary}, hidden, bias=False, norm=norm)

    def __call__(
        self,
        token_ids: torch.Tensor,
        positions: torch.Tensor,
        media: tuple[torch.Tensor, torch.Tensor] | None,
        kv: torch.Tensor,
        batch: AttentionBatch,
        logit_rows: torch.Tensor,
    ) -> torch.Tensor:
        x = self._embed(token_ids)
        if media is not None:
            x[media[0]] = media[1].to(x)
        spare = kv[:, self._kv_layers :].view(len(kv), -1).view(torch.float32)
        states, kv_layers = iter(spare.split(self._state_values, 1)), iter(range(self._kv_layers))
        plan = plan_runs(batch)
        for layer in self._layers:
            if isinstance(layer, Mamba2):
                x = layer(x, next(states), plan)
            elif isinstance(layer, _Attention):
                x = layer(x, kv, next(kv_layers), batch)
            else:
                x = layer(x, x)
        return self._head.logits(x[logit_rows])
