"""Weights whose scales each cover a tile: the whole matrix, a row, a group in a row, or a block."""

import math
from collections.abc import Collection

import torch

from dynamo_mm.kernels import Weight
from dynamo_mm.models.loading.checkpoint import FLOAT_TYPES
from dynamo_mm.models.loading.formats.reader import StoredLayer


class ScaleGrid:
    """Of the scales in `part`. `tiles` are the (rows, columns) that config.json names."""

    def __init__(self, layer: StoredLayer, part: str, tiles: Collection[tuple[int, int]]) -> None:
        shape = layer.shape(part)
        layer.check(part, (*FLOAT_TYPES, "F8_E8M0"), *shape)
        down = shape[0] if shape else 1
        self.grid = (down, math.prod(shape[1:]))
        self._layer = layer
        self._part = part
        self._rows = layer.span(layer.outputs, down, {1, *(rows for rows, _ in tiles)})
        self.group = layer.span(layer.inputs, self.grid[1], {columns for _, columns in tiles})

    def scales(self) -> torch.Tensor:
        return self.by_row(self._layer.load(self._part).float())

    def by_row(self, values: torch.Tensor) -> torch.Tensor:
        """From one value for each tile to [outputs, groups]."""
        return values.reshape(self.grid)[torch.arange(self._layer.outputs) // self._rows]


def read_fp8(layer: StoredLayer, tiling: ScaleGrid) -> Weight:
    layer.check("weight", ("F8_E4M3",), layer.outputs, layer.inputs)
    if layer.dry:
        return layer.empty("fp8", tiling.group, has_zeros=False)
    data = layer.load("weight").view(torch.uint8)
    return layer.weight("fp8", data, tiling.scales(), None, tiling.group)
