"""The bfloat16 C++ backend."""

import importlib
from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Any

import torch

from dynamo_mm.kernels.backend import Kernels
from dynamo_mm.kernels.batch import segment_table
from dynamo_mm.kernels.cpu.arguments import checked, norm_arguments
from dynamo_mm.kernels.cpu.attention import NativeAttention, dense_arguments
from dynamo_mm.kernels.cpu.delta import NativeDeltaRule
from dynamo_mm.kernels.cpu.experts import NativeExperts
from dynamo_mm.kernels.cpu.huge_pages import HugePageArena
from dynamo_mm.kernels.cpu.linear import NativeLinear
from dynamo_mm.kernels.cpu.mamba import NativeStateSpace
from dynamo_mm.kernels.cpu.panels import Panels, can_multiply, pack_panels
from dynamo_mm.kernels.cpu.replay import fuse
from dynamo_mm.kernels.delta import DeltaRule, DeltaShape
from dynamo_mm.kernels.experts import Expert, RoutedExperts, Routing
from dynamo_mm.kernels.low_rank import Selection
from dynamo_mm.kernels.operations import Operation
from dynamo_mm.kernels.reference import Linear, Norm
from dynamo_mm.kernels.weight import Weight

_BF16 = torch.bfloat16


@cache
def instruction_sets() -> dict[str, ModuleType]:
    """Those that this processor runs, fastest first. ImportError if the C++ was not built."""
    return importlib.import_module("dynamo_mm.kernels.cpu._native").instruction_sets()


class NativeKernels(Kernels):
    kv_layout = "paired-groups-of-16"
    rounds_inputs = True

    def __init__(self, instruction_set: str) -> None:
        super().__init__(torch.device("cpu"), _BF16, f"C++ kernels for {instruction_set}")
        self.instruction_set = instruction_set
        self._native = instruction_sets()[instruction_set]
        self.prefers_int16 = instruction_set in ("AVX2", "AVX-VNNI", "AVX-512 VNNI")
        self.narrows_floats = instruction_set == "AVX-512 BF16"
        self._arena = HugePageArena()

    def arranged(self, weight: Weight, activation: str | None) -> Weight:
        weight = weight.to(self.device, self.dtype)
        if isinstance(weight, Panels) or not can_multiply(weight):
            return weight
        return pack_panels(self._native, self._arena, weight, activation, self.narrows_floats)

    def adaptable(
        self,
        weight: Weight,
        bias: torch.Tensor | None,
        activation: str | None,
        norm: Norm | None,
        place: tuple[Selection, int],
    ) -> Linear:
        weight = self.arranged(weight, activation)
        if not isinstance(weight, Panels):
            return super().adaptable(weight, bias, activation, norm, place)
        linear = self.linear(weight, bias, activation=activation, norm=norm)
        assert isinstance(linear, NativeLinear)
        linear.adapt(*place)
        return linear

    def norm(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        x, norm = checked(x, x.shape, _BF16), norm.to(self.device, torch.float32)
        width, out = x.shape[-1], torch.empty_like(x)
        rows = (x.data_ptr(), x.numel() // width, width, out.data_ptr(), False)
        self._native.norm(*norm_arguments(norm, width), *rows, torch.get_num_threads())
        return out

    def dense_attention(
        self,
        qkv: torch.Tensor,
        heads: int,
        segment_lens: Sequence[int],
        rotary: torch.Tensor | None = None,
    ) -> torch.Tensor:
        head_dim = qkv.shape[1] // (3 * heads)
        attention = self._attention(heads, heads, head_dim, head_dim**-0.5)
        table = segment_table(segment_lens)
        return attention.run(qkv, sum(segment_lens), rotary, dense_arguments(table))

    def moe(self, experts: Sequence[Expert], first: int, routing: Routing) -> RoutedExperts:
        pairs: Any = experts
        if pairs and all(isinstance(linear, NativeLinear) for pair in pairs for linear in pair):
            return NativeExperts(self._native, pairs, first, routing)
        return super().moe(experts, first, routing)

    def delta_rule(self, shape: DeltaShape, *fields: Any) -> DeltaRule:
        return NativeDeltaRule(self._native, shape, *fields)

    def state_space(self, *fields: Any) -> NativeStateSpace:
        return NativeStateSpace(self._native, *fields)

    def fuse(self, operations: Sequence[Operation]) -> Sequence[Operation]:
        return list(fuse(self._native, operations))

    def _attention(self, *settings: Any, **options: Any) -> NativeAttention:
        attention = NativeAttention(*settings, **options)
        attention.native = self._native
        return attention

    def _linear(self, weight: Weight, *rest: Any) -> Linear:
        weight = self.arranged(weight, activation=rest[1])
        if not isinstance(weight, Panels):
            return super()._linear(weight, *rest)
        return NativeLinear(self._native, weight, *rest)
