"""Rounds float weights to integers as they load, as `--quantization` or the kernels ask."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
import torch.nn.functional as F

from dynamo_mm.kernels import Kernels, Norm, Weight
from dynamo_mm.kernels.weight import LARGEST_INT16, MIXED, hadamard, pack_nibbles

_HIGHEST = {"int8": 255, "int4": 15}
# Shares of a group's range to spread the levels over. Few levels gain from clipping the extremes.
_RANGES = {"int8": (1.0,), "int4": (1.0, 0.93, 0.86, 0.78)}
_VALUES_AT_ONCE = 1 << 17  # so that the search stays in the cache
# Up to this hidden size, a model has too few weights to hide their rounding.
_NARROW = 1024
_VOCABULARY = ("embed_tokens", "lm_head")
_GATED = ("gate_proj", "up_proj", "gate_up_proj")


@dataclass(frozen=True)
class Rounding:
    """How the layers of one part of a model are rounded."""

    quantization: str | None = None
    part: Literal["decoder", "tower"] = "decoder"
    hidden_size: int = 0

    def __call__(self, weight: Weight, layer: str, norm: Norm | None, kernels: Kernels) -> Weight:
        """`layer` is its name in the checkpoint, and `norm` the one before it.

        A weight that is already packed stays as it is. On the meta device only the size is right.
        """
        if weight.format != "float":
            return weight
        if self.quantization is None:
            is_table = layer.endswith(_VOCABULARY)
            return _as_int16(weight.data) if kernels.prefers_int16 and not is_table else weight
        format, group = self._choose(layer)
        group = min(group or weight.inputs, weight.inputs)
        if weight.data.is_meta:
            return Weight.empty(format, weight.outputs, weight.inputs, group, has_zeros=True)
        # A norm's factors tell which inputs will be large.
        importance = None if norm is None else _relative(norm.weight.square())
        if format == "int8" and kernels.rounds_inputs and weight.inputs % MIXED == 0:
            return _rounded(weight.data, format, group, mixing=_balance(weight.data, importance))
        return _rounded(weight.data, format, group, importance)

    def _choose(self, layer: str) -> tuple[Literal["int8", "int4"], int | None]:
        """The format, and the inputs to a scale where that is not the whole row."""
        name, narrow = layer.rpartition(".")[2], self.hidden_size <= _NARROW
        # A tower's time goes into arithmetic and not into reading, so 4 bits would save none.
        if self.part == "tower" or self.quantization == "int8":
            return "int8", None
        if narrow:
            return ("int4", 32) if name in _GATED or "experts" in layer else ("int8", None)
        return ("int8", None) if name in _VOCABULARY else ("int4", 128 if name in _GATED else 64)


def _slices(values: torch.Tensor) -> tuple[torch.Tensor, ...]:
    at_once = _VALUES_AT_ONCE if values.is_cpu else _VALUES_AT_ONCE << 7
    return values.split(max(1, at_once // values.shape[1]))


def _as_int16(values: torch.Tensor) -> Weight:
    """A scale is a power of two, so only values far below their row's largest change."""
    levels, scales = torch.empty_like(values, dtype=torch.int16), []
    for rows, out in zip(_slices(values), _slices(levels), strict=True):
        largest = rows.abs().amax(1, True).float().clamp_(min=1e-30)
        scales.append((largest / LARGEST_INT16).log2_().ceil_().exp2_())
        out.copy_((rows / scales[-1]).round_())
    return Weight("int16", levels, values.shape[1], torch.cat(scales), None, values.shape[1])


def _relative(squares: torch.Tensor) -> torch.Tensor:
    return (squares / squares.mean().clamp(min=1e-30)).clamp(min=1e-3)


def _balance(values: torch.Tensor, importance: torch.Tensor | None) -> torch.Tensor:
    """Factors for the inputs that leave each as large, beside the others, as its column is."""
    squares = values.new_zeros(values.shape[1], dtype=torch.float32)
    for part in _slices(values):
        squares += part.float().square().sum(0)
    return (_relative(squares) / (1 if importance is None else importance)) ** 0.25


def _rounded(
    values: torch.Tensor,
    format: Literal["int8", "int4"],
    group: int,
    importance: torch.Tensor | None = None,
    mixing: torch.Tensor | None = None,
) -> Weight:
    def in_groups(rows: torch.Tensor) -> torch.Tensor:
        return F.pad(rows, (0, -inputs % group)).unflatten(-1, (-1, group))

    inputs, parts = values.shape[1], []
    importance = None if importance is None else in_groups(importance)
    for rows in _slices(values):
        rows = rows.float() if mixing is None else hadamard(rows / mixing)
        levels, scales, zeros = _fit(in_groups(rows), format, importance)
        levels = levels.flatten(1)[:, :inputs].to(torch.uint8)
        data = pack_nibbles(levels) if format == "int4" else levels
        parts.append(Weight(format, data, inputs, scales, zeros.to(torch.uint8), group))
    return replace(Weight.join(parts), mixing=mixing)


def _fit(
    groups: torch.Tensor, format: str, importance: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The levels, scales and zeros that leave the least weighted square error."""

    def levels(step: torch.Tensor, zero: torch.Tensor) -> torch.Tensor:
        return torch.addcmul(zero, groups, 1 / step).round_().clamp_(0, highest)

    def weighted(values: torch.Tensor) -> torch.Tensor:
        return values if importance is None else values * importance

    highest = _HIGHEST[format]
    low, high = groups.amin(-1, True).clamp_(max=0), groups.amax(-1, True).clamp_(min=0)
    widest = ((high - low) / highest).clamp_(min=1e-30)
    zero = (-low / widest).round_()
    step = scale = widest
    if len(_RANGES[format]) > 1:
        best = torch.zeros_like(widest)
        for share in _RANGES[format]:
            centered = levels(widest * share, zero).sub_(zero)
            counted = weighted(centered)
            overlap = (counted * groups).sum(-1, True)
            fitted = overlap / (counted * centered).sum(-1, True).clamp_(min=1e-30)
            better = overlap * fitted > best  # the part of the squares that it explains
            best = torch.maximum(best, overlap * fitted)
            step, scale = torch.where(better, widest * share, step), fitted.where(better, scale)
    return levels(step, zero), scale[..., 0], zero[..., 0]
