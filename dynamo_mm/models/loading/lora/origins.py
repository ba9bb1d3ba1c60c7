"""Where a loaded layer's weights lie in the checkpoint, which is how an adapter names them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from dynamo_mm.kernels import Weight
from dynamo_mm.models.loading.checkpoint import Cut, TensorSource, part_of, whole_shape
from dynamo_mm.models.loading.views import SourceView


class StoredRows(NamedTuple):
    layer: str
    outputs: int  # of the whole stored layer
    rows: torch.Tensor


@dataclass(frozen=True)
class Origin:
    parts: tuple[StoredRows, ...]  # the loaded layer's outputs, one after another
    inputs: int  # of the stored layers
    columns: slice | torch.Tensor
    factors: torch.Tensor | None = None  # that its outputs were scaled by

    def only(self, part: int) -> "Origin":
        return replace(self, parts=self.parts[part : part + 1])


class OriginTracer(SourceView):
    """Lies under a family's own sources, which rename, cut and reorder rows.

    Reading row numbers through them shows what they do, so none of them has to say.
    """

    def __init__(self, source: TensorSource) -> None:
        super().__init__(source)
        self._traced: list[tuple[str, int]] | None = None
        self.layers_read: set[str] = set()

    def trace(self, top: TensorSource, layer: str, count: int, cut: Cut | None) -> StoredRows:
        """Of the `count` rows that `top` gives for a layer's weight."""
        rows, self._traced = torch.empty(count, 1, dtype=torch.int64), []
        top.read(f"{layer}.weight", rows, cut)
        (found,), self._traced = self._traced, None
        return StoredRows(*found, rows[:, 0])

    def read(self, name: str, out: torch.Tensor, cut: Cut | None = None) -> None:
        layer = name.removesuffix(".weight")
        self.layers_read.add(layer)
        if self._traced is None:
            self._source.read(name, out, cut)
            return
        outputs = whole_shape(out, cut)[0]
        self._traced.append((layer, outputs))
        out.copy_(part_of(torch.arange(outputs)[:, None], cut))

    def packed(self, layer: str, outputs: int, inputs: int, *, dry: bool) -> Weight | None:
        self.layers_read.add(layer)
        return self._source.packed(layer, outputs, inputs, dry=dry)
