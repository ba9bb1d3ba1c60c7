"""Gemma 3: SigLIP, pooled. A layout's grid is (tiles,): the whole picture, and then any crops."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Image

from dynamo_mm.errors import RequestError
from dynamo_mm.kernels import Weight
from dynamo_mm.models import adapter
from dynamo_mm.models.config import ModelConfig, require
from dynamo_mm.models.families import gemma_text
from dynamo_mm.models.family import Family
from dynamo_mm.models.interface import Processed
from dynamo_mm.models.layers import vit
from dynamo_mm.models.layers.clip_trunks import SIGLIP_DEFAULTS, SiglipTrunk
from dynamo_mm.models.layers.specs import NormSpec
from dynamo_mm.models.loading.weights import Weights
from dynamo_mm.models.media import Layout

_START, _ROW, _END = "<start_of_image>", "<image_soft_token>", "<end_of_image>"
_MOST_CROPS = 16
_LEAST_RATIO_TO_CROP = 1.2


class Gemma3Tower(SiglipTrunk):
    def __init__(self, config: ModelConfig, weights: Weights) -> None:
        vision, rows = config.vision, config.top["mm_tokens_per_image"]
        patch, width, eps = vision["patch_size"], vision["hidden_size"], vision["layer_norm_eps"]
        side = vision["image_size"] // patch
        merge = side // math.isqrt(rows)
        require("count of patches", side**2, rows * merge**2)
        super().__init__(config, weights, "vision_tower", merge)
        name = "multi_modal_projector"
        matrix = self._positions.new_empty(config.text.hidden_size, width)
        weights.source.read(f"{name}.mm_input_projection_weight", matrix.T)
        norm = NormSpec(f"{name}.mm_soft_emb_norm", eps, offset=1.0).load(weights, width)
        self._project = weights.layer(name, Weight.of(matrix), norm=norm)

    def _encode(self, tiles: Sequence[np.ndarray]) -> vit.Steps[Sequence[torch.Tensor]]:
        x = (yield from self._states(tiles)).unflatten(0, (-1, self._merge**2)).mean(1)
        return self._project(x).chunk(len(tiles))


class Gemma3Adapter(adapter.BaseAdapter):
    option_names = frozenset(
        {"do_pan_and_scan", "pan_and_scan_max_num_crops", "pan_and_scan_min_crop_size"}
    )

    def __init__(self, config: ModelConfig, tokenizer: Any) -> None:
        super().__init__(config, tokenizer)
        self._side, size = config.vision["image_size"], self._images.size
        require("tile size", (size.height, size.width), (self._side, self._side))
        self._rows: int = config.top["mm_tokens_per_image"]
        self.markers = {"image": _START}
        self.placeholder_ids = {"image": self._token_id(_ROW)}
        require("image_token_index", config.top["image_token_index"], self._token_id(_ROW))
        self.reserved_tokens = [_START, _ROW, _END]

    def process_image(
        self, image: Image, options: Mapping[str, Any], *, low_detail: bool
    ) -> Processed:
        smallest = adapter.int_option(options, "pan_and_scan_min_crop_size", 256, 1, 2**16)
        most = adapter.int_option(options, "pan_and_scan_max_num_crops", 4, 2, _MOST_CROPS)
        views = [adapter.channels_first(np.asarray(self._bounded(image)))]
        if adapter.bool_option(options, "do_pan_and_scan", False) and not low_detail:
            crop = self._images.pan_and_scan_batched
            views += crop(views[0], smallest, most, _LEAST_RATIO_TO_CROP)
        tiles = adapter.as_tiles([self._resize(view, self._side, self._side) for view in views])
        return Processed(Layout("image", (len(tiles),)), tiles)

    def infer_layout(self, shape: tuple[int, ...], grid: tuple[int, ...] | None) -> Layout:
        return Layout("image", grid or (math.ceil(math.prod(shape[:-1]) / self._rows),))

    def tile_rows(self, layout: Layout) -> list[int]:
        self._check_layout(layout, 1)
        if not 1 <= layout.grid[0] <= 1 + _MOST_CROPS:
            raise RequestError(f"an image has 1 to {1 + _MOST_CROPS} tiles of {self._rows} rows")
        return [self._rows] * layout.grid[0]

    def expand(self, layout: Layout) -> str:
        tile = f"\n\n{_START}{_ROW * self._rows}{_END}\n\n"
        if not (crops := " ".join([tile] * (layout.grid[0] - 1))):
            return tile
        # The model was trained on these words.
        introduction = "and here are some crops to help you see better"
        return f"Here is the original image {tile} {introduction} {crops}"


GEMMA3_TEXT = Family(
    "Gemma3ForCausalLM",
    "gemma3",
    defaults={"tie_word_embeddings": True},
    text_defaults={"gemma3": gemma_text.DEFAULTS["gemma3"]},
    decoder=gemma_text.describe_gemma3,
)
GEMMA3 = Family(
    "Gemma3ForConditionalGeneration",
    "gemma3",
    ("image",),
    Gemma3Tower,
    Gemma3Adapter,
    GEMMA3_TEXT.defaults | {"mm_tokens_per_image": 256, "image_token_index": 262144},
    SIGLIP_DEFAULTS,
    GEMMA3_TEXT.text_defaults,
    decoder=GEMMA3_TEXT.decoder,
)
