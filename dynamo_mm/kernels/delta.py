"""The gated delta rule (arXiv 2412.06464): its contract, in plain torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from dynamo_mm.kernels.batch import AttentionBatch, CacheView
from dynamo_mm.kernels.operations import Operation, Values

LENGTH_EPS = 1e-6  # added to the squared length of a query or a key
_RUN_TOKENS = 64


@dataclass(frozen=True)
class DeltaShape:
    key_heads: int
    sharing: int  # value heads for each key head
    key_dim: int
    value_dim: int
    conv_kernel: int

    @property
    def value_heads(self) -> int:
        return self.key_heads * self.sharing

    @property
    def widths(self) -> list[int]:
        """Of the queries, the keys, the values and the output's gates."""
        return [self.key_heads * self.key_dim] * 2 + [self.value_heads * self.value_dim] * 2

    @property
    def head_channels(self) -> list[int]:
        """A key head's part of the queries, the keys and the values."""
        return [self.key_dim, self.key_dim, self.sharing * self.value_dim]

    @property
    def state_parts(self) -> list[int]:
        """A key head's state: its channels' last inputs, and a matrix for each value head."""
        matrices = self.sharing * self.key_dim * self.value_dim
        return [(self.conv_kernel - 1) * sum(self.head_channels), matrices]


@dataclass(eq=False)
class DeltaRule:
    """All of a delta-net between its projections. Its tensors are float32.

    Queries, keys and values pass a causal convolution and SiLU. Keys are scaled to a length of 1,
    and queries to `key_dim ** -0.5`. Then for each token and value head, with its matrix S:

        S *= exp(-exp(log_rate) * softplus(a + step_bias))
        S += outer(k, sigmoid(b) * (v - k @ S))
        output = rms_norm(q @ S) * gain * silu(gates)
    """

    shape: DeltaShape
    taps: torch.Tensor  # [queries + keys + values, conv_kernel]
    log_rate: torch.Tensor  # [value_heads]
    step_bias: torch.Tensor
    gain: torch.Tensor  # [value_dim]
    eps: float

    def __call__(
        self,
        x: torch.Tensor,
        rates: torch.Tensor,
        states: torch.Tensor,
        layer: int,
        batch: AttentionBatch,
    ) -> torch.Tensor:
        """Returns [tokens, value_heads * value_dim].

        x: [tokens, sum(widths)].
        rates: float32 [tokens, 2 * value_heads], b and then a.
        states: the whole pool, float32 [slots, layers, key_heads, sum(state_parts)]. The order
            within a head's matrices is the backend's own.
        """
        out = x.new_zeros(len(x), self.shape.widths[-1])
        for first, count, context, source, target in batch.host_table.tolist():
            if not context:
                continue
            state = states[target, layer]
            state = state.zero_() if source < 0 else state.copy_(states[source, layer])
            for start in range(first, first + count, _RUN_TOKENS):
                run = slice(start, min(start + _RUN_TOKENS, first + count))
                out[run] = self._advance(x[run].float(), rates[run], state)
        return out

    def _advance(self, x: torch.Tensor, rates: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
        shape = self.shape
        heads = (shape.key_heads, shape.sharing)
        recent, matrices = state.split(shape.state_parts, dim=1)
        q, k, v = self._convolve(x, recent).split(shape.head_channels, dim=2)
        q, k = (y * (y.square().sum(2, True) + LENGTH_EPS).rsqrt() for y in (q, k))
        b, a = rates.chunk(2, dim=1)
        log_decay = -self.log_rate.exp() * F.softplus(a + self.step_bias)
        y = _scan(
            q[:, None] * shape.key_dim**-0.5,
            k[:, None],
            v.unflatten(2, (shape.sharing, -1)).transpose(1, 2),
            b.sigmoid().T.reshape(*heads, -1, 1),
            log_decay.T.reshape(*heads, -1, 1),
            matrices.unflatten(1, (shape.sharing, shape.key_dim, -1)),
        )
        y = F.rms_norm(y.permute(2, 0, 1, 3), (shape.value_dim,), self.gain, self.eps)
        return y.flatten(1) * F.silu(x[:, -shape.widths[-1] :])

    def _convolve(self, x: torch.Tensor, recent: torch.Tensor) -> torch.Tensor:
        """[key heads, tokens, channels]. It advances `recent`."""
        inputs, taps = self._by_head(x), self._by_head(self.taps.T)
        recent = recent.unflatten(1, (-1, inputs.shape[2]))
        window = torch.cat([recent, inputs], dim=1)
        recent.copy_(window[:, len(x) :])
        total = torch.zeros_like(inputs)
        for shift, tap in enumerate(taps.split(1, dim=1)):
            total.addcmul_(window[:, shift : shift + len(x)], tap)
        return F.silu(total)

    def _by_head(self, rows: torch.Tensor) -> torch.Tensor:
        widths = self.shape.widths[:3]
        parts = rows[:, : sum(widths)].split(widths, dim=1)
        heads = [part.unflatten(1, (self.shape.key_heads, -1)) for part in parts]
        return torch.cat(heads, dim=2).transpose(0, 1)


def _scan(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    strength: torch.Tensor,
    log_decay: torch.Tensor,
    matrix: torch.Tensor,
) -> torch.Tensor:
    """A run of tokens at once. They lie along the last axis but one, and `matrix` is advanced.

    What a token writes depends on what the earlier ones wrote, which is a triangular system.
    """
    so_far = log_decay.cumsum(-2)
    future = torch.ones(v.shape[-2], v.shape[-2], dtype=torch.bool, device=v.device).triu_(1)
    between = (so_far - so_far.mT).masked_fill_(future, -math.inf).exp_()
    missing = strength * (v - so_far.exp() * (k @ matrix))
    overlaps = strength * between * (k @ k.mT)
    written = torch.linalg.solve_triangular(overlaps, missing, upper=False, unitriangular=True)
    y = so_far.exp() * (q @ matrix) + (between * (q @ k.mT)) @ written
    matrix.mul_(so_far[..., -1:, :].exp()).add_((k.mT * between[..., -1:, :]) @ written)
    return y


@dataclass(eq=False)
class Recur(Operation):
    rule: DeltaRule
    source: str
    rates: str
    target: str
    group: int
    layer: int

    uses_cache = True

    def run(self, values: Values, caches: Sequence[CacheView]) -> None:
        pool, batch = caches[self.group]
        x, rates = values[self.source], values[self.rates]
        values[self.target] = self.rule(x, rates, pool, self.layer, batch)
