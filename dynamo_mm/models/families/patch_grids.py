"""Pictures at their own size with three-axis positions, as Qwen2-VL began it.

A layout's grid is patches (time, height, width).
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL.Image import Image

from dynamo_mm.errors import RequestError
from dynamo_mm.models import adapter
from dynamo_mm.models.config import ModelConfig
from dynamo_mm.models.interface import Processed
from dynamo_mm.models.media import Layout

_MAX_MIN_PIXELS = 2**22  # how far a request may have a small image enlarged
_MAX_MAX_PIXELS = 2**28  # for Qwen3-VL it bounds a whole clip
_LOW_DETAIL_ROWS = 256


class GridAdapter(adapter.BaseAdapter):
    option_names = frozenset({"min_pixels", "max_pixels", "size"})

    def __init__(
        self, config: ModelConfig, tokenizer: Any, pads: Mapping[str, str] | None = None
    ) -> None:
        """`pads` are the placeholders by modality. Without them, the config names an image's."""
        super().__init__(config, tokenizer)
        self._pads = pads or {
            "image": tokenizer.convert_ids_to_tokens(config.top["image_token_id"])
        }
        self._vision = config.vision
        self._patch, self._merge = config.vision["patch_size"], config.vision["spatial_merge_size"]
        self._group = config.vision.get("temporal_patch_size", 1)
        self._cell = self._patch * self._merge  # the side of what one row covers, in pixels
        self.markers = dict(self._pads)
        self.placeholder_ids = {kind: self._token_id(pad) for kind, pad in self._pads.items()}
        self.reserved_tokens = list(self._pads.values())

    def process_image(
        self, image: Image, options: Mapping[str, Any], *, low_detail: bool
    ) -> Processed:
        low, high = pixel_range(options, self._images.size)
        high = min(high, _LOW_DETAIL_ROWS * self._cell**2 if low_detail else adapter.MAX_PIXELS)
        image = self._bounded(image)
        height, width = self._fit(image.height, image.width, min(low, high), high)
        layout = Layout("image", (1, height // self._patch, width // self._patch))
        return Processed(layout, [self._shrink(height, width, np.asarray(image))])

    def budget_options(self, size: tuple[int, int], budget: int) -> Mapping[str, Any]:
        # Up to this limit, a picture keeps its own size.
        return {"max_pixels": min(budget, self._images.size.longest_edge, adapter.MAX_PIXELS)}

    def infer_layout(self, shape: tuple[int, ...], grid: tuple[int, ...] | None) -> Layout:
        if grid is None:
            raise RequestError("an image embedding for this model needs its image_grid_thw")
        return Layout("image", grid)

    def tile_rows(self, layout: Layout) -> list[int]:
        self._check_layout(layout, 3)
        groups, height, width = layout.grid
        expected = math.ceil(len(layout.times) / self._group) if layout.modality == "video" else 1
        rows = height * width // self._merge**2
        if groups != expected or height % self._merge or width % self._merge or not rows:
            raise RequestError(
                f"the grid must be ({expected}, height, width) in patches, with sides that are "
                f"positive multiples of {self._merge}"
            )
        if groups * rows > 2 * self._context:
            raise RequestError(f"{groups * rows} rows cannot fit a context of {self._context}")
        return [rows] * groups

    def expand(self, layout: Layout) -> str:
        return self._pads[layout.modality] * (math.prod(layout.grid) // self._merge**2)

    def positions(self, token_ids: np.ndarray, layouts: Sequence[Layout]) -> np.ndarray | None:
        if not layouts:
            return None
        slots = np.flatnonzero(np.isin(token_ids, list(self.placeholder_ids.values())))
        positions = np.empty((3, len(token_ids)), np.int32)
        filled = used_slots = position = 0
        for run in (run for layout in layouts for run in self._runs(layout)):
            start, length = slots[used_slots], run.shape[1]
            positions[:, filled:start] = position + np.arange(start - filled)
            position += start - filled
            positions[:, start : start + length] = position + run
            position += run.max() + 1
            filled, used_slots = start + length, used_slots + length
        positions[:, filled:] = position + np.arange(len(token_ids) - filled)
        return positions

    def _runs(self, layout: Layout) -> list[np.ndarray]:
        """Positions from 0, [3, rows], for each unbroken run of an item's placeholders."""
        groups, height, width = layout.grid
        return [np.indices((groups, height // self._merge, width // self._merge)).reshape(3, -1)]

    def _fit(self, height: int, width: int, low: int, high: int) -> tuple[int, int]:
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        return smart_resize(height, width, self._cell, low, high)


def pixel_range(options: Mapping[str, Any], default: Any) -> tuple[int, int]:
    given = {**options, **adapter.size_options(options, "shortest_edge", "longest_edge")}
    high = adapter.int_option(given, "size.longest_edge", default.longest_edge, 1, _MAX_MAX_PIXELS)
    high = adapter.int_option(given, "max_pixels", high, 1, _MAX_MAX_PIXELS)
    limit = min(high, _MAX_MIN_PIXELS)
    low = adapter.int_option(given, "size.shortest_edge", default.shortest_edge, 1, limit)
    return adapter.int_option(given, "min_pixels", low, 1, limit), high


@contextmanager
def refusing_slivers() -> Iterator[None]:
    """A processor's own rounding can take a sliver past the aspect limit."""
    try:
        yield
    except ValueError as error:
        raise RequestError(str(error)) from error
