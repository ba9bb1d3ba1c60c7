"""A linear layer's matrix, packed or not, in one form for every checkpoint and backend."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

import torch
import torch.nn.functional as F

Format = Literal["float", "int8", "int4", "fp8", "int16", "blocks"]
# The zero of an integer format, where a weight brings none of its own.
MIDDLE = {"int8": 128, "int4": 8, "int16": 0}
MIXED = 64
# The largest int16 level. A span of them, times 12-bit inputs, still sums within 32 bits.
LARGEST_INT16 = 16383


def hadamard(values: torch.Tensor) -> torch.Tensor:
    """Rotates each MIXED neighbouring columns. It is its own inverse."""
    return (values.unflatten(-1, (-1, MIXED)) @ _hadamard_matrix().to(values)).flatten(-2)


@cache
def _hadamard_matrix() -> torch.Tensor:
    signs = [[(-1) ** (i & j).bit_count() for j in range(MIXED)] for i in range(MIXED)]
    return torch.tensor(signs, device="cpu") * MIXED**-0.5


def pack_nibbles(levels: torch.Tensor) -> torch.Tensor:
    """Two uint8 levels to a byte, the first in its low half."""
    levels = F.pad(levels, (0, levels.shape[1] % 2))
    return levels[:, 0::2] | levels[:, 1::2] << 4


def unpack_nibbles(data: torch.Tensor) -> torch.Tensor:
    return torch.stack([data & 15, data >> 4], dim=2).flatten(1)


@dataclass(frozen=True, eq=False)
class Weight:
    """[outputs, inputs]. A packed value is `(level - zero) * scale + offset`, or `e4m3 * scale`.

    Those three serve `group` neighbouring columns of one row. The last group may be short.
    Taking and joining do no arithmetic on the meta device, where it would import torch's compiler.
    """

    format: Format
    data: torch.Tensor  # floats, int16, e4m3 bits or uint8 levels (`pack_nibbles` for int4)
    inputs: int
    scales: torch.Tensor | None = None  # float32 [outputs, groups]
    zeros: torch.Tensor | None = None  # uint8 [outputs, groups]; None stands for MIDDLE
    group: int = 0
    order: torch.Tensor | None = None  # int64: the input of each column, if they are shuffled
    # float32 [inputs]. The columns meet `hadamard(inputs * mixing)`, which has no outliers and so
    # rounds well. It is only for kernels that round their inputs, and is neither cut nor joined.
    mixing: torch.Tensor | None = None
    offsets: torch.Tensor | None = None  # float32 [outputs, groups]

    @classmethod
    def of(cls, values: torch.Tensor) -> "Weight":
        return cls("float", values.detach(), values.shape[1])

    @classmethod
    def empty(
        cls, format: Format, outputs: int, inputs: int, group: int, *, has_zeros: bool
    ) -> "Weight":
        """A packed weight on the meta device, whose bytes a dry run counts."""

        def part(width: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
            return torch.empty(outputs, width, dtype=dtype, device="meta")

        data, groups = part(-(-inputs // 2) if format == "int4" else inputs), -(-inputs // group)
        zeros = part(groups) if has_zeros else None
        return cls(format, data, inputs, part(groups, torch.float32), zeros, group)

    @property
    def outputs(self) -> int:
        return self.data.shape[0]

    @property
    def nbytes(self) -> int:
        parts = (self.data, self.scales, self.zeros, self.offsets, self.order)
        return sum(part.nbytes for part in parts if part is not None)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Weight":
        """`dtype` applies to floats only."""
        if self.format == "float":
            return replace(self, data=self.data.to(device, dtype))
        moved = self._with_groups(lambda part: part.to(device).contiguous())
        order = None if self.order is None else self.order.to(device).contiguous()
        return replace(moved, data=self.data.to(device).contiguous(), order=order)

    def unpacked(self) -> "Weight":
        """The same values, in a format other than a file's blocks."""
        return self

    def levels(self) -> torch.Tensor:
        """`data` with one element for each column."""
        return unpack_nibbles(self.data)[:, : self.inputs] if self.format == "int4" else self.data

    def dense(self, dtype: torch.dtype) -> torch.Tensor:
        """The matrix that this stands for, with its columns in the inputs' order."""
        if self.scales is None:
            return self.data.to(dtype)
        levels = F.pad(self.levels(), (0, -self.inputs % self.group)).unflatten(1, (-1, self.group))
        if self.format == "fp8":
            values = levels.view(torch.float8_e4m3fn).float()
        else:
            zeros = MIDDLE[self.format] if self.zeros is None else self.zeros[:, :, None]
            values = levels.float().sub_(zeros)
        values.mul_(self.scales[:, :, None])
        if self.offsets is not None:
            values += self.offsets[:, :, None]
        values = values.flatten(1)[:, : self.inputs]
        if self.mixing is not None:
            values = hadamard(values) * self.mixing
        return (values if self.order is None else values[:, self.order.argsort()]).to(dtype)

    def take_outputs(self, rows: slice | torch.Tensor) -> "Weight":
        """A slice gives a view, and indices a copy."""
        if self.data.is_meta and isinstance(rows, torch.Tensor):
            rows = slice(len(rows))

        def take(part: torch.Tensor) -> torch.Tensor:
            # Brackets would copy byte by byte.
            return (
                part[rows]
                if isinstance(rows, slice)
                else part.index_select(0, rows.to(part.device))
            )

        return replace(self._with_groups(take), data=take(self.data))

    def take_inputs(self, part: range) -> "Weight":
        """A cut inside a group makes all groups smaller."""
        if self.format == "float":
            return Weight.of(self.data[:, part.start : part.stop])
        if self.order is not None:
            raise ValueError("its inputs are grouped out of order, so they cannot be divided")
        in_one_group = part.start // self.group == (part.stop - 1) // self.group
        group = len(part) if in_one_group else math.gcd(self.group, part.start)
        if self.data.is_meta:
            has_zeros = self.zeros is not None
            return Weight.empty(self.format, self.outputs, len(part), group, has_zeros=has_zeros)
        data = self.levels()[:, part.start : part.stop]
        data = pack_nibbles(data) if self.format == "int4" else data.contiguous()
        return replace(self._regrouped(part, group), data=data, inputs=len(part))

    def scaled(self, factors: torch.Tensor) -> "Weight":
        """Each output times its factor."""
        if self.scales is None:
            return replace(self, data=self.data * factors[:, None].to(self.data))
        column = factors[:, None].to(self.scales)
        return self._with_groups(lambda part: part * column if part.is_floating_point() else part)

    def joins(self, other: "Weight") -> bool:
        if self.format != other.format or self.inputs != other.inputs:
            return False
        if (self.offsets is None) != (other.offsets is None):
            return False
        if self.order is None or other.order is None:
            return self.order is other.order
        return torch.equal(self.order, other.order)

    @staticmethod
    def join(parts: Sequence["Weight"]) -> "Weight":
        """One weight with the outputs of all, for a fused product."""
        first = parts[0]
        if len(parts) == 1:
            return first
        if not all(map(first.joins, parts)):
            raise ValueError("they differ in format or in the order of their inputs")
        outputs = sum(part.outputs for part in parts)
        if first.scales is None:
            if first.data.is_meta:
                return replace(first, data=first.data.new_empty(outputs, first.data.shape[1]))
            return replace(first, data=torch.cat([part.data for part in parts]))
        groups = [part.group for part in parts if part.group < part.inputs]
        group = math.gcd(*groups) or first.inputs
        has_zeros = any(part.zeros is not None for part in parts)
        if first.data.is_meta:
            empty = Weight.empty(first.format, outputs, first.inputs, group, has_zeros=has_zeros)
            return replace(empty, order=first.order)
        parts = [part._regrouped(range(first.inputs), group) for part in parts]
        data = torch.cat([part.data for part in parts])
        scales = torch.cat([part.scales for part in parts if part.scales is not None])
        zeros = torch.cat([part.all_zeros() for part in parts]) if has_zeros else None
        found = [part.offsets for part in parts if part.offsets is not None]
        offsets = torch.cat(found) if found else None
        return replace(first, data=data, scales=scales, zeros=zeros, offsets=offsets, group=group)

    def all_zeros(self) -> torch.Tensor:
        """`zeros`, also where they are implied."""
        assert self.scales is not None
        if self.zeros is not None:
            return self.zeros
        return torch.full_like(self.scales, MIDDLE.get(self.format, 0), dtype=torch.uint8)

    def _regrouped(self, columns: range, group: int) -> "Weight":
        """With the scales and zeros of `columns`, in groups that each lie in one of today's."""
        index = torch.tensor(columns[::group], device=self.data.device) // self.group
        return replace(self._with_groups(lambda part: part[:, index]), group=group)

    def _with_groups(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Weight":
        scales, zeros, offsets = (
            None if part is None else change(part)
            for part in (self.scales, self.zeros, self.offsets)
        )
        return replace(self, scales=scales, zeros=zeros, offsets=offsets)
