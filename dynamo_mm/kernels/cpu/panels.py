"""Packs a weight into the panels that the C++ kernels read."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType

import torch
import torch.nn.functional as F

from dynamo_mm.kernels.cpu.float12 import narrowed
from dynamo_mm.kernels.cpu.huge_pages import HugePageArena
from dynamo_mm.kernels.ggml import BLOCK_TYPES, BlockWeight
from dynamo_mm.kernels.reference import GATED
from dynamo_mm.kernels.weight import Weight

# As in jobs.h.
FORMATS = ("float", "int8", "int4", "fp8", "int16", "mixed int8", "float12", *BLOCK_TYPES)
_LEAST_SPAN = 16
_SPAN = 64
_WORDS_AT_ONCE = 1 << 18


def can_multiply(weight: Weight) -> bool:
    """Groups must be whole vectors, which a rank's cut may not leave them."""
    is_whole = weight.group >= weight.inputs or weight.group % _LEAST_SPAN == 0
    return is_whole and weight.offsets is None


@dataclass(frozen=True, eq=False, kw_only=True)
class Panels(Weight):
    """A weight whose `data` is the panels that jobs.h describes. It is only for `NativeLinear`."""

    rows: int
    span: int
    spans: int
    layout: str  # its format, or the type of its blocks
    skipped: int

    @property
    def outputs(self) -> int:
        return self.rows

    def to(self, device: torch.device, dtype: torch.dtype) -> Weight:
        return self


def pack_panels(
    native: ModuleType, arena: HugePageArena, weight: Weight, activation: str | None, narrows: bool
) -> Panels:
    """With `narrows`, floats take 12 bits where that loses nothing."""
    lanes = native.LANES
    sources = slots_of(weight.outputs, activation, lanes)[1].view(-1, 2 * lanes)
    span, group = _spacing(weight, native.LONGEST_SPAN)
    words = _words(weight.take_outputs(sources[0, :1]), span, group).shape[1]
    step = max(1, _WORDS_AT_ONCE // (words * 2 * lanes))

    def parts() -> Iterator[torch.Tensor]:
        for rows in sources.split(step):
            packed = _words(weight.take_outputs(rows.flatten()), span, group)
            yield packed.unflatten(0, rows.shape).transpose(1, 2)

    layout, skipped, columns = "float12", 0, weight.inputs
    narrows &= weight.format == "float" and weight.inputs % 8 == 0
    if (data := narrowed(parts(), arena) if narrows else None) is None:
        layout, data = weight.format, arena.empty((len(sources), words, 2 * lanes), torch.int32)
        for place, part in zip(data.split(step), parts(), strict=True):
            place.copy_(part)
    if weight.format == "int8" and weight.mixing is not None:
        layout = "mixed int8"
    if isinstance(weight, BlockWeight):
        layout, skipped = weight.type, weight.skipped
        weights, size, _ = BLOCK_TYPES[layout]
        columns = weight.data.shape[1] // size * weights
        columns += columns % 64
    return Panels(
        weight.format,
        data,
        weight.inputs,
        group=group,
        order=weight.order,
        mixing=weight.mixing,
        rows=weight.outputs,
        span=span,
        spans=-(-columns // span),
        layout=layout,
        skipped=skipped,
    )


def slots_of(outputs: int, activation: str | None, lanes: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each output's slot in the panels, and each slot's output."""
    slots = torch.arange(outputs)
    if activation in GATED:
        column, is_up = slots % (outputs // 2), slots // (outputs // 2)
        slots = column + (column // lanes + is_up) * lanes
    panels = int(slots.max()) // (2 * lanes) + 1
    # Spare slots repeat the first output, and are never stored.
    sources = torch.zeros(panels * 2 * lanes, dtype=torch.int64)
    sources[slots] = torch.arange(outputs)
    return slots, sources


def _spacing(weight: Weight, longest_span: int) -> tuple[int, int]:
    """How many inputs share a scale when they are rounded, and how many weights share theirs."""
    if weight.format == "float":
        return 2, 0
    if isinstance(weight, BlockWeight):
        return (16, 16) if weight.type == "Q6_K" else (32, 32)
    longest = longest_span if weight.format == "int4" else max(_SPAN, longest_span)
    span = min(_SPAN, longest)
    if weight.group >= weight.inputs:
        if weight.mixing is not None:  # mixed inputs have no outliers to keep apart
            span = max(n for n in range(span, longest + 1, span) if weight.inputs % n == 0)
        return span, weight.inputs + -weight.inputs % span
    return math.gcd(span, weight.group), weight.group


def _words(weight: Weight, span: int, group: int) -> torch.Tensor:
    """int32 [outputs, words]."""
    if isinstance(weight, BlockWeight):
        return _block_words(weight)
    values = F.pad(weight.levels(), (0, -weight.inputs % span)).contiguous()
    if weight.scales is None:
        return values.view(torch.int32)
    if weight.format == "int4":
        halves = values.view(torch.int32).unflatten(1, (-1, 2))
        words, per_group = halves[..., 0] | halves[..., 1] << 4, group // 8
    else:
        words, per_group = values.view(torch.int32), group * values.itemsize // 4
    heads = (weight.scales.contiguous().view(torch.int32) + 0x80) & ~0xFF | weight.all_zeros()
    groups = F.pad(words, (0, -words.shape[1] % per_group)).unflatten(1, (-1, per_group))
    both = torch.cat([heads[..., None], groups], dim=2).flatten(1)
    return both[:, : heads.shape[1] + words.shape[1]]


def _block_words(weight: BlockWeight) -> torch.Tensor:
    """The units of ggml.h."""
    weights, size, _ = BLOCK_TYPES[weight.type]
    if weight.type == "Q6_K":
        words = F.pad(weight.data.unflatten(1, (-1, size)), (0, 2)).view(torch.int32)
        parts = words.split([16, 16, 8, 8, 4, 1], dim=2)
        return torch.cat([parts[n] for n in (5, 4, 2, 0, 3, 1)], dim=2).flatten(1)
    if weights > 32:
        return weight.data.view(torch.int32)
    pairs = F.pad(weight.data, (0, weight.data.shape[1] % (2 * size))).unflatten(1, (-1, 2, size))
    head = size % 4 or 4
    heads = F.pad(pairs[..., :head], (0, head % 2)).flatten(2).view(torch.int32)
    bodies = pairs[..., head:].contiguous().view(torch.int32)
    if weight.type.startswith("Q5"):
        fifths = bodies[..., 0].contiguous()  # bit 4k + b goes to bit k of byte b
        bodies[..., 0] = sum(((fifths >> 4 * k & 15) * 0x204081 & 0x1010101) << k for k in range(8))
    return torch.cat([heads, bodies.flatten(2)], dim=2).flatten(1)
