"""The gated delta rule on the C++ kernels."""

from dataclasses import astuple
from types import ModuleType
from typing import Any

import torch

from dynamo_mm.kernels.batch import AttentionBatch
from dynamo_mm.kernels.cpu.arguments import address, checked, state_arguments
from dynamo_mm.kernels.delta import DeltaRule


class NativeDeltaRule(DeltaRule):
    def __init__(self, native: ModuleType, *fields: Any) -> None:
        super().__init__(*fields)
        shape, self._native = self.shape, native
        self._tensors = [
            checked(self.taps.T, (shape.conv_kernel, sum(shape.widths[:3])), torch.float32),
            checked(self.log_rate, (shape.value_heads,), torch.float32),
            checked(self.step_bias, (shape.value_heads,), torch.float32),
            checked(self.gain, (shape.value_dim,), torch.float32),
        ]
        self.arguments = (*astuple(shape), *map(address, self._tensors), self.eps)

    def __call__(
        self,
        x: torch.Tensor,
        rates: torch.Tensor,
        states: torch.Tensor,
        layer: int,
        batch: AttentionBatch,
    ) -> torch.Tensor:
        shape, tokens = self.shape, batch.num_tokens
        x = checked(x, (tokens, sum(shape.widths)), torch.bfloat16)
        rates = checked(rates, (tokens, 2 * shape.value_heads), torch.float32)
        out = x.new_empty(tokens, shape.widths[-1])
        places = *map(address, (x, rates, out)), *self.cache_arguments(states, layer, batch), layer
        self._native.delta(*self.arguments, *places, torch.get_num_threads())
        return out

    def cache_arguments(
        self, states: torch.Tensor, layer: int, batch: AttentionBatch
    ) -> tuple[int, ...]:
        state_shape = self.shape.key_heads, sum(self.shape.state_parts)
        return state_arguments(states, state_shape, layer, batch)
