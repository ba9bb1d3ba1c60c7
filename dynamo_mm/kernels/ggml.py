"""Weights in the blocks of a GGUF file, whose values are never rounded again."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

from dynamo_mm.kernels.weight import Weight, pack_nibbles

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)

# Of uint8 [blocks, bytes]: levels around the format's MIDDLE, scales and offsets.
_Fields = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]


def _half(blocks: torch.Tensor, at: int) -> torch.Tensor:
    return blocks[:, at : at + 2].contiguous().view(torch.float16).float()


def _bits(data: torch.Tensor, bits: int, run: int) -> torch.Tensor:
    """Each `run` bytes give their lowest `bits`, then their next, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    return (data.unflatten(1, (-1, 1, run)) >> shifts & (1 << bits) - 1).flatten(1)


def _look_up(table: tuple[int, ...], data: torch.Tensor) -> torch.Tensor:
    levels = torch.tensor(table, device=data.device).add(128).to(torch.uint8)
    return levels[_bits(data, 4, 16).int()]


def _plain(blocks: torch.Tensor, *, five_bits: bool, has_offset: bool) -> _Fields:
    levels, scale = _bits(blocks[:, -16:], 4, 16), _half(blocks, 0)
    if five_bits:
        levels += 16 * _bits(blocks[:, -20:-16], 1, 1) + (128 - 16)
    middle = 16 if five_bits else 8
    return levels, scale, _half(blocks, 2) + middle * scale if has_offset else None


def _k(blocks: torch.Tensor, *, five_bits: bool) -> _Fields:
    levels, first, last = _bits(blocks[:, -128:], 4, 32), blocks[:, 4:12], blocks[:, 12:16]
    if five_bits:
        levels += 16 * _bits(blocks[:, 16:48], 1, 32) + (128 - 16)
    halves = first & 63, _bits(last, 4, 4) | first >> 6 << 4
    factors, minima = torch.cat([half.unflatten(1, (2, 4)) for half in halves], 2).unbind(1)
    scales = _half(blocks, 0) * factors
    return levels, scales, (16 if five_bits else 8) * scales - _half(blocks, 2) * minima


def _q6_k(blocks: torch.Tensor) -> _Fields:
    levels = _bits(blocks[:, :128], 4, 64) + 16 * _bits(blocks[:, 128:192], 2, 32) + (128 - 32)
    return levels, _half(blocks, 208) * blocks[:, 192:208].view(torch.int8), None


def _q8_0(blocks: torch.Tensor) -> _Fields:
    return blocks[:, 2:] ^ 128, _half(blocks, 0), None


def _iq4_nl(blocks: torch.Tensor) -> _Fields:
    return _look_up(_NONLINEAR, blocks[:, 2:]), _half(blocks, 0), None


def _iq4_xs(blocks: torch.Tensor) -> _Fields:
    factors = _bits(blocks[:, 4:8], 4, 1) + 16 * _bits(blocks[:, 2:4], 2, 1) - 32.0
    return _look_up(_NONLINEAR, blocks[:, 8:]), _half(blocks, 0) * factors, None


def _mxfp4(blocks: torch.Tensor) -> _Fields:
    return _look_up(_FP4, blocks[:, 1:]), torch.exp2(blocks[:, :1] - 128.0), None


class BlockType(NamedTuple):
    weights: int
    size: int  # in bytes
    fields: Callable[[torch.Tensor], _Fields]


# By the names of `gguf.GGMLQuantizationType`, in the order of `Format` in jobs.h.
BLOCK_TYPES = {
    "Q4_0": BlockType(32, 18, partial(_plain, five_bits=False, has_offset=False)),
    "Q4_1": BlockType(32, 20, partial(_plain, five_bits=False, has_offset=True)),
    "Q5_0": BlockType(32, 22, partial(_plain, five_bits=True, has_offset=False)),
    "Q5_1": BlockType(32, 24, partial(_plain, five_bits=True, has_offset=True)),
    "Q8_0": BlockType(32, 34, _q8_0),
    "Q4_K": BlockType(256, 144, partial(_k, five_bits=False)),
    "Q5_K": BlockType(256, 176, partial(_k, five_bits=True)),
    "Q6_K": BlockType(256, 210, _q6_k),
    "IQ4_NL": BlockType(32, 18, _iq4_nl),
    "IQ4_XS": BlockType(256, 136, _iq4_xs),
    "MXFP4": BlockType(32, 17, _mxfp4),
}


def block_weight(blocks: torch.Tensor, type: str) -> "BlockWeight":
    """A view of uint8 [..., bytes of a row]. The leading axes, such as experts, become outputs."""
    weights, size, _ = BLOCK_TYPES[type]
    if blocks.dtype != torch.uint8 or blocks.shape[-1] % size:
        raise ValueError(f"a row of {type} must be whole blocks of {size} bytes")
    return BlockWeight(
        "blocks", blocks.flatten(0, -2), blocks.shape[-1] // size * weights, type=type
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class BlockWeight(Weight):
    """`data` is the file's bytes."""

    type: str
    skipped: int = 0  # columns before the first input, where a cut fell inside a block

    def unpacked(self) -> Weight:
        _, size, fields = BLOCK_TYPES[self.type]
        blocks = self.data.reshape(-1, size)
        levels, scales, offsets = (
            None if part is None else part.unflatten(0, (self.outputs, -1)).flatten(1)
            for part in fields(blocks)
        )
        assert levels is not None
        assert scales is not None
        columns, is_int4 = levels.shape[1], self.type.startswith("Q4")
        whole = Weight(
            "int4" if is_int4 else "int8",
            pack_nibbles(levels) if is_int4 else levels,
            columns,
            scales,
            group=columns // scales.shape[1],
            offsets=offsets,
        )
        if columns != self.inputs:
            whole = whole.take_inputs(range(self.skipped, self.skipped + self.inputs))
        return replace(whole, order=self.order)

    def dense(self, dtype: torch.dtype) -> torch.Tensor:
        if self.data.is_meta or not self.outputs:
            return self.data.new_empty(self.outputs, self.inputs, dtype=dtype)
        return self.unpacked().dense(dtype)

    def take_inputs(self, part: range) -> Weight:
        """A view of the blocks that hold them."""
        if self.order is not None:
            return super().take_inputs(part)
        weights, size, _ = BLOCK_TYPES[self.type]
        first, skipped = divmod(self.skipped + part.start, weights)
        data = self.data[:, first * size : -(-(self.skipped + part.stop) // weights) * size]
        return replace(self, data=data, inputs=len(part), skipped=skipped)

    def scaled(self, factors: torch.Tensor) -> Weight:
        return self.unpacked().scaled(factors)

    def joins(self, other: Weight) -> bool:
        if not isinstance(other, BlockWeight):
            return False
        return (other.type, other.skipped) == (self.type, self.skipped) and super().joins(other)
