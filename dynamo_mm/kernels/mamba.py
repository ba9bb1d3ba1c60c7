"""The state space of Mamba-2 (arXiv 2405.21060): its contract, in plain torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from dynamo_mm.kernels.batch import HEADER_COLUMNS, AttentionBatch, CacheView
from dynamo_mm.kernels.operations import Operation, Values
from dynamo_mm.kernels.staging import to_device

# Both bound the scratch memory: a run's grows with its square, and each sequence's state is copied.
_RUN_TOKENS = 128
_SEQUENCES_AT_ONCE = 16


@dataclass(frozen=True)
class MambaShape:
    heads: int
    head_dim: int
    groups: int
    state_size: int
    conv_kernel: int

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def conv_width(self) -> int:
        return self.inner + 2 * self.groups * self.state_size

    @property
    def widths(self) -> list[int]:
        """Of the gates, the convolution's inputs and the steps."""
        return [self.inner, self.conv_width, self.heads]

    @property
    def state_parts(self) -> list[int]:
        """The float32 values of the convolution's last inputs, and of the heads' matrices."""
        return [(self.conv_kernel - 1) * self.conv_width, self.inner * self.state_size]


@dataclass(eq=False)
class StateSpace:
    """All of a Mamba layer between its projections. Its tensors are float32.

    A causal convolution and SiLU give each head its x, and each group of heads its `write` and
    `read`. Then for each token and head, with its matrix S:

        step = clamp(softplus(step + step_bias), *step_limits)
        S = exp(-exp(log_rate) * step) * S + outer(step * x, write)
        output = rms_norm((S @ read + skip * x) * silu(gates)) * gain, with a norm for each group
    """

    shape: MambaShape
    taps: torch.Tensor  # [conv_kernel, conv_width]
    conv_bias: torch.Tensor
    log_rate: torch.Tensor  # [heads]
    step_bias: torch.Tensor
    skip: torch.Tensor
    gain: torch.Tensor  # [inner]
    step_limits: tuple[float, float]
    eps: float

    def __call__(
        self, x: torch.Tensor, states: torch.Tensor, layer: int, batch: AttentionBatch
    ) -> torch.Tensor:
        """Returns [tokens, inner].

        x: [tokens, sum(widths)].
        states: the whole pool, float32 [slots, layers, sum(state_parts)]. Each is read from one
            slot and written to another, so a step may be repeated.
        """
        states, out = states[:, layer], x.new_empty(len(x), self.shape.inner)
        singles = batch.table
        if batch.max_query_len > 1 or (x.is_cpu and len(x) == 1 and batch.host_table[0, 2]):
            is_single = (batch.host_table[:, 1] == 1) & (len(x) > 1)
            singles = singles[to_device(np.flatnonzero(is_single), x.device)]
            for first, count, _, source, target in batch.host_table[~is_single].tolist():
                state = states[target]
                state = state.zero_() if source < 0 else state.copy_(states[source])
                for start in range(first, first + count, _RUN_TOKENS):
                    run = slice(start, min(start + _RUN_TOKENS, first + count))
                    out[run] = self._advance(x[None, run], state[None])[0]
        for at in range(0, len(singles), _SEQUENCES_AT_ONCE):
            self._decode(singles[at : at + _SEQUENCES_AT_ONCE].long(), x, states, out)
        return out

    def _decode(
        self, table: torch.Tensor, x: torch.Tensor, states: torch.Tensor, out: torch.Tensor
    ) -> None:
        """It reads the table only on the device, so a CUDA graph can hold it."""
        rows, is_padding = table[:, 0], table[:, 2] == 0
        sources, targets = table[:, HEADER_COLUMNS:].T
        state = states.index_select(0, sources.clamp(min=0)).masked_fill_(sources[:, None] < 0, 0)
        result = self._advance(x.index_select(0, rows)[:, None], state)
        out.index_copy_(0, rows, result[:, 0].to(out.dtype))
        states.index_copy_(0, targets.masked_fill(is_padding, len(states) - 1), state)

    def _advance(self, x: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        """`x` is [sequences, tokens, width], and `states` is advanced in place."""
        shape = self.shape
        gates, inputs, steps = x.split(shape.widths, dim=2)
        steps = F.softplus(steps + self.step_bias).clamp_(*self.step_limits)
        recent, memory = states.split(shape.state_parts, dim=1)
        y = self._scan(self._convolve(inputs, recent), steps, memory)
        y = y.mul_(F.silu(gates.float())).unflatten(2, (shape.groups, -1))
        return F.rms_norm(y, y.shape[-1:], eps=self.eps).flatten(2).mul_(self.gain)

    def _convolve(self, inputs: torch.Tensor, recent: torch.Tensor) -> torch.Tensor:
        length, width = inputs.shape[1:]
        recent = recent.unflatten(1, (-1, width))
        window = torch.cat([recent, inputs.float()], dim=1)
        recent.copy_(window[:, length:])
        total = torch.addcmul(self.conv_bias, window[:, :length], self.taps[0])
        for shift, tap in enumerate(self.taps[1:], 1):
            total.addcmul_(window[:, shift : shift + length], tap)
        return F.silu(total)

    def _scan(
        self, inputs: torch.Tensor, steps: torch.Tensor, memory: torch.Tensor
    ) -> torch.Tensor:
        """A run at once, as attention within it plus what the memory held before it.

        Axes: sequence n, tokens t and s, group g, head in the group h, channel c, state k.
        """
        shape = self.shape
        by_head = (shape.groups, shape.heads // shape.groups)
        x = inputs[..., : shape.inner].unflatten(-1, (*by_head, shape.head_dim))
        writes, reads = inputs[..., shape.inner :].unflatten(-1, (2, shape.groups, -1)).unbind(2)
        memory = memory.unflatten(1, (*by_head, shape.head_dim, shape.state_size))
        log_decay = (steps * -self.log_rate.exp()).cumsum(1).unflatten(-1, by_head)
        values = x * steps.unflatten(-1, by_head)[..., None]

        along = log_decay.permute(0, 2, 3, 1)
        between = along[..., :, None] - along[..., None, :]
        future = torch.ones(between.shape[-2:], dtype=torch.bool, device=x.device).triu_(1)
        attention = between.masked_fill_(future, -math.inf).exp_()
        attention *= torch.einsum("ntgk,nsgk->ngts", reads, writes)[:, :, None]
        y = torch.einsum("ntgk,nghck->ntghc", reads, memory) * log_decay.exp()[..., None]
        y += torch.einsum("nghts,nsghc->ntghc", attention, values)
        y += x * self.skip.view(*by_head, 1)

        remaining = (log_decay[:, -1:] - log_decay).exp()[..., None]
        memory *= log_decay[:, -1].exp()[..., None, None]
        memory += torch.einsum("nsghc,nsgk->nghck", values * remaining, writes)
        return y.flatten(2)


@dataclass(eq=False)
class Scan(Operation):
    space: StateSpace
    source: str
    target: str
    group: int
    layer: int

    uses_cache = True

    def run(self, values: Values, caches: Sequence[CacheView]) -> None:
        pool, batch = caches[self.group]
        values[self.target] = self.space(values[self.source], pool, self.layer, batch)
