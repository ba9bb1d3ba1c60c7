"""A linear layer on the C++ kernels, and the packing of its weight into their panels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import torch
import torch.nn.functional as F

from dynamo_mm.kernels.cpu.arguments import address, checked, norm_arguments
from dynamo_mm.kernels.cpu.huge_pages import HugePageArena
from dynamo_mm.kernels.ggml import BLOCK_TYPES, BlockWeight
from dynamo_mm.kernels.low_rank import LowRankUpdate, Packed, Selection, joined
from dynamo_mm.kernels.reference import ACTIVATIONS, GATED, Linear, Norm
from dynamo_mm.kernels.weight import MIXED, Weight

_BF16 = torch.bfloat16
_FORMATS = ("float", "int8", "int4", "fp8", "int16", "mixed int8", *BLOCK_TYPES)  # as in jobs.h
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
    native: ModuleType, arena: HugePageArena, weight: Weight, activation: str | None
) -> Panels:
    lanes = native.LANES
    sources = _slots(weight.outputs, activation, lanes)[1].view(-1, 2 * lanes)
    span, group = _spacing(weight, native.LONGEST_INT4_SPAN)
    words = _words(weight.take_outputs(sources[0, :1]), span, group).shape[1]
    data = arena.empty((len(sources), words, 2 * lanes), torch.int32)
    step = max(1, _WORDS_AT_ONCE // (words * 2 * lanes))
    for part, rows in zip(data.split(step), sources.split(step), strict=True):
        packed = _words(weight.take_outputs(rows.flatten()), span, group)
        part.copy_(packed.unflatten(0, rows.shape).transpose(1, 2))
    layout, skipped, columns = str(weight.format), 0, weight.inputs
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


def _slots(outputs: int, activation: str | None, lanes: int) -> tuple[torch.Tensor, torch.Tensor]:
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


class NativeLinear(Linear):
    def __init__(
        self,
        native: ModuleType,
        weight: Panels,
        bias: torch.Tensor | None,
        activation: str | None,
        norm: Norm | None,
    ) -> None:
        self._inputs = weight.inputs
        self._outputs = weight.outputs // (2 if activation in GATED else 1)
        self._slots, sources = _slots(weight.outputs, activation, native.LANES)
        self._weight = weight.data
        words, group, span = weight.data.shape[1], weight.group, weight.span

        self._bias = None if bias is None else bias.float()[sources]
        self._mixing = None if weight.mixing is None else weight.mixing * MIXED**-0.5
        self._order = weight.order
        self._norm = norm
        self._native = native
        self.shape = self._inputs, self._outputs
        self.weights = (
            address(self._weight),
            _FORMATS.index(weight.layout),
            words,
            *self.shape,
            group,
            span,
            weight.spans,
            address(self._mixing),
            address(self._order),
            weight.skipped,
        )
        self.activation = list(ACTIVATIONS).index(activation)
        self.arguments = (
            *self.weights,
            address(self._bias),
            self.activation,
            *norm_arguments(norm, self._inputs),
            0,
            0,
        )

    def adapt(self, selection: Selection, number: int) -> None:
        self._selection = selection
        self.arguments = (*self.arguments[:-2], selection.header.ctypes.data, number)

    def pack(self, updates: Sequence[LowRankUpdate]) -> Packed:
        """A vector of outputs keeps only its own update's columns, so fused layers cost no more."""
        lanes, panels = self._native.LANES, len(self._weight)
        vectors = [self._slots[update.outputs] // lanes for update in updates]
        owners = torch.cat([own.unique() for own in vectors])
        if len(owners.unique()) < len(owners):
            outputs = torch.arange(len(self._slots))
            return self.pack([LowRankUpdate(outputs, *joined(updates, len(outputs)))])
        rank = max(len(update.down) + len(update.down) % 2 for update in updates)
        width = -(-rank * len(updates) // (2 * lanes)) * 2 * lanes
        down = torch.zeros(width, self._inputs + self._inputs % 2, dtype=_BF16)
        up = torch.zeros(panels * 2 * lanes, rank, dtype=_BF16)
        starts = torch.zeros(2 * panels, dtype=torch.int32)
        for number, (update, own) in enumerate(zip(updates, vectors, strict=True)):
            starts[own] = start = number * rank
            down[start : start + len(update.down), : self._inputs] = update.down
            up[self._slots[update.outputs], : len(update.down)] = update.up.to(_BF16)
        down, up = (
            rows.view(torch.int32).unflatten(0, (-1, 2 * lanes)).transpose(1, 2).contiguous()
            for rows in (down, up)
        )
        return Packed(
            (down, up, starts), (address(down), address(up), address(starts), rank, width)
        )

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        tokens = x.shape[0]
        if residual is None:
            return self._run(x, tokens, torch.empty(tokens, self._outputs, dtype=_BF16), False)
        out = checked(residual, (tokens, self._outputs), _BF16)
        return self._run(x.clone() if x.data_ptr() == out.data_ptr() else x, tokens, out, True)

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        out = torch.empty(len(x), self._outputs, dtype=torch.float32)
        return self._run(x, len(x), out, False)

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        slots = self._slots.index_select(0, ids.flatten())
        out = torch.empty(*ids.shape, self._inputs, dtype=_BF16)
        self._native.rows(*self.weights, slots.data_ptr(), len(slots), out.data_ptr())
        return out

    def _run(self, x: torch.Tensor, tokens: int, out: torch.Tensor, add: bool) -> torch.Tensor:
        x = checked(x, (tokens, self._inputs), _BF16)
        wide, threads = out.dtype is not _BF16, torch.get_num_threads()
        self._native.linear(
            *self.arguments, x.data_ptr(), tokens, out.data_ptr(), add, wide, threads, 0, 0
        )
        return out


def _spacing(weight: Weight, longest_int4_span: int) -> tuple[int, int]:
    """How many inputs share a scale when they are rounded, and how many weights share theirs."""
    if weight.format == "float":
        return 2, 0
    if isinstance(weight, BlockWeight):
        return (16, 16) if weight.type == "Q6_K" else (32, 32)
    longest = longest_int4_span if weight.format == "int4" else max(_SPAN, longest_int4_span)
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
