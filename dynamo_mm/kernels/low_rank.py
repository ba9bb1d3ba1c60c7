"""Linear layers to which, row by row, an adapter adds a product of low rank."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch


class LowRankUpdate(NamedTuple):
    """Before the activation, `y[:, outputs] += norm(x) @ down.T @ up.T`."""

    outputs: torch.Tensor
    down: torch.Tensor
    up: torch.Tensor


class Packed(NamedTuple):
    """One layer's updates, as its backend reads them."""

    tensors: tuple[torch.Tensor, ...]
    fields: tuple[int, int, int, int, int] = (0, 0, 0, 0, 0)  # of LowRank in jobs.h


class Adaptable(Protocol):
    def pack(self, updates: Sequence[LowRankUpdate]) -> Packed: ...


class PackedAdapter:
    def __init__(self, layers: Mapping[int, Packed], count: int) -> None:
        """`layers` are by number, of `count` in all."""
        self.layers = layers
        self.table = np.zeros((count, 5), np.int64)
        for number, packed in layers.items():
            self.table[number] = packed.fields


class Selection:
    """Which rows of the next products get which adapter.

    All layers of a decoder or a tower share one. It keeps its address, so a recorded call and a
    tower's code need not know of adapters.
    """

    def __init__(self) -> None:
        self.runs: Sequence[tuple[slice, PackedAdapter]] = ()
        self.header = np.zeros(2, np.int64)  # Selection in jobs.h

    def choose(self, runs: Sequence[tuple[slice, PackedAdapter]]) -> None:
        """A run may reach past the last row."""
        if runs or self.runs:
            fields = [(rows.start, rows.stop, each.table.ctypes.data) for rows, each in runs]
            self.runs, self._table = runs, np.array(fields, np.int64)
            self.header[:] = len(runs), self._table.ctypes.data


def joined(updates: Sequence[LowRankUpdate], outputs: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The `down` and `up` of one update that does what all of these do."""
    down = torch.cat([update.down for update in updates])
    up = down.new_zeros(outputs, len(down))
    for update, columns in zip(updates, up.split([len(u.down) for u in updates], 1), strict=True):
        columns[update.outputs] = update.up
    return down, up


def add_updates(
    selection: Selection,
    number: int,
    y: torch.Tensor,
    normalized: Callable[[slice], torch.Tensor],
) -> torch.Tensor:
    for rows, adapter in selection.runs:
        if packed := adapter.layers.get(number):
            down, up = packed.tensors
            y[rows].addmm_(normalized(rows) @ down.T, up.T)
    return y
