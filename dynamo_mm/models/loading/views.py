"""Sources that show another's tensors in the form that our layers read."""

from collections.abc import Mapping
from itertools import accumulate

import torch

from dynamo_mm.kernels import Weight
from dynamo_mm.models.loading.checkpoint import Cut, TensorSource


class SourceView(TensorSource):
    def __init__(self, source: TensorSource) -> None:
        self._source = source

    def __contains__(self, name: str) -> bool:
        return name in self._source

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._source.shape(name)

    def digest(self) -> bytes:
        return self._source.digest()


class SplitLayers(SourceView):
    """Shows each layer named `joined` as its parts, so that a rank can take its share of each."""

    def __init__(self, source: TensorSource, joined: str, widths: Mapping[str, int]) -> None:
        super().__init__(source)
        self._joined, self._outputs = joined, sum(widths.values())
        ends = zip(widths.items(), accumulate(widths.values()), strict=True)
        self._rows = {part: range(end - width, end) for (part, width), end in ends}

    def read(self, name: str, out: torch.Tensor, cut: Cut | None = None) -> None:
        parent, _, part = name.removesuffix(".weight").rpartition(".")
        if rows := self._rows.get(part):
            own = rows[cut.part.start : cut.part.stop] if cut else rows
            name, cut = f"{parent}.{self._joined}.weight", Cut(0, own, self._outputs)
        self._source.read(name, out, cut)

    def packed(self, layer: str, outputs: int, inputs: int, *, dry: bool) -> Weight | None:
        parent, _, part = layer.rpartition(".")
        if not (rows := self._rows.get(part)):
            return self._source.packed(layer, outputs, inputs, dry=dry)
        joined = self._source.packed(f"{parent}.{self._joined}", self._outputs, inputs, dry=dry)
        return joined and joined.take_outputs(slice(rows.start, rows.stop))


class PairedRotary(SourceView):
    """Some models rotate neighbouring channels of a head, and the kernels rotate its two halves.

    Reordering the channels of both queries and keys leaves their products as they were.
    """

    def __init__(self, source: TensorSource, head_dim: int) -> None:
        super().__init__(source)
        self._pairs = head_dim // 2

    def read(self, name: str, out: torch.Tensor, cut: Cut | None = None) -> None:
        self._source.read(name, out, cut)
        if (".q_proj." in name or ".k_proj." in name) and not out.is_meta:
            out.copy_(self._reordered(out))

    def packed(self, layer: str, outputs: int, inputs: int, *, dry: bool) -> Weight | None:
        weight = self._source.packed(layer, outputs, inputs, dry=dry)
        if weight and layer.endswith((".q_proj", ".k_proj")):
            return weight.take_outputs(self._reordered(torch.arange(outputs)))
        return weight

    def _reordered(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.unflatten(0, (-1, self._pairs, 2)).transpose(1, 2).flatten(0, 2)
