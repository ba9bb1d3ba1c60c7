"""The Mamba-2 layer (arXiv 2405.21060), whose state lives in the KV blocks.

Each block holds the state as of its last written token. A full block's state never changes, so
whatever shares, moves or drops blocks does the same for the state.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F

from dynamo_mm.kernels import AttentionBatch, Norm
from dynamo_mm.kernels.staging import to_device
from dynamo_mm.models import spans
from dynamo_mm.models.loading.weights import Weights

# Both bound the scratch memory: a run's grows with its square, and each sequence copies its state.
_RUN_TOKENS = 128
_SEQUENCES_AT_ONCE = 16


@dataclass(frozen=True)
class MambaConfig:
    heads: int
    head_dim: int
    groups: int
    state_size: int
    conv_kernel: int
    conv_bias: bool
    bias: bool
    step_limits: tuple[float, float]

    @property
    def inner(self) -> int:
        return self.heads * self.head_dim

    @property
    def conv_width(self) -> int:
        return self.inner + 2 * self.groups * self.state_size

    @property
    def state_parts(self) -> tuple[int, int]:
        """The float32 values of the convolution's last inputs, and of the state space."""
        return (self.conv_kernel - 1) * self.conv_width, self.inner * self.state_size


class Runs(NamedTuple):
    """Equally many tokens of different sequences, each within one block."""

    rows: torch.Tensor  # [sequences, tokens], among the step's tokens
    sources: torch.Tensor  # the block with the state before them
    targets: torch.Tensor
    fresh: torch.Tensor | None  # which of them start a sequence, if any do


def plan_runs(batch: AttentionBatch) -> list[Runs]:
    """In the order in which they must be computed."""
    size, device = batch.block_size, batch.table.device
    decoding = {row for row, count in batch.host_table[:, :2].tolist() if count == 1}
    singles, groups = [], []
    for row, positions, blocks in spans.cut(batch, size):
        for start in positions[::_RUN_TOKENS]:
            source, target = blocks[max(start - 1, 0) // size], blocks[start // size]
            run = (row + start - positions.start, int(source), int(target), start)
            if row in decoding:
                singles.append(run)
            else:
                groups.append((min(_RUN_TOKENS, positions.stop - start), [run]))
    for first in range(0, len(singles), _SEQUENCES_AT_ONCE):
        groups.append((1, singles[first : first + _SEQUENCES_AT_ONCE]))

    plan = []
    for length, runs in groups:
        rows, sources, targets, starts = to_device(torch.tensor(runs), device).T
        rows = rows[:, None] + torch.arange(length, device=device)
        is_any_fresh = any(start == 0 for *_, start in runs)
        plan.append(Runs(rows, sources, targets, starts == 0 if is_any_fresh else None))
    return plan


class Mamba2:
    def __init__(self, name: str, config: MambaConfig, norm: Norm, weights: Weights) -> None:
        self._config = config
        self._eps = norm.eps
        hidden, inner, conv_width = len(norm.weight), config.inner, config.conv_width

        def exact(part: str, *shape: int) -> torch.Tensor:
            return weights.tensor(f"{name}.{part}", *shape, dtype=torch.float32)

        self._widths = [inner, conv_width, config.heads]
        self._input = weights.linear(
            {f"{name}.in_proj": sum(self._widths)}, hidden, bias=config.bias, norm=norm
        )
        self._conv = exact("conv1d.weight", conv_width, 1, config.conv_kernel)
        self._conv_bias = exact("conv1d.bias", conv_width) if config.conv_bias else 0
        self._step_bias = exact("dt_bias", config.heads)
        self._log_rate = exact("A_log", config.heads)
        self._skip = exact("D", config.heads)
        self._gain = exact("norm.weight", inner)
        self._output = weights.linear({f"{name}.out_proj": hidden}, inner, bias=config.bias)

    def __call__(self, x: torch.Tensor, states: torch.Tensor, plan: list[Runs]) -> torch.Tensor:
        """`states` is this layer's float32 [blocks, values]. The result includes the residual."""
        config = self._config
        gates, inputs, steps = self._input(x).split(self._widths, dim=1)
        steps = F.softplus(steps + self._step_bias).clamp_(*config.step_limits)
        y = torch.empty(gates.shape, dtype=torch.float32, device=x.device)
        for rows, sources, targets, fresh in plan:
            state = states.index_select(0, sources)
            if fresh is not None:
                state.masked_fill_(fresh[:, None], 0)
            recent, memory = state.split(config.state_parts, dim=1)
            y[rows] = self._scan(self._convolve(inputs[rows], recent), steps[rows], memory)
            states.index_copy_(0, targets, state)
        y = y.mul_(F.silu(gates.float())).unflatten(1, (config.groups, -1))
        y = F.rms_norm(y, y.shape[-1:], eps=self._eps).flatten(1).mul_(self._gain)
        return self._output(y.to(x.dtype), x)

    def _convolve(self, inputs: torch.Tensor, recent: torch.Tensor) -> torch.Tensor:
        """`inputs` is [sequences, tokens, width]. Advances `recent`."""
        length, width = inputs.shape[1:]
        recent = recent.unflatten(1, (-1, width))
        window = torch.cat([recent, inputs.float()], dim=1)
        recent.copy_(window[:, length:])
        taps = enumerate(self._conv[:, 0].T)
        products = [window[:, shift : shift + length] * tap for shift, tap in taps]
        return F.silu(sum(products[1:], products[0] + self._conv_bias))

    def _scan(
        self, inputs: torch.Tensor, steps: torch.Tensor, memory: torch.Tensor
    ) -> torch.Tensor:
        """For each token, `memory = decay * memory + step * x ⊗ write`, then `memory @ read`.

        A run is computed at once, as attention within it plus what the memory held before it.
        Axes: sequence n, tokens t and s, group g, head in the group h, channel c, state k.
        """
        config = self._config
        by_head = (config.groups, config.heads // config.groups)
        x = inputs[..., : config.inner].unflatten(-1, (*by_head, config.head_dim))
        writes, reads = inputs[..., config.inner :].unflatten(-1, (2, config.groups, -1)).unbind(2)
        memory = memory.unflatten(1, (*by_head, config.head_dim, config.state_size))
        log_decay = (steps * -self._log_rate.exp()).cumsum(1).unflatten(-1, by_head)
        values = x * steps.unflatten(-1, by_head)[..., None]

        along = log_decay.permute(0, 2, 3, 1)
        between = along[..., :, None] - along[..., None, :]
        future = torch.ones(between.shape[-2:], dtype=torch.bool, device=x.device).triu_(1)
        attention = between.masked_fill_(future, -math.inf).exp_()
        attention *= torch.einsum("ntgk,nsgk->ngts", reads, writes)[:, :, None]
        y = torch.einsum("ntgk,nghck->ntghc", reads, memory) * log_decay.exp()[..., None]
        y += torch.einsum("nghts,nsghc->ntghc", attention, values)
        y += x * self._skip.view(*by_head, 1)

        remaining = (log_decay[:, -1:] - log_decay).exp()[..., None]
        memory *= log_decay[:, -1].exp()[..., None, None]
        memory += torch.einsum("nsghc,nsgk->nghck", values * remaining, writes)
        return y.flatten(2)
