"""Where a tensor's blocks lie in a file, and how they were reordered on their way there."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dynamo_mm.errors import StartupError

FLOATS = ("F32", "F16", "BF16")
_VALUES_AT_ONCE = 1 << 22


class Swap(NamedTuple):
    """From `start` on, the file has [..., outer, inner, run] for [..., inner, outer, run]."""

    outer: int
    inner: int
    run: int = 1
    start: int = 0

    def places(self, length: int) -> np.ndarray:
        """The file's place of each original row or column."""
        swapped = np.arange(self.start, length).reshape(-1, *self[:3]).swapaxes(1, 2)
        return np.concatenate([np.arange(self.start), swapped.ravel()])


@dataclass(frozen=True)
class FileTensor:
    path: str
    offset: int
    size: int  # in bytes
    type: str  # as ggml names it
    shape: tuple[int, ...]  # slowest first, as in torch
    rows: Swap | None = None
    columns: Swap | None = None

    def __getitem__(self, part: int | slice) -> "FileTensor":
        """Along the first axis, before any swap."""
        taken, each = range(self.shape[0])[part], self.size // self.shape[0]
        if isinstance(taken, int):
            return replace(self, offset=self.offset + taken * each, size=each, shape=self.shape[1:])
        offset, shape = self.offset + taken.start * each, (len(taken), *self.shape[1:])
        return replace(self, offset=offset, size=len(taken) * each, shape=shape)

    def unpaired(self, head_dim: int) -> "FileTensor":
        """Of queries or keys that the converter ordered for a rope that turns neighbours."""
        return replace(self, rows=Swap(head_dim // 2, 2))

    def blocks(self) -> np.ndarray:
        """uint8 [rows, bytes]. The rows are in their original order, and the columns are not."""
        # Read and not mapped: a file that is cut meanwhile would kill the process.
        data = np.fromfile(self.path, np.uint8, self.size, offset=self.offset)
        if len(data) != self.size:
            raise StartupError(f"{self.path} is cut short")
        data = data.reshape(*self.shape[:1], -1)
        return data[self.rows.places(len(data))] if self.rows else data

    def floats(self) -> np.ndarray:
        """float32, with both swaps undone."""
        from gguf import GGMLQuantizationType, dequantize

        values = dequantize(self.blocks(), GGMLQuantizationType[self.type]).reshape(self.shape)
        return values[:, self.columns.places(self.shape[1])] if self.columns else values

    def slices(self, wanted: range) -> Iterator[np.ndarray]:
        """Those rows of `floats`, a few at a time, because a table can be gigabytes."""
        if self.rows or len(self.shape) == 1:
            yield self.floats()[wanted.start : wanted.stop]
            return
        step = max(1, _VALUES_AT_ONCE // math.prod(self.shape[1:]))
        for start in wanted[::step]:
            yield self[start : min(start + step, wanted.stop)].floats()
