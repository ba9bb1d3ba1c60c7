"""The text decoders of Gemma 3 and Gemma 4."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from dynamo_mm.errors import StartupError
from dynamo_mm.kernels import Norm, Reach, Routing
from dynamo_mm.kernels.operations import (
    MixExperts,
    Normalize,
    Operation,
    Product,
    RowFunction,
    Values,
)
from dynamo_mm.models.config import Json, ModelConfig, TextConfig, require
from dynamo_mm.models.interface import Step
from dynamo_mm.models.layers.attention import Attention
from dynamo_mm.models.layers.decoder import DecoderEntry, DecoderSpec, rounded_factor
from dynamo_mm.models.layers.experts import Experts
from dynamo_mm.models.layers.mlp import Mlp
from dynamo_mm.models.layers.rotary import Rope
from dynamo_mm.models.layers.specs import STREAM, LayerSpec, Norms, NormSpec, Part, PartSite
from dynamo_mm.models.llama import FULL, SLIDING, layer_types, self_attention
from dynamo_mm.models.loading.sharding import LLAMA_SPLITS, Split
from dynamo_mm.models.loading.weights import Weights

_SHARED: Json = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
}
DEFAULTS: dict[str, Json] = {
    "gemma3": _SHARED
    | {
        "vocab_size": 262208,
        "num_hidden_layers": 26,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
    },
    "gemma4": _SHARED
    | {
        "vocab_size": 262144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "pad_token_id": 0,
        "vocab_size_per_layer_input": 262144,
        "hidden_size_per_layer_input": 256,
        "num_kv_shared_layers": 0,
    },
}
_GEMMA4_ROPES = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_PER_LAYER = "inputs by layer"
_TABLE = "embed_tokens_per_layer"


def describe_gemma3(config: ModelConfig) -> DecoderSpec:
    text, settings = config.text, config.text.settings
    require("use_bidirectional_attention", settings.get("use_bidirectional_attention") or 0, False)
    given = settings.get("rope_parameters") or {}
    ropes = {
        FULL: {"rope_theta": settings.get("rope_theta", 1e6)}
        | (given.get(FULL) or {})
        | (settings.get("rope_scaling") or {}),
        SLIDING: {"rope_theta": settings.get("rope_local_base_freq", 1e4)}
        | (given.get(SLIDING) or {}),
    }
    sees_images = "image_token_index" in config.top
    scale = settings["query_pre_attn_scalar"] ** -0.5
    layers = [
        _layer(config, index, kind, ropes, scale, offset=1.0, two_way=sees_images)
        for index, kind in enumerate(_layer_types(text))
    ]
    plain = _decoder(text, layers, offset=1.0)
    if not sees_images:
        return plain
    # transformers caps only the logits of the class without a tower.
    return replace(plain, logit_cap=0.0, two_way_tokens=(config.top["image_token_index"],))


def describe_gemma4(config: ModelConfig) -> DecoderSpec:
    text, settings = config.text, config.text.settings
    both_ways = settings.get("use_bidirectional_attention")
    require("use_bidirectional_attention", both_ways, None, "vision")
    kinds = [*_layer_types(text)[:-1], FULL]  # as transformers forces it
    layers = [_gemma4_layer(config, index, kinds) for index in range(len(kinds))]
    placeholders = [config.top.get(f"{kind}_token_id") for kind in ("image", "video", "audio")]
    return replace(
        _decoder(text, layers, offset=0.0),
        two_way_tokens=tuple(id_ for id_ in placeholders[:2] if both_ways and id_ is not None),
        splits={**LLAMA_SPLITS, _TABLE: Split.VOCABULARY},
        wrap_entry=partial(_gemma4_entry, text, [id_ for id_ in placeholders if id_ is not None]),
    )


def _decoder(text: TextConfig, layers: list[LayerSpec], offset: float) -> DecoderSpec:
    require("hidden_activation", text.settings["hidden_activation"], "gelu_pytorch_tanh")
    return DecoderSpec(
        text.vocab_size,
        text.hidden_size,
        layers,
        NormSpec("norm", text.rms_norm_eps, offset=offset),
        tied=text.tied,
        embedding_scale=text.hidden_size**0.5,
        logit_cap=text.settings.get("final_logit_softcapping") or 0.0,
    )


def _layer_types(text: TextConfig) -> list[str]:
    count, pattern = text.num_hidden_layers, text.settings.get("sliding_window_pattern", 6)
    usual = [SLIDING if (index + 1) % pattern else FULL for index in range(count)]
    return layer_types(text, usual, FULL, SLIDING)


def _layer(
    config: ModelConfig,
    index: int,
    kind: str,
    ropes: Json,
    scale: float,
    *,
    offset: float,
    two_way: bool,
) -> LayerSpec:
    name, text = f"layers.{index}", config.text

    def norm(part: str) -> NormSpec:
        return NormSpec(f"{name}.{part}", text.rms_norm_eps, offset=offset)

    attention = self_attention(
        name,
        text,
        reach=Reach(text.settings["sliding_window"] if kind == SLIDING else 0, two_way=two_way),
        scale=scale,
        q_norm=norm("self_attn.q_norm"),
        k_norm=norm("self_attn.k_norm"),
    )
    places = ("input", "pre_feedforward", "post_attention", "post_feedforward")
    return LayerSpec(
        attention,
        Mlp(f"{name}.mlp", text.intermediate_size, "geglu"),
        Norms(*(norm(f"{place}_layernorm") for place in places)),
        Rope.read(ropes[kind], text.head_dim, config.directory, kind),
    )


def _gemma4_layer(config: ModelConfig, index: int, kinds: list[str]) -> LayerSpec:
    name, kind, settings = f"layers.{index}", kinds[index], config.text.settings
    text = replace(config.text, **_own_heads(settings, index, kind))
    two_way = kind == SLIDING and bool(settings.get("use_bidirectional_attention"))
    ropes = settings.get("rope_parameters") or _GEMMA4_ROPES
    layer = _layer(replace(config, text=text), index, kind, ropes, 1.0, offset=0, two_way=two_way)
    assert isinstance(layer.mixer, Attention) and isinstance(layer.ffn, Mlp)
    attention = replace(
        layer.mixer,
        v_norm=NormSpec(None, text.rms_norm_eps),
        values_from_keys=kind == FULL and bool(settings.get("attention_k_eq_v")),
    )
    dense, unshared = layer.ffn, len(kinds) - settings["num_kv_shared_layers"]
    if index >= unshared:
        if not (alike := [at for at in range(unshared) if kinds[at] == kind]):
            raise StartupError(f"{name} shares the KV of another model's layer: not supported")
        attention = replace(attention, kv_of=f"layers.{alike[-1]}.self_attn")
        dense = replace(dense, inner=dense.inner * (1 + bool(settings.get("use_double_wide_mlp"))))
    ffn: Part = dense
    if settings.get("enable_moe_block"):
        routing = Routing(settings["num_experts"], settings["top_k_experts"])
        names: Json = {"router": "router.proj", "factors": "router.per_expert_scale"}
        routed = Experts(name, settings["moe_intermediate_size"], routing, "geglu", **names)
        ffn = _DenseAndExperts(name, dense, routed, text.rms_norm_eps)
    ending = _Ending(name, index, settings["hidden_size_per_layer_input"], text.rms_norm_eps)
    return replace(layer, mixer=attention, ffn=ffn, extras=(ending,))


def _own_heads(settings: Json, index: int, kind: str) -> Json:
    """Where a layer's heads differ from the config's, in either of its spellings."""
    if "per_layer_config" in settings:
        by_layer = {int(at): own for at, own in (settings["per_layer_config"] or {}).items()}
        for key in by_layer.get(index, ()):
            require("setting in per_layer_config", key, "head_dim", "num_key_value_heads")
        return by_layer.get(index, {})
    if kind == SLIDING:
        return {}
    own = {"head_dim": settings.get("global_head_dim", 512)}
    count = settings.get("attention_k_eq_v") and settings.get("num_global_key_value_heads")
    return own | ({"num_key_value_heads": count} if count else {})


@dataclass(frozen=True)
class _DenseAndExperts(Part):
    name: str
    dense: Mlp
    routed: Experts
    eps: float

    def load(self, site: PartSite) -> list[Operation]:
        weights, hidden, name = site.weights, site.hidden, self.name

        def normalize(part: str, source: str, target: str, adds: bool) -> Normalize:
            norm = weights.norm(f"{name}.{part}", hidden, self.eps)
            return weights.kernels.normalizing(norm, source, target, adds)

        gains = weights.tensor(f"{name}.router.scale", hidden, dtype=torch.float32)
        for_router = Norm(gains if gains.is_meta else gains * hidden**-0.5, None, self.eps)
        router = self.routed.load_gate(
            weights, self.routed.router, self.routed.routing.experts, hidden
        )
        return [
            *self.dense.load(replace(site, target="dense", adds=False)),
            normalize("post_feedforward_layernorm_1", "dense", site.target, site.adds),
            weights.kernels.normalizing(for_router, site.source, "for router"),
            Product(router, "for router", "router logits", gives_logits=True),
            normalize("pre_feedforward_layernorm_2", site.source, "normed", False),
            MixExperts(
                self.routed.load_routed(weights, hidden), "normed", "router logits", "routed"
            ),
            normalize("post_feedforward_layernorm_2", "routed", site.target, True),
        ]


@dataclass(frozen=True)
class _Ending(Part):
    """Adds the layer's own input, if it has one, and scales the stream."""

    name: str
    index: int
    width: int
    eps: float

    def load(self, site: PartSite) -> list[Operation]:
        weights, hidden, name = site.weights, site.hidden, self.name
        scalar = weights.tensor(f"{name}.layer_scalar", 1)
        scale = RowFunction(lambda stream: stream.mul_(scalar), (STREAM,), STREAM)
        if not self.width:
            return [scale]
        linear = partial(weights.linear, bias=False)
        gate = linear({f"{name}.per_layer_input_gate": self.width}, hidden, activation="gelu_tanh")
        back = linear({f"{name}.per_layer_projection": hidden}, self.width)
        norm = weights.norm(f"{name}.post_per_layer_input_norm", hidden, self.eps)
        return [
            Product(gate, STREAM, "gates"),
            RowFunction(lambda x, own: x.mul_(own[:, self.index]), ("gates", _PER_LAYER), "gates"),
            Product(back, "gates", "branch"),
            weights.kernels.normalizing(norm, "branch", STREAM, adds=True),
            scale,
        ]


def _gemma4_entry(
    text: TextConfig, placeholders: list[int], weights: Weights, embed: DecoderEntry
) -> DecoderEntry:
    """A placeholder is read as padding, also one that the model has written itself."""
    read_as = torch.arange(text.vocab_size)
    read_as[placeholders] = text.settings["pad_token_id"]
    read_as = read_as.to(weights.kernels.device)
    if text.settings["hidden_size_per_layer_input"]:
        embed = _with_inputs_by_layer(text, weights, embed)
    return lambda step: embed(replace(step, token_ids=read_as[step.token_ids]))


def _with_inputs_by_layer(text: TextConfig, weights: Weights, embed: DecoderEntry) -> DecoderEntry:
    settings, kernels = text.settings, weights.kernels
    shape = text.num_hidden_layers, settings["hidden_size_per_layer_input"]
    require("vocab_size_per_layer_input", settings["vocab_size_per_layer_input"], text.vocab_size)
    width = shape[0] * shape[1]
    look_up = weights.embedding(_TABLE, text.vocab_size, width)
    project = weights.linear({"per_layer_model_projection": width}, text.hidden_size, bias=False)
    norm = weights.norm("per_layer_projection_norm", shape[1], text.rms_norm_eps)
    table_scale = rounded_factor(shape[1] ** 0.5, kernels.dtype)

    def enter(step: Step) -> tuple[Step, Values]:
        step, values = embed(step)
        from_table = look_up(step.token_ids)
        projected = project(values[STREAM]).mul_(text.hidden_size**-0.5).view(-1, shape[1])
        own = kernels.norm(projected, norm).view(-1, width).add_(from_table, alpha=table_scale)
        return step, values | {_PER_LAYER: own.mul_(0.5**0.5).unflatten(1, shape)}

    return enter
