"""LLaVA and LLaVA-NeXT: CLIP, and a two-layer projector.

LLaVA-NeXT follows the overview with the image on a black canvas of several crops. Its rows run
across the crops, so the canvas is one tile, whose second frame marks the area that gives rows.
A layout's grid is that area in patches (down, across), or (0, 0) for the overview alone.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from dynamo_mm.errors import RequestError
from dynamo_mm.kernels.staging import to_device
from dynamo_mm.models import adapter, tiling
from dynamo_mm.models.config import ModelConfig, require
from dynamo_mm.models.family import Family
from dynamo_mm.models.interface import Processed
from dynamo_mm.models.layers import vit
from dynamo_mm.models.layers.clip_trunks import CLIP_DEFAULTS, ClipTrunk
from dynamo_mm.models.loading.weights import Weights
from dynamo_mm.models.media import Layout

_IMAGE = "<image>"
_CANVASES = "image_grid_pinpoints"  # an option that only a budget sets


class LlavaTower(ClipTrunk):
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        top, vision = config.top, config.vision
        require("vision model_type", vision["model_type"], "clip_vision_model")
        require("vision_feature_select_strategy", top["vision_feature_select_strategy"], "default")
        super().__init__(config, weights, "vision_tower", vit.feature_depth(config))
        name, width = "multi_modal_projector", vision["hidden_size"]
        self._up, self._down = vit.load_projector(name, config, weights, width)

    def _encode(self, tiles: Sequence[np.ndarray]) -> vit.Steps[Sequence[torch.Tensor]]:
        x = self._up(vit.without_class_token((yield from self._states(tiles)), len(tiles)))
        yield
        return self._down(x).chunk(len(tiles))


class LlavaNextTower(LlavaTower):
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        self._newline = weights.tensor("image_newline", config.text.hidden_size)

    def __call__(self, tiles: Sequence[np.ndarray]) -> vit.Steps[list[torch.Tensor]]:
        size = self._side * self._patch
        crops = [
            tile[:1, :, top : top + size, left : left + size]
            for tile in tiles
            for top in range(0, tile.shape[2], size)
            for left in range(0, tile.shape[3], size)
        ]
        encoded = iter((yield from super().__call__(crops)))
        embeddings = []
        for tile in tiles:
            down, across = tile.shape[2] // size, tile.shape[3] // size
            rows = torch.cat([next(encoded) for _ in range(down * across)])
            if len(tile) == 2:
                canvas = rows.view(down, across, self._side, self._side, -1).transpose(1, 2)
                kept = tile[1, 0, :: self._patch, :: self._patch] > 0
                lines = int(kept.any(axis=1).sum())
                places = to_device(torch.tensor(kept).flatten(), canvas.device)
                area = canvas.flatten(0, 3)[places].unflatten(0, (lines, -1))
                rows = torch.cat([area, self._newline.expand(lines, 1, -1)], dim=1).flatten(0, 1)
            embeddings.append(rows)
        return embeddings


class LlavaAdapter(adapter.BaseAdapter):
    option_names = frozenset[str]()

    def __init__(self, config: ModelConfig, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        self._size, self._patch = config.vision["image_size"], config.vision["patch_size"]
        crop = self._images.crop_size if self._images.do_center_crop else self._images.size
        require("processed image size", (crop.height, crop.width), (self._size, self._size))
        self._rows = (self._size // self._patch) ** 2
        self.markers = {"image": _IMAGE}
        self.placeholder_ids = {"image": self._token_id(_IMAGE)}
        self.reserved_tokens = [_IMAGE]

    def process_image(
        self, image: Image, options: Mapping[str, Any], *, low_detail: bool
    ) -> Processed:
        pixels = self._images([self._bounded(image)], **adapter.RAW_PIXELS)["pixel_values"]
        return Processed(Layout("image", (0, 0)), adapter.as_tiles(pixels))

    def infer_layout(self, shape: tuple[int, ...], grid: tuple[int, ...] | None) -> Layout:
        return Layout("image", grid or (0, 0))

    def tile_rows(self, layout: Layout) -> list[int]:
        self._check_layout(layout, 2)
        if any(layout.grid):
            raise RequestError("this model has one tile per image, with the grid (0, 0)")
        return [self._rows]

    def expand(self, layout: Layout) -> str:
        return _IMAGE * sum(self.tile_rows(layout))


class LlavaNextAdapter(LlavaAdapter):
    def process_image(
        self, image: Image, options: Mapping[str, Any], *, low_detail: bool
    ) -> Processed:
        from transformers.image_processing_utils import select_best_resolution

        image = self._bounded(image)
        pinpoints = options.get(_CANVASES, self._images.image_grid_pinpoints)
        result = self._images([image], do_pad=False, **{_CANVASES: pinpoints}, **adapter.RAW_PIXELS)
        overview, *crops = adapter.as_tiles(result["pixel_values"][0])
        if low_detail:
            return Processed(Layout("image", (0, 0)), [overview])
        height, width = select_best_resolution((image.height, image.width), pinpoints)
        across = width // self._size
        canvas = np.block([crops[start : start + across] for start in range(0, len(crops), across)])
        down, across = height // self._patch, width // self._patch
        top = _margin(down, image.height * across / image.width)
        left = _margin(across, image.width * down / image.height)
        grid = (down - 2 * top, across - 2 * left)
        if not all(grid):
            raise RequestError(f"a picture of {image.width}x{image.height} is too narrow")
        top, left = top * self._patch, left * self._patch
        kept = np.zeros_like(canvas)
        kept[:, :, top : height - top, left : width - left] = 1
        return Processed(Layout("image", grid), [overview, np.concatenate([canvas, kept])])

    def budget_options(self, size: tuple[int, int], budget: int) -> Mapping[str, Any]:
        # The overview alone is not among them: the model was never trained on it.
        tilings = (
            tiling.fitted({_CANVASES: [[height, width]]}, size, (width, height))
            for height, width in self._images.image_grid_pinpoints
        )
        return tiling.choose(tilings, budget)

    def tile_rows(self, layout: Layout) -> list[int]:
        self._check_layout(layout, 2)
        down, across = layout.grid
        if (down == 0) != (across == 0) or down * across > self._context:
            raise RequestError("the grid must be (0, 0), or patches that fit the context")
        return [self._rows, down * (across + 1)] if down else [self._rows]

    def infer_layout(self, shape: tuple[int, ...], grid: tuple[int, ...] | None) -> Layout:
        # The prompt depends only on the number of rows, so any grid that gives it will do.
        extra = int(np.prod(shape[:-1])) - self._rows
        return Layout("image", grid or ((1, extra - 1) if extra > 1 else (0, 0)))


def _margin(canvas: int, filled: float) -> int:
    """How many patches of padding the model drops on each side."""
    return max(0, canvas - int(round(filled, 7))) // 2


_family = partial(
    Family,
    text_type="llama",
    modalities=("image",),
    defaults={
        "vision_feature_layer": -2,
        "vision_feature_select_strategy": "default",
        "projector_hidden_act": "gelu",
        "multimodal_projector_bias": True,
    },
    vision_defaults=CLIP_DEFAULTS | {"model_type": "clip_vision_model"},
)
LLAVA = _family("LlavaForConditionalGeneration", tower=LlavaTower, adapter=LlavaAdapter)
LLAVA_NEXT = _family(
    "LlavaNextForConditionalGeneration", tower=LlavaNextTower, adapter=LlavaNextAdapter
)
