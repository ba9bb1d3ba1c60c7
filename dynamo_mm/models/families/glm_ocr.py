"""GLM-OCR: a tower like Qwen2.5-VL's without windows, before a decoder with sandwich norms."""

from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F

from dynamo_mm.kernels import Linear, Norm
from dynamo_mm.kernels.reference import normalize
from dynamo_mm.models import llama
from dynamo_mm.models.config import Json, ModelConfig, TextConfig, require
from dynamo_mm.models.families.patch_grids import GridAdapter, refusing_slivers
from dynamo_mm.models.families.qwen_towers import Grid, Qwen25Tower
from dynamo_mm.models.family import Family
from dynamo_mm.models.layers import vit
from dynamo_mm.models.layers.decoder import DecoderSpec
from dynamo_mm.models.layers.specs import NormSpec
from dynamo_mm.models.loading.checkpoint import TensorSource
from dynamo_mm.models.loading.views import PairedRotary, SplitLayers
from dynamo_mm.models.loading.weights import Weights

TEXT_DEFAULTS: Json = {
    "vocab_size": 59392,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 16,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e4,
}
_HALVES = ("gate_proj", "up_proj")


class _HeadNorms(Linear):
    """A product that gives queries, keys and values, and normalizes each head of the first two."""

    def __init__(self, qkv: Linear, heads: int, norms: list[Norm]) -> None:
        self._qkv, self._heads, self._norms = qkv, heads, norms

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        y = self._qkv(x)
        for part, norm in zip(
            y.view(len(y), 3, self._heads, -1).unbind(1), self._norms, strict=False
        ):
            part.copy_(normalize(part, norm))
        return y


class GlmOcrTower(Qwen25Tower):
    _patch_bias = True

    def _load_norm(self, name: str, weights: Weights, patches: int = 1) -> Norm:
        return weights.norm(name, self._width, self._vision["rms_norm_eps"])

    def _load_block(self, name: str, weights: Weights) -> vit.TowerBlock:
        require("vision attention_bias", self._vision["attention_bias"], True)
        block, eps = super()._load_block(name, weights), self._vision["rms_norm_eps"]
        width = self._width // block.heads
        norms = [weights.norm(f"{name}.attn.{part}_norm", width, eps) for part in "qk"]
        return block._replace(qkv=_HeadNorms(block.qkv, block.heads, norms))

    def _load_ending(self, weights: Weights) -> None:
        width, side, name = self._text_width, self._merge, "visual.merger"
        self._norm = self._load_norm("visual.post_layernorm", weights)
        self._shrink = weights.linear({"visual.downsample": width}, self._width, side, side)
        self._project = weights.linear({f"{name}.proj": width}, width, bias=False)
        self._late_norm = weights.norm(f"{name}.post_projection_norm", width, 1e-5, "layer")
        inner = width * self._vision["in_channels"]
        gate_up = {f"{name}.{half}": inner for half in _HALVES}
        self._up = weights.linear(gate_up, width, bias=False, activation="swiglu")
        self._down = weights.linear({f"{name}.down_proj": width}, inner, bias=False)

    def _transform(
        self, x: torch.Tensor, rotary: torch.Tensor, grids: list[Grid], segments: list[int]
    ) -> vit.Steps[torch.Tensor]:
        for block in self._blocks:
            x = yield from block.run(x, segments, rotary)
        squares = self._kernels.norm(x, self._norm).unflatten(0, (-1, self._merge**2))
        x = self._project(self._shrink(squares.transpose(1, 2).flatten(1)))
        yield
        return self._down(self._up(F.gelu(self._kernels.norm(x, self._late_norm))))


class GlmOcrAdapter(GridAdapter):
    def _fit(self, height: int, width: int, low: int, high: int) -> tuple[int, int]:
        """Its range counts a picture's pixels once for each frame of a group."""
        from transformers.models.glm46v.image_processing_glm46v import smart_resize

        with refusing_slivers():
            return smart_resize(self._group, height, width, self._group, self._cell, low, high)


def _describe(config: ModelConfig) -> DecoderSpec:
    text = config.text
    require("attention_bias", bool(text.settings.get("attention_bias")), False)
    plain = llama.describe(config)
    layers = []
    for index, layer in enumerate(plain.layers):
        after_mixer, after_ffn = (
            NormSpec(f"layers.{index}.post_{part}_layernorm", text.rms_norm_eps)
            for part in ("self_attn", "mlp")
        )
        norms = replace(layer.norms, after_mixer=after_mixer, after_ffn=after_ffn)
        layers.append(replace(layer, norms=norms))
    return replace(plain, layers=layers, wrap_source=partial(_view, text))


def _view(text: TextConfig, source: TensorSource) -> TensorSource:
    halves = dict.fromkeys(_HALVES, text.intermediate_size)
    return SplitLayers(PairedRotary(source, text.head_dim), "gate_up_proj", halves)


GLM_OCR = Family(
    "GlmOcrForConditionalGeneration",
    "glm_ocr",
    ("image",),
    GlmOcrTower,
    GlmOcrAdapter,
    defaults={"image_token_id": 59280},
    vision_defaults={
        "depth": 24,
        "hidden_size": 1024,
        "hidden_act": "silu",
        "attention_bias": True,
        "num_heads": 16,
        "in_channels": 3,
        "patch_size": 14,
        "rms_norm_eps": 1e-5,
        "spatial_merge_size": 2,
        "temporal_patch_size": 2,
        "intermediate_size": 4096,
    },
    text_defaults={"glm_ocr": TEXT_DEFAULTS},
    decoder=_describe,
    page_format="glm_ocr",
)
