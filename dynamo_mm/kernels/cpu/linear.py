"""A linear layer on the C++ kernels."""

from collections.abc import Sequence
from types import ModuleType

import torch

from dynamo_mm.kernels.cpu.arguments import address, checked, norm_arguments
from dynamo_mm.kernels.cpu.panels import FORMATS, Panels, slots_of
from dynamo_mm.kernels.low_rank import LowRankUpdate, Packed, Selection, joined
from dynamo_mm.kernels.reference import ACTIVATIONS, GATED, Linear, Norm
from dynamo_mm.kernels.weight import MIXED

_BF16 = torch.bfloat16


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
        self._slots, sources = slots_of(weight.outputs, activation, native.LANES)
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
            FORMATS.index(weight.layout),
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
