"""Llama 4's decoder: experts, attention within chunks, and layers without positions."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from dynamo_mm.kernels import AttentionBatch, Linear, Norm, PagedAttention, Weight
from dynamo_mm.models.config import Json, ModelConfig, require
from dynamo_mm.models.interface import ModelShape
from dynamo_mm.models.layers import experts
from dynamo_mm.models.layers.rotary import TextRotary
from dynamo_mm.models.loading.checkpoint import Cut, TensorSource
from dynamo_mm.models.loading.sharding import LLAMA_SPLITS
from dynamo_mm.models.loading.weights import Weights
from dynamo_mm.models.spans import within_spans

_CHUNKED, _FULL = "chunked_attention", "full_attention"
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


def respell(top: Json) -> Json:
    text: Json = DEFAULTS | {"rope_theta": 5e5} | (top.get("text_config") or {})
    numbers = range(1, text["num_hidden_layers"] + 1)
    # Despite its name, no_rope_layers is true where a layer has positions.
    rotates = text.get("no_rope_layers") or [n % text["no_rope_layer_interval"] for n in numbers]
    usual = [_CHUNKED if on and text["attention_chunk_size"] else _FULL for on in rotates]
    kinds = text.get("layer_types") or usual
    for kind in kinds:
        require("layer type", kind, _CHUNKED, _FULL)
    if text.get("moe_layers") is None:
        text["moe_layers"] = [n - 1 for n in numbers if n % text["interleave_moe_layer_step"] == 0]
    text |= {"model_type": "llama", "layer_types": None, "layer_kinds": kinds, "rotates": rotates}
    return top | {"text_config": text}


def reshape(config: ModelConfig, shape: ModelShape) -> ModelShape:
    return replace(shape, capturable=False)


class PairedRotary(TensorSource):
    """Llama 4 rotates neighbouring channels of a head, and the kernels rotate its two halves.

    Reordering the channels of both queries and keys leaves their products as they were.
    """

    def __init__(self, source: TensorSource, head_dim: int) -> None:
        self._source = source
        self._pairs = head_dim // 2

    def __contains__(self, name: str) -> bool:
        return name in self._source

    def read(self, name: str, out: torch.Tensor, cut: Cut | None = None) -> None:
        self._source.read(name, out, cut)
        if (".q_proj." in name or ".k_proj." in name) and not out.is_meta:
            out.copy_(self._reordered(out))

    def packed(self, layer: str, outputs: int, inputs: int, *, dry: bool) -> Weight | None:
        weight = self._source.packed(layer, outputs, inputs, dry=dry)
        if weight and layer.endswith((".q_proj", ".k_proj")):
            return weight.take_outputs(self._reordered(torch.arange(outputs)))
        return weight

    def digest(self) -> bytes:
        return self._source.digest()

    def _reordered(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.unflatten(0, (-1, self._pairs, 2)).transpose(1, 2).flatten(0, 2)


@dataclass(frozen=True)
class _Mlp:
    gate_up: Linear
    down: Linear

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        return self.down(self.gate_up(x), residual)


def _load_mlp(name: str, hidden: int, inner: int, norm: Norm | None, weights: Weights) -> _Mlp:
    both = {f"{name}.gate_proj": inner, f"{name}.up_proj": inner}
    return _Mlp(
        weights.linear(both, hidden, bias=False, activation="swiglu", norm=norm),
        weights.linear({f"{name}.down_proj": hidden}, inner, bias=False),
    )


class _Experts:
    """Ranks divide the routed experts among them whole."""

    def __init__(self, name: str, text: Json, norm: Norm, weights: Weights) -> None:
        kernels = self._kernels = weights.kernels
        self._norm = norm
        self._chosen = text["num_experts_per_tok"]
        self._total = weights.total()
        hidden, inner = text["hidden_size"], text["intermediate_size"]
        count = text["num_local_experts"]
        router = weights.tensor(f"{name}.router.weight", count, hidden)
        self._router = kernels.linear(router)
        self._shared = _load_mlp(f"{name}.shared_expert", hidden, inner, None, weights)

        def stacked(
            part: str, number: int, inputs: int, outputs: int, activation: str | None = None
        ) -> Linear:
            """One tensor holds all experts' matrices, each as [inputs, outputs]."""
            out = torch.empty(1, outputs, inputs, dtype=kernels.dtype, device=kernels.device)
            cut = Cut(0, range(number, number + 1), count)
            weights.source.read(f"{name}.experts.{part}", out.transpose(1, 2), cut)
            layer = f"{name}.experts.{number}.{part}"
            return weights.layer(layer, Weight.of(out[0]), activation=activation)

        def expert(number: int) -> _Mlp:
            # Quantizers store each expert as linear layers of its own.
            if f"{name}.experts.{number}.down_proj.weight" in weights.source:
                return _load_mlp(f"{name}.experts.{number}", hidden, inner, None, weights)
            gate_up = stacked("gate_up_proj", number, hidden, 2 * inner, "swiglu")
            return _Mlp(gate_up, stacked("down_proj", number, inner, hidden))

        self._experts = {number: expert(number) for number in weights.share(count)}

    def __call__(self, x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        x = self._kernels.norm(x, self._norm)
        scores, choices = self._router.logits(x).topk(self._chosen)
        routed = experts.mix(self._experts, x, choices, scores.sigmoid(), scale_inputs=True)
        return self._shared(x, self._total(routed).add_(residual))


class _Layer(NamedTuple):
    rotates: bool
    chunked: bool
    qkv: Linear
    attend: PagedAttention
    output: Linear
    feed_forward: _Mlp | _Experts


class Llama4Decoder:
    splits = LLAMA_SPLITS

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        text, self._settings = config.text, config.top["text_config"]
        # Yarn scales as it rotates, and the kernels normalize before they rotate, not after.
        require("rope_type", text.rope_type, "default", "linear", "llama3")
        weights.source = PairedRotary(weights.source, text.head_dim)
        self._rotary = TextRotary(config, weights.kernels.device)
        hidden, vocabulary = text.hidden_size, text.vocab_size
        self._embed = weights.embedding("embed_tokens", vocabulary, hidden)
        self._layers = [_load_layer(n, config, weights) for n in range(text.num_hidden_layers)]
        norm = weights.norm("norm", hidden, text.rms_norm_eps)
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
        settings = self._settings
        x = self._embed(token_ids)
        if media is not None:
            x[media[0]] = media[1].to(x)
        rotary, chunk = self._rotary(positions), settings["attention_chunk_size"]
        chunks = within_spans(batch, chunk) if chunk else batch
        sharpness = ((positions.T + 1) // settings["floor_scale"]).log1p() * settings["attn_scale"]
        for index, (rotates, chunked, qkv, attend, output, feed_forward) in enumerate(self._layers):
            y = qkv(x)
            if not rotates and settings["attn_temperature_tuning"]:
                y[:, : attend.heads * attend.head_dim] *= 1 + sharpness
            y = attend(y, rotary if rotates else None, kv, index, chunks if chunked else batch)
            x = output(y, x)
            x = feed_forward(x, x)
        return self._head.logits(x[logit_rows])


def _load_layer(index: int, config: ModelConfig, weights: Weights) -> _Layer:
    text, settings, name = config.text, config.top["text_config"], f"layers.{index}"
    hidden, eps, width = text.hidden_size, text.rms_norm_eps, text.head_dim
    heads, kv_heads = text.num_attention_heads, text.num_key_value_heads
    before, after = (
        weights.norm(f"{name}.{place}_layernorm", hidden, eps)
        for place in ("input", "post_attention")
    )
    rotates, mlp = bool(settings["rotates"][index]), f"{name}.feed_forward"
    unit = Norm(torch.ones(width), None, eps) if rotates and settings["use_qk_norm"] else None
    counts = {"q": heads, "k": kv_heads, "v": kv_heads}
    qkv = {f"{name}.self_attn.{part}_proj": count * width for part, count in counts.items()}
    return _Layer(
        rotates,
        settings["layer_kinds"][index] == _CHUNKED,
        weights.linear(qkv, hidden, bias=text.qkv_bias, norm=before),
        weights.attention(heads, kv_heads, width, width**-0.5, unit, unit),
        weights.linear({f"{name}.self_attn.o_proj": hidden}, heads * width, bias=text.output_bias),
        _Experts(mlp, settings, after, weights)
        if index in settings["moe_layers"]
        else _load_mlp(mlp, hidden, settings["intermediate_size_mlp"], after, weights),
    )
