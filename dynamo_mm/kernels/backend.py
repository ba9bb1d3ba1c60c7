"""What a backend builds, in plain torch. The CPU's and the GPU's subclass it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from dynamo_mm.kernels.delta import DeltaRule, DeltaShape
from dynamo_mm.kernels.experts import Expert, RoutedExperts, Routing
from dynamo_mm.kernels.low_rank import LowRankUpdate, Packed, Selection, add_updates, joined
from dynamo_mm.kernels.mamba import StateSpace
from dynamo_mm.kernels.operations import Normalize, Operation
from dynamo_mm.kernels.reference import (
    ACTIVATIONS,
    Linear,
    Norm,
    PackedLinear,
    PagedAttention,
    normalize,
    rotate,
)
from dynamo_mm.kernels.weight import Weight


class AdaptedLinear(Linear):
    """Any backend's layer, with the adapters' updates and then the activation in torch."""

    def __init__(
        self,
        kernels: "Kernels",
        weight: Weight,
        bias: torch.Tensor | None,
        activation: str | None,
        norm: Norm | None,
        place: tuple[Selection, int],
    ) -> None:
        self._base = kernels.linear(weight, bias, norm=norm)
        self._activation = activation
        self._norm = norm and norm.to(kernels.device, torch.float32)
        self._kernels, self._outputs, self._place = kernels, weight.outputs, place

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        if not (self._place[0].runs or self._activation):
            return self._base(x, residual)
        y = add_updates(*self._place, self._base(x), lambda rows: self._normalize(x[rows]))
        y = self._activate(y)
        return y if residual is None else y.add_(residual)

    def pack(self, updates: Sequence[LowRankUpdate]) -> Packed:
        device, dtype = self._kernels.device, self._kernels.dtype
        return Packed(tuple(part.to(device, dtype) for part in joined(updates, self._outputs)))


class Kernels:
    """Builds layers for one device and dtype. Weights are moved and converted as needed."""

    #: The arrangement inside one (block, layer, K or V, head) cell. Peers must agree on it.
    kv_layout = "token-major"
    #: Whether attention takes a pool of int8.
    narrow_kv = True
    #: Whether attention reads its table on the device, as a replayed CUDA graph has to.
    capturable = False
    #: Whether a product with integer weights rounds its inputs to integers too.
    rounds_inputs = False
    #: Whether weights are multiplied faster as int16, which is as precise, than as floats.
    prefers_int16 = False

    def __init__(self, device: torch.device, dtype: torch.dtype, description: str) -> None:
        self.device = device
        self.dtype = dtype
        self.description = description

    def linear(
        self,
        weight: Weight | torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        activation: str | None = None,
        norm: Norm | None = None,
    ) -> Linear:
        """`weight` is [out, in]."""
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation {activation!r} is not one of {list(ACTIVATIONS)}")
        weight = weight if isinstance(weight, Weight) else Weight.of(weight)
        return self._linear(
            weight.to(self.device, self.dtype),
            None if bias is None else bias.detach().to(self.device, self.dtype),
            activation,
            self._place(norm),
        )

    def arranged(self, weight: Weight, activation: str | None) -> Weight:
        """The slow part of `linear`, which takes the result too, so that it can be stored."""
        return weight

    def adaptable(
        self,
        weight: Weight,
        bias: torch.Tensor | None,
        activation: str | None,
        norm: Norm | None,
        place: tuple[Selection, int],
    ) -> Linear:
        """As `linear`, but `Adaptable`. `place` has its number among its selection's layers."""
        return AdaptedLinear(self, weight, bias, activation, norm, place)

    def norm(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        return normalize(x, norm.to(self.device, torch.float32))

    def normalizing(self, norm: Norm, source: str, target: str, adds: bool = False) -> Normalize:
        return Normalize(self.norm, norm.to(self.device, torch.float32), source, target, adds)

    def attention(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        scale: float,
        q_norm: Norm | None = None,
        k_norm: Norm | None = None,
        v_norm: Norm | None = None,
        **options: Any,
    ) -> PagedAttention:
        """`options` are the other fields of `PagedAttention`."""
        if heads % kv_heads:
            raise ValueError(f"{heads} heads cannot share {kv_heads} KV heads evenly")
        norms = map(self._place, (q_norm, k_norm, v_norm))
        return self._attention(heads, kv_heads, head_dim, scale, *norms, **options)

    def moe(self, experts: Sequence[Expert], first: int, routing: Routing) -> RoutedExperts:
        """Routed experts from number `first` on, made by `linear` without bias or norm."""
        return RoutedExperts(experts, first, routing)

    def delta_rule(self, shape: DeltaShape, *fields: Any) -> DeltaRule:
        """Its tensors are on the device already."""
        return DeltaRule(shape, *fields)

    def state_space(self, *fields: Any) -> StateSpace:
        """Its tensors are on the device already."""
        return StateSpace(*fields)

    def fuse(self, operations: Sequence[Operation]) -> Sequence[Operation]:
        """The same work in fewer operations, where that is faster."""
        return operations

    def dense_attention(
        self,
        qkv: torch.Tensor,
        heads: int,
        segment_lens: Sequence[int],
        rotary: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Non-causal attention within each segment of `qkv` [tokens, 3 * heads * head_dim]."""
        q, k, v = qkv.unflatten(1, (3, heads, -1)).unbind(1)
        out = torch.empty_like(q, memory_format=torch.contiguous_format)
        parts = (rotate(q, rotary), rotate(k, rotary), v, out)
        split = (part[None].transpose(1, 2).split(list(segment_lens), dim=2) for part in parts)
        for queries, keys, values, result in zip(*split, strict=True):
            result.copy_(F.scaled_dot_product_attention(queries, keys, values))
        return out.flatten(1)

    def _attention(self, *settings: Any, **options: Any) -> PagedAttention:
        return PagedAttention(*settings, **options)

    def _linear(self, weight: Weight, *rest: Any) -> Linear:
        if weight.format == "float":
            return Linear(weight.data, *rest)
        return PackedLinear(weight, self.dtype, *rest)

    def _place(self, norm: Norm | None) -> Norm | None:
        return None if norm is None else norm.to(self.device, torch.float32)
