"""Mamba's state space on the C++ kernels."""

from dataclasses import astuple
from types import ModuleType
from typing import Any

import torch

from dynamo_mm.kernels.batch import AttentionBatch
from dynamo_mm.kernels.cpu.arguments import address, checked, state_arguments
from dynamo_mm.kernels.mamba import StateSpace


class NativeStateSpace(StateSpace):
    def __init__(self, native: ModuleType, *fields: Any) -> None:
        super().__init__(*fields)
        shape, self._native = self.shape, native
        by_head = self.log_rate, self.step_bias, self.skip
        self._tensors = [
            checked(self.taps, (shape.conv_kernel, shape.conv_width), torch.float32),
            checked(self.conv_bias, (shape.conv_width,), torch.float32),
            *(checked(tensor, (shape.heads,), torch.float32) for tensor in by_head),
            checked(self.gain, (shape.inner,), torch.float32),
        ]
        self._fixed = (*astuple(shape), *map(address, self._tensors), *self.step_limits, self.eps)

    def __call__(
        self, x: torch.Tensor, states: torch.Tensor, layer: int, batch: AttentionBatch
    ) -> torch.Tensor:
        shape = self.shape
        x = checked(x, (batch.num_tokens, sum(shape.widths)), torch.bfloat16)
        out = x.new_empty(len(x), shape.inner)
        pool = state_arguments(states, (sum(shape.state_parts),), layer, batch)
        self._native.mamba(
            *self._fixed, address(x), address(out), *pool, layer, torch.get_num_threads()
        )
        return out
