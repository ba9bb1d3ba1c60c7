"""The kernels' contracts, in plain torch. Tuned versions subclass these and are tested on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F

from dynamo_mm.kernels import gathering
from dynamo_mm.kernels.batch import AttentionBatch, Reach
from dynamo_mm.kernels.weight import Weight

# A packed weight is widened this much at a time, so that no large one is ever whole in floats.
_WIDENED_VALUES = 1 << 22


def _gated(function: Callable[[torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
    gate, up = x.chunk(2, dim=-1)
    return function(gate) * up


ACTIVATIONS: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda x: x,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
    "relu2": lambda x: x.relu().square(),
    "swiglu": partial(_gated, F.silu),
    "geglu": partial(_gated, partial(F.gelu, approximate="tanh")),
}
# Their weight is [gate; up], and their output half as wide.
GATED = ("swiglu", "geglu")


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
    """Rotate-half rotary on as many of `x` [tokens, heads, head_dim] as `rotary` is wide."""
    if rotary is None:
        return x
    cos, sin = rotary.unsqueeze(1).chunk(2, dim=-1)
    half = cos.shape[-1]
    low, high, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1).to(x.dtype)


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


class SideBySide(Linear):
    """A fused layer whose parts the checkpoint packs differently."""

    def __init__(self, parts: Sequence[Linear], activation: str | None) -> None:
        self.parts, self.activation = parts, activation

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        y = ACTIVATIONS[self.activation](torch.cat([part(x) for part in self.parts], dim=1))
        return y if residual is None else y.add_(residual)


@dataclass(eq=False)
class PagedAttention:
    """Per-head norms, rotary, the write of K and V to the pool, and attention within a reach."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm: Norm | None = None
    reach: Reach = field(default_factory=Reach)
    soft_cap: float = 0.0  # scaled scores become `soft_cap * tanh(score / soft_cap)`
    gated: bool = False  # each query is followed by gates, whose sigmoids multiply its result
    reads: bool = True  # if not, there are no queries
    writes: bool = True  # if not, there are no keys and values: another has written them

    @property
    def widths(self) -> list[int]:
        """Of the queries with their gates, and of the keys and values."""
        heads = self.reads * (1 + self.gated) * self.heads, self.writes * 2 * self.kv_heads
        return [count * self.head_dim for count in heads]

    def __call__(
        self,
        qkv: torch.Tensor,
        rotary: torch.Tensor | None,
        kv: torch.Tensor,
        layer: int,
        batch: AttentionBatch,
    ) -> torch.Tensor:
        """Returns [tokens, heads * head_dim] if it reads, and may overwrite `qkv`.

        qkv: [tokens, sum(widths)].
        rotary: float32 [tokens, up to head_dim], cosines and then sines.
        kv: the whole pool, as in `CacheView`. Slots that were never written may hold anything.
        """
        queries, fresh = qkv.split(self.widths, dim=1)
        if self.writes:
            k, v = fresh.unflatten(1, (2, self.kv_heads, -1)).unbind(1)
            k, v = rotate(normalize(k, self.k_norm), rotary), normalize(v, self.v_norm)
            gathering.store(torch.stack([k, v], dim=1), kv, layer, batch)
        if not self.reads:
            return queries
        q = queries.unflatten(1, (self.heads, -1))[..., : self.head_dim]
        q = rotate(normalize(q, self.q_norm), rotary)
        out = gathering.attend(q, kv, layer, batch, self.reach, self.scale, self.soft_cap)
        return self._gate(out.flatten(1), qkv)

    def _gate(self, out: torch.Tensor, qkv: torch.Tensor) -> torch.Tensor:
        if not self.gated:
            return out
        gates = qkv[:, : self.widths[0]].unflatten(1, (self.heads, 2, -1))[:, :, 1]
        return out.mul_(gates.sigmoid().flatten(1))
