"""The layers of a decoder or a tower that adapters may change, and the adapters that are loaded."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch

from dynamo_mm.kernels import Kernels, Linear, Norm, Weight
from dynamo_mm.kernels.low_rank import Adaptable, LowRankUpdate, PackedAdapter, Selection
from dynamo_mm.models.loading.lora.origins import Origin
from dynamo_mm.protocol.request import LowRank

ALL_ROWS = 1 << 40


class AdapterBank:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._selection = Selection()
        self._layers: list[tuple[Adaptable, Origin]] = []
        self._loaded: dict[bytes, PackedAdapter] = {}

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each stored layer."""
        origins = (origin for _, origin in self._layers)
        return {p.layer: (p.outputs, each.inputs) for each in origins for p in each.parts}

    def add_layer(
        self,
        origin: Origin,
        weight: Weight,
        bias: torch.Tensor | None,
        activation: str | None,
        norm: Norm | None,
    ) -> Linear:
        place = (self._selection, len(self._layers))
        linear: Any = self._kernels.adaptable(weight, bias, activation, norm, place)
        self._layers.append((linear, origin))
        return linear

    def load(self, key: bytes, adapter: Sequence[LowRank]) -> None:
        """Layers of the model's other parts are passed over."""
        by_name = {each.layer: each for each in adapter}
        packed = {
            number: linear.pack(updates)
            for number, (linear, origin) in enumerate(self._layers)
            if (updates := list(_updates(origin, by_name)))
        }
        self._loaded[key] = PackedAdapter(packed, len(self._layers))

    def drop(self, key: bytes) -> None:
        self._loaded.pop(key, None)

    def choose(self, runs: Sequence[tuple[bytes, int]], kept: torch.Tensor | None = None) -> None:
        """`runs` are as `Step.adapters`. With `kept`, only those of their rows are left."""
        if runs and kept is not None:
            ends = kept.cpu().numpy().searchsorted(np.cumsum([count for _, count in runs]))
            runs = list(
                zip((key for key, _ in runs), np.diff(ends, prepend=0).tolist(), strict=True)
            )
        chosen, end = [], 0
        for key, group in groupby(runs, lambda run: run[0]):
            start, end = end, end + sum(count for _, count in group)
            if key:
                chosen.append((slice(start, end), self._loaded[key]))
        self._selection.choose(chosen)


def _updates(origin: Origin, adapter: Mapping[str, LowRank]) -> Iterator[LowRankUpdate]:
    end = 0
    for layer, _, rows in origin.parts:
        start, end = end, end + len(rows)
        if stored := adapter.get(layer):
            up = torch.tensor(stored.up)[rows]
            if origin.factors is not None:
                up *= origin.factors.cpu()[start:end, None]
            yield LowRankUpdate(
                torch.arange(start, end), torch.tensor(stored.down)[:, origin.columns], up
            )
