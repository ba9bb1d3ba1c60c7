"""The kernels' contracts, in plain torch. Tuned versions subclass these and are tested on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F

from dynamo_mm.kernels import gathering
from dynamo_mm.kernels.batch import AttentionBatch
from dynamo_mm.kernels.weight import Weight

# A packed weight is widened this much at a time, so that no large one is ever whole in floats.
_WIDENED_VALUES = 1 << 22


def _swiglu(x: torch.Tensor) -> torch.Tensor:
    gate, up = x.chunk(2, dim=-1)
    return F.silu(gate) * up


ACTIVATIONS: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
    "swiglu": _swiglu,
}


@dataclass(frozen=True, eq=False)
class Norm:
    """A normalization over the last axis."""

    weight: torch.Tensor
    bias: torch.Tensor | None
    eps: float
    kind: Literal["rms", "layer"] = "rms"

    def to(self, device: torch.device, dtype: torch.dtype) -> "Norm":
        weight = self.weight.detach().to(device, dtype).contiguous()
        bias = None if self.bias is None else self.bias.detach().to(device, dtype).contiguous()
        return Norm(weight, bias, self.eps, self.kind)


def normalize(x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    if norm is None:
        return x
    function = F.layer_norm if norm.kind == "layer" else F.rms_norm
    y = function(x.float(), x.shape[-1:], norm.weight.float(), eps=norm.eps)
    return (y if norm.bias is None else y + norm.bias).to(x.dtype)


def rotate(x: torch.Tensor, rotary: torch.Tensor | None) -> torch.Tensor:
    """Rotate-half rotary on `x` [tokens, heads, head_dim]."""
    if rotary is None:
        return x
    cos, sin = rotary.unsqueeze(1).chunk(2, dim=-1)
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)


class Linear:
    """`residual + activation(norm(x) @ weight.T + bias)`."""

    def __init__(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        activation: str | None,
        norm: Norm | None,
    ) -> None:
        self._weight = weight
        self._bias = bias
        self._activation = activation
        self._norm = norm

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        """`x` is [tokens, in]. The result may be `residual` itself, changed in place."""
        y = self._activate(self._product(self._normalize(x)))
        return y if residual is None else y.add_(residual)

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        """The same as a call, in float32."""
        return self(x).float()

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        """`weight[ids]`, exact unless quantized, so a tied embedding table is stored once."""
        return F.embedding(ids, self._weight)

    def _product(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self._weight, self._bias)

    def _normalize(self, x: torch.Tensor) -> torch.Tensor:
        return normalize(x, self._norm)

    def _activate(self, y: torch.Tensor) -> torch.Tensor:
        return ACTIVATIONS[self._activation](y)


class PackedLinear(Linear):
    """Widens its weight for each product, which saves memory but not time."""

    def __init__(self, weight: Weight, dtype: torch.dtype, *rest: Any) -> None:
        super().__init__(weight.data, *rest)
        self._packed = weight
        self._dtype = dtype

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        return self._packed.take_outputs(ids).dense(self._dtype)

    def _product(self, x: torch.Tensor) -> torch.Tensor:
        step = max(1, _WIDENED_VALUES // self._packed.inputs)
        slices = (slice(at, at + step) for at in range(0, self._packed.outputs, step))
        parts = [F.linear(x, self._packed.take_outputs(s).dense(self._dtype)) for s in slices]
        y = torch.cat(parts, dim=1)
        return y if self._bias is None else y.add_(self._bias)


@dataclass(eq=False)
class PagedAttention:
    """Per-head norms, rotary, the write of K and V to the pool, and causal attention."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    q_norm: Norm | None
    k_norm: Norm | None

    def __call__(
        self,
        qkv: torch.Tensor,
        rotary: torch.Tensor | None,
        kv: torch.Tensor,
        layer: int,
        batch: AttentionBatch,
    ) -> torch.Tensor:
        """Returns [tokens, heads * head_dim], and may overwrite `qkv`.

        qkv: [tokens, (heads + 2 * kv_heads) * head_dim].
        rotary: float32 [tokens, head_dim], cosines and then sines.
        kv: the whole pool, [blocks, layers, 2, kv_heads, block_size, head_dim]. Slots that were
            never written may hold anything.
        """
        q, k, v = qkv.unflatten(1, (-1, self.head_dim)).split(
            [self.heads, self.kv_heads, self.kv_heads], dim=1
        )
        q = rotate(normalize(q, self.q_norm), rotary)
        k = rotate(normalize(k, self.k_norm), rotary)
        gathering.store(torch.stack([k, v], dim=1), kv, layer, batch)
        return gathering.attend(q, kv, layer, batch, self.scale, causal=True)


@dataclass(eq=False)
class CrossAttention:
    """Keys and values that are written to the pool once, and queries that see all of them.

    `kv` is as in `PagedAttention`, and every head has its own keys.
    """

    heads: int
    head_dim: int

    def write(
        self, rows: torch.Tensor, kv: torch.Tensor, layer: int, batch: AttentionBatch
    ) -> None:
        """`rows` is [tokens, 2 * heads * head_dim], the last keys and values of each context."""
        gathering.store(rows.unflatten(1, (2, self.heads, -1)), kv, layer, batch)

    def read(
        self, queries: torch.Tensor, kv: torch.Tensor, layer: int, batch: AttentionBatch
    ) -> torch.Tensor:
        """`queries` and the result are [tokens, heads * head_dim]."""
        q = queries.unflatten(1, (self.heads, -1))
        return gathering.attend(q, kv, layer, batch, self.head_dim**-0.5, causal=False)


class Layer(NamedTuple):
    """Of a Llama-like decoder. `output` and `down` add to the residual."""

    qkv: Linear
    attend: PagedAttention
    output: Linear
    gate_up: Linear
    down: Linear


# Takes x, which it may overwrite, and the rotary table, the KV pool and the batch.
Stack = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, AttentionBatch], torch.Tensor]


class Kernels:
    """Builds layers for one device and dtype. Weights are moved and converted as needed."""

    #: The arrangement inside one (block, layer, K or V, head) cell. Peers must agree on it.
    kv_layout = "token-major"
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
        """`weight` is [out, in]; for "swiglu" it is [gate; up] and the output half as wide."""
        if activation not in ACTIVATIONS:
            raise ValueError(f"activation {activation!r} is not one of {list(ACTIVATIONS)}")
        weight = weight if isinstance(weight, Weight) else Weight.of(weight)
        return self._linear(
            weight.to(self.device, self.dtype),
            None if bias is None else bias.detach().to(self.device, self.dtype),
            activation,
            self._place(norm),
        )

    def norm(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        return normalize(x, norm.to(self.device, torch.float32))

    def attention(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        scale: float,
        q_norm: Norm | None = None,
        k_norm: Norm | None = None,
    ) -> PagedAttention:
        if heads % kv_heads:
            raise ValueError(f"{heads} heads cannot share {kv_heads} KV heads evenly")
        return self._attention(
            heads, kv_heads, head_dim, scale, self._place(q_norm), self._place(k_norm)
        )

    def stack(self, layers: Sequence[Layer]) -> Stack | None:
        """All `layers` in one call, where that is faster than calling each."""
        return None

    def cross_attention(self, heads: int, head_dim: int) -> CrossAttention:
        return CrossAttention(heads, head_dim)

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

    def _attention(self, *settings: Any) -> PagedAttention:
        return PagedAttention(*settings)

    def _linear(self, weight: Weight, *rest: Any) -> Linear:
        if weight.format == "float":
            return Linear(weight.data, *rest)
        return PackedLinear(weight, self.dtype, *rest)

    def _place(self, norm: Norm | None) -> Norm | None:
        return None if norm is None else norm.to(self.device, torch.float32)
