"""BERT, RoBERTa and XLM-RoBERTa, as embedders and as cross-encoders."""

from functools import partial
from typing import NamedTuple

import torch

from dynamo_mm.kernels import Linear, Norm
from dynamo_mm.models.config import Json, ModelConfig, require
from dynamo_mm.models.family import Family
from dynamo_mm.models.interface import Step
from dynamo_mm.models.loading.checkpoint import TensorSource
from dynamo_mm.models.loading.weights import Weights, kernel_activation
from dynamo_mm.models.pooling.encoders import EncoderPlan, TextEncoderModel, text_lengths
from dynamo_mm.models.pooling.head import Layer, dense_layer

_DEFAULTS: Json = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "max_position_embeddings": 512,
    "type_vocab_size": 2,
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
}


class _Layer(NamedTuple):
    qkv: Linear
    output: Linear
    after_attention: Norm
    up: Linear
    down: Linear
    after_mlp: Norm


def _prefix(source: TensorSource) -> str:
    """A checkpoint with a head has its encoder under the family's name."""
    table = "embeddings.word_embeddings.weight"
    return next((name for name in ("bert.", "roberta.") if name + table in source), "")


class _Bert(TextEncoderModel):
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        text, top, prefix = config.text, config.top, _prefix(weights.source)
        self._weights, self._top, self._kernels = weights, top, weights.kernels
        width, first = text.hidden_size, top["first_position"]
        table = partial(self._table, f"{prefix}embeddings")
        self._words = weights.embedding(
            f"{prefix}embeddings.word_embeddings", text.vocab_size, width
        )
        self._positions = table("position", first + text.max_position_embeddings)[first:]
        self._segments = table("token_type", top["type_vocab_size"])
        self._norm = self._load_norm(f"{prefix}embeddings")
        self._layers = [
            self._load_layer(f"{prefix}encoder.layer.{n}") for n in range(text.num_hidden_layers)
        ]
        del self._weights

    def forward(self, step: Step) -> torch.Tensor:
        kernels, (positions, segments) = self._kernels, step.positions
        segments = segments.clamp(max=len(self._segments) - 1)
        x = self._segments.index_select(0, segments).add_(self._words(step.token_ids))
        x += self._positions.index_select(0, positions)
        x, lengths = kernels.norm(x.to(kernels.dtype), self._norm), text_lengths(positions)
        for layer in self._layers:
            mixed = kernels.dense_attention(layer.qkv(x), self._top["num_attention_heads"], lengths)
            if layer is self._layers[-1] and len(step.wanted) < len(x):
                x, mixed = x[step.wanted], mixed[step.wanted]
            x = kernels.norm(layer.output(mixed, x), layer.after_attention)
            x = kernels.norm(layer.down(layer.up(x), x), layer.after_mlp)
        return x

    def _table(self, parent: str, kind: str, rows: int) -> torch.Tensor:
        name = f"{parent}.{kind}_embeddings.weight"
        return self._weights.tensor(name, rows, self._top["hidden_size"], dtype=torch.float32)

    def _load_norm(self, parent: str) -> Norm:
        name, weights = f"{parent}.LayerNorm", self._weights
        parts = ("gamma", "beta") if f"{name}.gamma" in weights.source else ("weight", "bias")
        weight, bias = (
            weights.tensor(f"{name}.{part}", self._top["hidden_size"], dtype=torch.float32)
            for part in parts
        )
        return Norm(weight, bias, self._top["layer_norm_eps"], "layer")

    def _load_layer(self, name: str) -> _Layer:
        linear, top = self._weights.linear, self._top
        width, inner = top["hidden_size"], top["intermediate_size"]
        activation = kernel_activation(top["hidden_act"])
        return _Layer(
            linear({f"{name}.attention.self.{p}": width for p in ("query", "key", "value")}, width),
            linear({f"{name}.attention.output.dense": width}, width),
            self._load_norm(f"{name}.attention.output"),
            linear({f"{name}.intermediate.dense": inner}, width, activation=activation),
            linear({f"{name}.output.dense": width}, inner),
            self._load_norm(f"{name}.output"),
        )


def _describe(config: ModelConfig) -> EncoderPlan:
    top = config.top
    require("position_embedding_type", top.get("position_embedding_type", "absolute"), "absolute")
    require("is_decoder", top.get("is_decoder", False), False)
    return EncoderPlan(config.text.hidden_size, partial(_Bert, config))


def _respell(top: Json) -> Json:
    """RoBERTa counts positions from after its padding's id."""
    first = 0 if top["model_type"] == "bert" else top["pad_token_id"] + 1
    positions = top["max_position_embeddings"] - first
    return top | {"first_position": first, "max_position_embeddings": positions}


def _classifier(first: str, second: str, source: TensorSource, width: int) -> list[Layer]:
    return [
        dense_layer(source, first, width, width),
        torch.tanh,
        dense_layer(source, second, 1, width),
    ]


def _family(name: str, kind: str, head: tuple[str, str], **defaults: int) -> Family:
    return Family(
        f"{name}Model",
        kind,
        defaults=_DEFAULTS | defaults,
        text_defaults={kind: {"rms_norm_eps": 0.0}},
        decoder=_describe,
        respell=_respell,
        other_names=(f"{name}ForMaskedLM", f"{name}ForPreTraining"),
        pooling="mean",
        classifier=partial(_classifier, *head),
    )


_ROBERTA_HEAD = "classifier.dense", "classifier.out_proj"
FAMILIES = {
    "bert": _family("Bert", "bert", ("bert.pooler.dense", "classifier")),
    "roberta": _family("Roberta", "roberta", _ROBERTA_HEAD, vocab_size=50265, pad_token_id=1),
    "xlm-roberta": _family("XLMRoberta", "xlm-roberta", _ROBERTA_HEAD, pad_token_id=1),
}
