"""Pixtral's tower and prompts, which Mistral 3 shares. A layout's grid is rows (down, across)."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from dynamo_mm.errors import RequestError
from dynamo_mm.kernels import Linear, Norm
from dynamo_mm.kernels.staging import to_device
from dynamo_mm.models import adapter
from dynamo_mm.models.config import Json, ModelConfig, require
from dynamo_mm.models.interface import Processed
from dynamo_mm.models.layers import vit
from dynamo_mm.models.layers.rotary import frequencies, rotary_table
from dynamo_mm.models.loading.weights import Weights, kernel_activation
from dynamo_mm.models.media import Layout

_IMAGE, _BREAK, _END = "[IMG]", "[IMG_BREAK]", "[IMG_END]"
_EPS = 1e-5
_LOW_DETAIL_SIDE = 16  # in rows
VISION_DEFAULTS = {
    "model_type": "pixtral",
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "image_size": 1024,
    "patch_size": 16,
    "hidden_act": "gelu",
}


def _merge(config: ModelConfig) -> int:
    return 1 if config.top["model_type"] == "llava" else config.top["spatial_merge_size"]


class PixtralTower(vit.PatchTower):
    """A tile is a whole image, at its own size."""

    _name, _projector = "vision_tower", "multi_modal_projector"

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        top, vision = config.top, config.vision
        require("vision model_type", vision["model_type"], "pixtral")
        require(
            "vision_feature_select_strategy",
            top.get("vision_feature_select_strategy", "full"),
            "full",
        )
        patch, width = vision["patch_size"], vision["hidden_size"]
        super().__init__(config, weights.kernels, vit.CLIP_STATISTICS, patch, 1)
        self._square = _merge(config)
        theta = (vision.get("rope_parameters") or vision).get("rope_theta", 1e4)
        self._rates = frequencies(theta, width // vision["num_attention_heads"])
        self._embed = weights.linear(
            {f"{self._name}.patch_conv": width}, 3, patch, patch, bias=False
        )
        self._norm = weights.norm(f"{self._name}.ln_pre", width, _EPS)
        self._blocks = [
            _load_block(f"{self._name}.transformer.layers.{index}", vision, weights)
            for index in range(vit.feature_depth(config))
        ]
        self._up, self._down = vit.load_projector(self._projector, config, weights, width)

    def _encode(self, tiles: Sequence[np.ndarray]) -> vit.Steps[Sequence[torch.Tensor]]:
        grids = [(tile.shape[2] // self._patch, tile.shape[3] // self._patch) for tile in tiles]
        x = self._kernels.norm(self._embed(self._patches(tiles)), self._norm)
        rotary = to_device(torch.cat([self._rotary(*grid) for grid in grids]), x.device)
        segments = [height * width for height, width in grids]
        x = yield from vit.run_blocks(self._blocks, x, segments, rotary)
        x = self._up(self._merged(x, grids))
        yield
        return self._down(x).split([math.prod(n // self._square for n in grid) for grid in grids])

    def _rotary(self, height: int, width: int) -> torch.Tensor:
        """The two axes take the frequencies in turn."""
        order = torch.arange(height * width)[:, None]
        angles = order // width * self._rates[0::2], order % width * self._rates[1::2]
        return rotary_table(torch.cat(angles, dim=1))

    def _merged(self, x: torch.Tensor, grids: list[tuple[int, int]]) -> torch.Tensor:
        return x


class MergingTower(PixtralTower):
    """Mistral 3's, which makes one row of each square of patches."""

    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        width = config.vision["hidden_size"]
        self._patch_norm = weights.norm(f"{self._projector}.norm", width, config.text.rms_norm_eps)
        self._merger = weights.linear(
            {f"{self._projector}.patch_merger.merging_layer": width},
            width * self._square**2,
            bias=False,
        )

    def _merged(self, x: torch.Tensor, grids: list[tuple[int, int]]) -> torch.Tensor:
        side, squares = self._square, []
        patches = self._kernels.norm(x, self._patch_norm).split([h * w for h, w in grids])
        for own, grid in zip(patches, grids, strict=True):
            # Channel by channel. A last row or column that fills no square is left out.
            cut = own.unflatten(0, grid).unfold(0, side, side).unfold(1, side, side)
            squares.append(cut.flatten(2).flatten(0, 1))
        return self._merger(torch.cat(squares))


def _load_block(name: str, vision: Json, weights: Weights) -> vit.TowerBlock:
    width, inner = vision["hidden_size"], vision["intermediate_size"]
    return vit.TowerBlock(
        weights.kernels,
        vision["num_attention_heads"],
        weights.linear(
            {f"{name}.attention.{part}_proj": width for part in "qkv"},
            width,
            bias=False,
            norm=weights.norm(f"{name}.attention_norm", width, _EPS),
        ),
        weights.linear({f"{name}.attention.o_proj": width}, width, bias=False),
        _load_gated(name, vision, weights.norm(f"{name}.ffn_norm", width, _EPS), weights),
        weights.linear({f"{name}.feed_forward.down_proj": width}, inner, bias=False),
    )


def _load_gated(name: str, vision: Json, norm: Norm, weights: Weights) -> Linear:
    def load(activation: str | None, *parts: str) -> Linear:
        outputs = {f"{name}.feed_forward.{part}": vision["intermediate_size"] for part in parts}
        width = vision["hidden_size"]
        return weights.linear(outputs, width, bias=False, activation=activation, norm=norm)

    activation = kernel_activation(vision["hidden_act"])
    if activation == "silu":
        return load("swiglu", "gate_proj", "up_proj")
    return _Gated(load(activation, "gate_proj"), load(None, "up_proj"))


class _Gated(Linear):
    """For an activation that the kernels have in no gated form."""

    def __init__(self, gate: Linear, up: Linear) -> None:
        self._gate = gate
        self._up = up

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        y = self._gate(x).mul_(self._up(x))
        return y if residual is None else y.add_(residual)


class PixtralAdapter(adapter.BaseAdapter):
    option_names = frozenset({"size"})

    def __init__(self, config: ModelConfig, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        size = self._images.size
        require("image size's height", size.height, None)
        require("image setting do_center_crop", bool(self._images.do_center_crop), False)
        self._longest: int = size.longest_edge
        self._cell = config.vision["patch_size"] * _merge(config)  # the side of a row, in pixels
        self._step = self._cell  # that sides are rounded up to
        self.reserved_tokens = self._own_tokens()
        self.markers = {"image": self.reserved_tokens[0]}
        placeholder, *_ = map(self._token_id, self.reserved_tokens)
        self.placeholder_ids = {"image": placeholder}

    def process_image(
        self, image: Image, options: Mapping[str, Any], *, low_detail: bool
    ) -> Processed:
        given = adapter.size_options(options, "longest_edge")
        longest = adapter.int_option(given, "size.longest_edge", self._longest, 1, self._longest)
        if low_detail:
            longest = min(longest, _LOW_DETAIL_SIDE * self._cell)
        image = self._bounded(image)
        shrink = max(1, max(image.size) / longest)
        height, width = (
            max(self._cell, math.ceil(math.floor(side / shrink) / self._step) * self._step)
            for side in image.size[::-1]
        )
        layout = Layout("image", (height // self._cell, width // self._cell))
        return Processed(layout, [self._shrink(height, width, np.asarray(image))])

    def budget_options(self, size: tuple[int, int], budget: int) -> Mapping[str, Any]:
        cells = math.isqrt(budget * max(size) // min(size)) // self._cell
        return {"size": {"longest_edge": min(max(cells, 1) * self._cell, self._longest)}}

    def page_edge(self, options: Mapping[str, Any]) -> int:
        return self._longest

    def infer_layout(self, shape: tuple[int, ...], grid: tuple[int, ...] | None) -> Layout:
        if grid is None:
            raise RequestError("an image embedding for this model needs its grid of rows")
        return Layout("image", grid)

    def tile_rows(self, layout: Layout) -> list[int]:
        self._check_layout(layout, 2)
        if not 0 < math.prod(layout.grid) <= self._context:
            raise RequestError("the grid must be (down, across), in rows that fit the context")
        return [math.prod(layout.grid)]

    def expand(self, layout: Layout) -> str:
        down, across = layout.grid
        return _BREAK.join([_IMAGE * across] * down) + _END

    def _own_tokens(self) -> list[str]:
        """The placeholder comes first."""
        return [_IMAGE, _BREAK, _END]
