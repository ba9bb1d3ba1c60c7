"""The Mamba-2 mixer (arXiv 2405.21060)."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from dynamo_mm.kernels.operations import Operation, Product
from dynamo_mm.models.caches import StateGroup
from dynamo_mm.models.layers.recurrent import Scan, convolve
from dynamo_mm.models.layers.specs import Part, Site
from dynamo_mm.models.loading.weights import Weights

# A run's scratch memory grows with its square.
_RUN_TOKENS = 128


@dataclass(frozen=True)
class Mamba(Part):
    name: str
    heads: int
    head_dim: int
    groups: int
    state_size: int
    conv_kernel: int
    conv_bias: bool
    bias: bool
    step_limits: tuple[float, float]
    eps: float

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

    @property
    def widths(self) -> list[int]:
        """Of the gates, the convolution's inputs and the steps."""
        return [self.inner, self.conv_width, self.heads]

    @property
    def remembers(self) -> StateGroup:
        return StateGroup(sum(self.state_parts))

    def load(self, site: Site) -> list[Operation]:
        weights, name, bias = site.weights, self.name, self.bias
        outputs = {f"{name}.in_proj": sum(self.widths)}
        projection = weights.linear(outputs, site.hidden, bias=bias, norm=site.norm)
        advance = _StateSpace(self, weights)
        output = weights.linear({f"{name}.out_proj": site.hidden}, self.inner, bias=bias)
        return [
            Product(projection, site.source, "projected"),
            Scan(advance, _RUN_TOKENS, "projected", "scanned", self.inner, *site.cache),
            Product(output, "scanned", site.target, site.adds),
        ]


class _StateSpace:
    def __init__(self, config: Mamba, weights: Weights) -> None:
        def exact(part: str, *shape: int) -> torch.Tensor:
            return weights.tensor(f"{config.name}.{part}", *shape, dtype=torch.float32)

        self._config = config
        self._conv = exact("conv1d.weight", config.conv_width, 1, config.conv_kernel)
        self._conv_bias = exact("conv1d.bias", config.conv_width) if config.conv_bias else None
        self._step_bias = exact("dt_bias", config.heads)
        self._log_rate = exact("A_log", config.heads)
        self._skip = exact("D", config.heads)
        self._gain = exact("norm.weight", config.inner)

    def __call__(self, projected: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        config = self._config
        gates, inputs, steps = projected.split(config.widths, dim=2)
        steps = F.softplus(steps + self._step_bias).clamp_(*config.step_limits)
        recent, memory = states.split(config.state_parts, dim=1)
        y = self._scan(convolve(inputs, recent, self._conv, self._conv_bias), steps, memory)
        y = y.mul_(F.silu(gates.float())).unflatten(2, (config.groups, -1))
        return F.rms_norm(y, y.shape[-1:], eps=config.eps).flatten(2).mul_(self._gain)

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
