"""CLIP and SigLIP, which put texts and pictures into one space.

A picture is one tile of one row, and its prompt one placeholder, which the text side passes on.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL.Image import Image

from dynamo_mm.models import adapter
from dynamo_mm.models.config import Json, ModelConfig, require
from dynamo_mm.models.family import Family
from dynamo_mm.models.interface import Processed, Step
from dynamo_mm.models.layers import clip_trunks, vit
from dynamo_mm.models.loading.weights import Weights, kernel_activation
from dynamo_mm.models.media import Layout
from dynamo_mm.models.pooling.encoders import EncoderPlan, TextEncoderModel, text_lengths


def _is_clip(config: ModelConfig) -> bool:
    return config.top["model_type"] == "clip"


def _width(config: ModelConfig) -> int:
    return config.top["projection_dim"] if _is_clip(config) else config.vision["hidden_size"]


class _Texts(TextEncoderModel):
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        text, width = config.text, config.text.hidden_size
        self._kernels, self._is_causal, self._width = (
            weights.kernels,
            _is_clip(config),
            _width(config),
        )
        self._words = weights.embedding("embeddings.token_embedding", text.vocab_size, width)
        table = "embeddings.position_embedding.weight"
        self._positions = weights.tensor(table, text.max_position_embeddings, width)
        self._blocks = vit.load_blocks("encoder.layers", text.settings, weights)
        norm = vit.layer_norm("final_layer_norm", text.settings, weights)
        head = {"text_projection" if self._is_causal else "head": self._width}
        self._head = weights.linear(head, width, bias=not self._is_causal, norm=norm)

    def forward(self, step: Step) -> torch.Tensor:
        states = step.token_ids.new_empty((len(step.token_ids), self._width), dtype=torch.float32)
        is_text = torch.ones_like(step.token_ids, dtype=torch.bool)
        if step.media is not None:
            is_text[step.media[0]], states[step.media[0]] = False, step.media[1].to(states)
        if is_text.any():
            states[is_text] = self._encode(step.token_ids[is_text], step.positions[0, is_text])
        return states[step.wanted]

    def _encode(self, token_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        x, lengths = self._words(token_ids) + self._positions[positions], text_lengths(positions)
        attend = _attend_causally if self._is_causal else self._kernels.dense_attention
        for block in self._blocks:
            x = block.output(attend(block.qkv(x), block.heads, lengths), x)
            x = block.down(block.up(x), x)
        return self._head.logits(x)


def _attend_causally(qkv: torch.Tensor, heads: int, lengths: Sequence[int]) -> torch.Tensor:
    texts = qkv.float().unflatten(1, (3, heads, -1)).permute(1, 2, 0, 3).split(list(lengths), dim=2)
    mixed = [F.scaled_dot_product_attention(q, k, v, is_causal=True) for q, k, v in texts]
    return torch.cat(mixed, dim=1).transpose(0, 1).flatten(1).to(qkv.dtype).contiguous()


class _ClipTower(clip_trunks.ClipTrunk):
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        super().__init__(config, weights, "vision_model")
        width = config.vision["hidden_size"]
        self._last_norm = vit.layer_norm("vision_model.post_layernorm", config.vision, weights)
        self._project = weights.linear({"visual_projection": _width(config)}, width, bias=False)

    def _encode(self, tiles: Sequence[np.ndarray]) -> vit.Steps[Sequence[torch.Tensor]]:
        x = self._kernels.norm((yield from self._states(tiles)), self._last_norm)
        return self._project(x[:: self._length].contiguous()).split(1)


class _SiglipTower(clip_trunks.SiglipTrunk):
    """It pools by attention, from one learned query."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        super().__init__(config, weights, "vision_model")
        vision, name = config.vision, "vision_model.head"
        width, inner = vision["hidden_size"], vision["intermediate_size"]
        self._heads = vision["num_attention_heads"]
        self._probe = weights.tensor(f"{name}.probe", 1, 1, width)[0]
        matrix = weights.tensor(f"{name}.attention.in_proj_weight", 3 * width, width)
        bias = weights.tensor(f"{name}.attention.in_proj_bias", 3 * width)
        self._qkv = weights.kernels.linear(matrix, bias)
        self._output = weights.linear({f"{name}.attention.out_proj": width}, width)
        activation = kernel_activation(vision["hidden_act"])
        norm = vit.layer_norm(f"{name}.layernorm", vision, weights)
        self._up = weights.linear(
            {f"{name}.mlp.fc1": inner}, width, activation=activation, norm=norm
        )
        self._down = weights.linear({f"{name}.mlp.fc2": width}, inner)

    def _encode(self, tiles: Sequence[np.ndarray]) -> vit.Steps[Sequence[torch.Tensor]]:
        x = yield from self._states(tiles)
        query = self._qkv(self._probe).float().view(3, 1, self._heads, 1, -1)[0]
        rows = self._qkv(x).float().view(len(tiles), len(self._positions), 3, self._heads, -1)
        _, keys, values = rows.permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query.expand(len(tiles), -1, -1, -1), keys, values)
        x = self._output(mixed.flatten(1).to(x.dtype))
        return self._down(self._up(x), x).split(1)


class ClipAdapter(adapter.BaseAdapter):
    option_names = frozenset[str]()

    def __init__(self, config: ModelConfig, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        size = self._images.crop_size if self._images.do_center_crop else self._images.size
        require(
            "processed image size", (size.height, size.width), (config.vision["image_size"],) * 2
        )
        # These have no token for a picture. Any will do, since its row takes the token's place.
        self.markers = {"image": tokenizer.eos_token}
        self.placeholder_ids = {"image": tokenizer.eos_token_id}
        self.reserved_tokens = [tokenizer.eos_token]

    def process_image(
        self, image: Image, options: Mapping[str, Any], *, low_detail: bool
    ) -> Processed:
        pixels = self._images([self._bounded(image)], **adapter.RAW_PIXELS)["pixel_values"]
        return Processed(Layout("image", ()), adapter.as_tiles(pixels))

    def infer_layout(self, shape: tuple[int, ...], grid: tuple[int, ...] | None) -> Layout:
        return Layout("image", grid or ())

    def tile_rows(self, layout: Layout) -> list[int]:
        self._check_layout(layout, 0)
        return [1]

    def expand(self, layout: Layout) -> str:
        return self.markers["image"]


def _describe(config: ModelConfig) -> EncoderPlan:
    return EncoderPlan(_width(config), partial(_Texts, config))


def _with_text_config(top: Json) -> Json:
    """Early checkpoints have further configs, which win."""
    text, vision = (
        (top.get(f"{part}_config") or {}) | (top.get(f"{part}_config_dict") or {})
        for part in ("text", "vision")
    )
    return top | {"text_config": text | {"model_type": top["model_type"]}, "vision_config": vision}


_CLIP, _SIGLIP = clip_trunks.CLIP_DEFAULTS, clip_trunks.SIGLIP_DEFAULTS
_CLIP_TEXT = _CLIP | {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
_TEXTS = {
    "clip": _CLIP_TEXT | {"vocab_size": 49408, "max_position_embeddings": 77, "rms_norm_eps": 0.0},
    "siglip": _SIGLIP | {"vocab_size": 32000, "max_position_embeddings": 64, "rms_norm_eps": 0.0},
}
_family = partial(
    Family,
    modalities=("image",),
    adapter=ClipAdapter,
    text_defaults=_TEXTS,
    decoder=_describe,
    respell=_with_text_config,
    pooling="lasttoken",
)
FAMILIES = {
    "clip": _family(
        "CLIPModel",
        "clip",
        tower=_ClipTower,
        defaults={"projection_dim": 512},
        vision_defaults=_CLIP,
    ),
    "siglip": _family(
        "SiglipModel",
        "siglip",
        tower=_SiglipTower,
        vision_defaults=_SIGLIP,
        pads_texts=True,
    ),
}
