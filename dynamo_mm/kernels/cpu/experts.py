"""Routed experts on the C++ kernels."""

from collections.abc import Sequence
from types import ModuleType

import torch

from dynamo_mm.kernels.cpu.arguments import address, checked
from dynamo_mm.kernels.cpu.linear import NativeLinear
from dynamo_mm.kernels.experts import RoutedExperts, Routing

_BF16 = torch.bfloat16


class NativeExperts(RoutedExperts):
    def __init__(
        self,
        native: ModuleType,
        experts: Sequence[tuple[NativeLinear, NativeLinear]],
        first: int,
        routing: Routing,
    ) -> None:
        super().__init__(experts, first, routing)
        self.capturable = True
        self._native = native
        self.hidden, inner = experts[0][0].shape
        self.choices = routing.experts
        activation = experts[0][0].activation
        wanted = (self.hidden, inner), (inner, self.hidden), activation
        if any((up.shape, down.shape, up.activation) != wanted for up, down in experts):
            raise ValueError("a layer's experts must be alike, and their products fit together")
        for part in (routing.favour, routing.factors):
            if part is not None and checked(part, (routing.experts,), torch.float32) is not part:
                raise ValueError("a routing's tensors must be contiguous")
        # Each row is the `Weights` of jobs.h.
        self._ups, self._downs = (
            torch.tensor([linear.weights for linear in side]) for side in zip(*experts, strict=True)
        )
        self.arguments = (
            routing.experts,
            routing.chosen,
            routing.scoring == "softmax",
            routing.normalized,
            routing.scales_inputs,
            routing.scale,
            address(routing.favour),
            address(routing.factors),
            address(self._ups),
            address(self._downs),
            first,
            len(experts),
            activation,
        )

    def __call__(
        self, x: torch.Tensor, logits: torch.Tensor, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        shape = len(x), self.hidden
        x, logits = checked(x, shape, _BF16), checked(logits, (len(x), self.choices), torch.float32)
        out = torch.empty_like(x) if residual is None else checked(residual, shape, _BF16)
        places = x.data_ptr(), logits.data_ptr(), len(x), out.data_ptr(), residual is not None
        self._native.experts(*self.arguments, *places, torch.get_num_threads())
        return out
