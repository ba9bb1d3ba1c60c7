"""Llama 4. A layout's grid is (rows, columns) of tiles; several are followed by an overview."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from dynamo_mm.errors import RequestError
from dynamo_mm.models import adapter, tiling
from dynamo_mm.models.config import ModelConfig, require
from dynamo_mm.models.families import llama4_text
from dynamo_mm.models.family import Family
from dynamo_mm.models.interface import Processed
from dynamo_mm.models.layers import vit
from dynamo_mm.models.layers.rotary import frequencies, rotary_table
from dynamo_mm.models.loading.views import PairedRotary
from dynamo_mm.models.loading.weights import Weights
from dynamo_mm.models.media import Layout

_START, _END, _OVERVIEW, _ROW = "<|image_start|>", "<|image_end|>", "<|image|>", "<|patch|>"
_NEXT_TILE, _NEXT_LINE = "<|tile_x_separator|>", "<|tile_y_separator|>"
_MERGE = 2
_MAX_TILES = 64  # that a request may ask for
_EPS = 1e-5
_BLOCK = vit.BlockNames(
    output="self_attn.o_proj", norms=("input_layernorm", "post_attention_layernorm")
)


class Llama4Tower(vit.PatchTower):
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        vision, kernels = config.vision, weights.kernels
        require("vision pixel_shuffle_ratio", vision["pixel_shuffle_ratio"], 1 / _MERGE)
        patch, width = vision["patch_size"], vision["hidden_size"]
        super().__init__(config, kernels, vit.HALF_STATISTICS, patch, _MERGE)
        self._side = vision["image_size"] // patch
        self._head_dim = width // vision["num_attention_heads"]
        self._theta = (vision | (vision.get("rope_parameters") or {})).get("rope_theta", 1e4)
        weights.source = PairedRotary(weights.source, self._head_dim)

        name = "vision_model"
        embed = weights.tensor(f"{name}.patch_embedding.linear.weight", width, 3 * patch**2)
        self._embed = kernels.linear(embed)
        self._class_token = weights.tensor(f"{name}.class_embedding", width)
        tokens = self._side**2 + 1
        self._position_table = weights.tensor(f"{name}.positional_embedding_vlm", tokens, width)
        # The checkpoint has the class token last.
        order = [torch.tensor([tokens - 1]), vit.merge_order(self._side, self._side, _MERGE)]
        self._order = torch.cat(order).to(kernels.device)
        self._first_norm = weights.norm(f"{name}.layernorm_pre", width, _EPS, "layer")
        fixed = vision | {"hidden_act": "gelu", "layer_norm_eps": _EPS}
        self._blocks = vit.load_blocks(f"{name}.model.layers", fixed, weights, _BLOCK)
        self._last_norm = weights.norm(f"{name}.layernorm_post", width, _EPS, "layer")
        mlp = f"{name}.vision_adapter.mlp"
        inner, out = vision["projector_input_dim"], vision["projector_output_dim"]
        last = {"multi_modal_projector.linear_1": config.text.hidden_size}
        self._projections = (
            weights.linear({f"{mlp}.fc1": inner}, width * _MERGE**2, bias=False, activation="gelu"),
            weights.linear({f"{mlp}.fc2": out}, inner, bias=False, activation="gelu"),
            weights.linear(last, out, bias=False),
        )

    @cached_property
    def _rotary(self) -> torch.Tensor:
        """Half the channels turn with a patch's column, and half with its row, from 1."""
        patches = self._order[1:, None]
        rates = frequencies(self._theta, self._head_dim // 2).to(patches.device)
        columns, rows = patches % self._side + 1, patches // self._side + 1
        angles = torch.cat([columns * rates, rows * rates], dim=1)
        return rotary_table(torch.cat([torch.zeros_like(angles[:1]), angles]))

    def _normalize(self, pixels: torch.Tensor) -> torch.Tensor:
        """The model's processor rounds each step to bfloat16."""
        mean, std = ((part / 255).bfloat16() for part in (self._mean, self._std))
        return pixels.bfloat16().mul_(1 / 255).sub_(mean).div_(std)

    def _encode(self, tiles: Sequence[np.ndarray]) -> vit.Steps[Sequence[torch.Tensor]]:
        patches = self._embed(self._patches(tiles))
        x = vit.with_class_token(patches, self._class_token, self._position_table[self._order])
        x = self._kernels.norm(x, self._first_norm)
        rotary = self._rotary.repeat(len(tiles), 1)
        x = yield from vit.run_blocks(self._blocks, x, [len(self._order)] * len(tiles), rotary)
        x = self._kernels.norm(vit.without_class_token(x, len(tiles)), self._last_norm)
        x = x.reshape(len(x) // _MERGE**2, -1)
        for projection in self._projections:
            x = projection(x)
            yield
        return x.chunk(len(tiles))


class Llama4Adapter(adapter.BaseAdapter):
    option_names = frozenset({"max_patches", "resize_to_max_canvas"})

    def __init__(self, config: ModelConfig, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        side, size = config.vision["image_size"], self._images.size
        require("tile size", (size.height, size.width), (side, side))
        require("rescale_factor", self._images.rescale_factor, 1 / 255)
        self._rows = (side // config.vision["patch_size"] // _MERGE) ** 2
        self.markers = {"image": _OVERVIEW}
        self.placeholder_ids = {"image": self._token_id(_ROW)}
        self.reserved_tokens = [_START, _END, _OVERVIEW, _ROW, _NEXT_TILE, _NEXT_LINE]

    def process_image(
        self, image: Image, options: Mapping[str, Any], *, low_detail: bool
    ) -> Processed:
        images = self._images
        most = adapter.int_option(options, "max_patches", images.max_patches, 1, _MAX_TILES)
        fill = adapter.bool_option(options, "resize_to_max_canvas", images.resize_to_max_canvas)
        cutting = {"max_patches": 1 if low_detail else most, "resize_to_max_canvas": fill}
        result = images(
            [self._bounded(image)], return_tensors="pt", **cutting, **adapter.RAW_PIXELS
        )
        layout = Layout("image", tuple(result["aspect_ratios"][0].tolist()))
        return Processed(layout, adapter.as_tiles(result["pixel_values"]))

    def budget_options(self, size: tuple[int, int], budget: int) -> Mapping[str, Any]:
        most, side = self._images.max_patches, self._images.size.height
        tilings = (
            tiling.fitted({"max_patches": rows * columns}, size, (columns * side, rows * side))
            for rows in range(1, most + 1)
            for columns in range(1, most // rows + 1)
        )
        return tiling.choose(tilings, budget)

    def infer_layout(self, shape: tuple[int, ...], grid: tuple[int, ...] | None) -> Layout:
        if grid is None and math.prod(shape[:-1]) > self._rows:
            raise RequestError(
                "an embedding of several tiles needs image_special_tokens and "
                "image_special_token_offsets, or a grid of (rows, columns)"
            )
        return Layout("image", grid or (1, 1))

    def layout_of_tokens(self, tokens: Mapping[int, int]) -> Layout:
        ids = list(tokens.values())
        lines = max(1, ids.count(self._token_id(_NEXT_LINE)))
        layout = Layout("image", (lines, ids.count(self._token_id(_NEXT_TILE)) // lines + 1))
        self.tile_rows(layout)
        written = self._tokenizer.encode(self.expand(layout), add_special_tokens=False)
        row = self.placeholder_ids["image"]
        if tokens != {offset: token for offset, token in enumerate(written) if token != row}:
            raise RequestError(
                "image_special_tokens and their offsets are not those that this model's "
                "processor writes for an image"
            )
        return layout

    def tile_rows(self, layout: Layout) -> list[int]:
        self._check_layout(layout, 2)
        tiles = math.prod(layout.grid)
        if not 1 <= tiles <= _MAX_TILES:
            raise RequestError(f"an image must have 1 to {_MAX_TILES} tiles")
        return [self._rows] * (tiles + (tiles > 1))

    def expand(self, layout: Layout) -> str:
        (lines, columns), tile = layout.grid, _ROW * self._rows
        canvas = (_NEXT_TILE.join([tile] * columns) + _NEXT_LINE) * lines
        return _START + canvas * (lines * columns > 1) + _OVERVIEW + tile + _END


LLAMA4 = Family(
    "Llama4ForConditionalGeneration",
    "llama4",
    modalities=("image",),
    tower=Llama4Tower,
    adapter=Llama4Adapter,
    vision_defaults={
        "hidden_size": 768,
        "intermediate_size": 5632,
        "num_hidden_layers": 34,
        "num_attention_heads": 16,
        "image_size": 448,
        "patch_size": 14,
        "pixel_shuffle_ratio": 0.5,
        "projector_input_dim": 4096,
        "projector_output_dim": 4096,
    },
    text_defaults={"llama4": llama4_text.DEFAULTS | {"rope_theta": 5e5}},
    decoder=llama4_text.describe,
)
