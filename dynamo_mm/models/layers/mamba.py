"""Mamba-2 as a decoder's mixer."""

from dataclasses import dataclass

import torch

from dynamo_mm.kernels.mamba import MambaShape, Scan, StateSpace
from dynamo_mm.kernels.operations import Operation, Product
from dynamo_mm.models.caches import StateGroup
from dynamo_mm.models.layers.specs import Part, PartSite
from dynamo_mm.models.loading.weights import Weights


@dataclass(frozen=True)
class Mamba(Part):
    name: str
    shape: MambaShape
    conv_bias: bool
    bias: bool
    step_limits: tuple[float, float]
    eps: float

    @property
    def remembers(self) -> StateGroup:
        return StateGroup(sum(self.shape.state_parts))

    def load(self, site: PartSite) -> list[Operation]:
        weights, name, bias = site.weights, self.name, self.bias
        outputs = {f"{name}.in_proj": sum(self.shape.widths)}
        projection = weights.linear(outputs, site.hidden, bias=bias, norm=site.norm)
        space = self._load_space(weights)
        output = weights.linear({f"{name}.out_proj": site.hidden}, self.shape.inner, bias=bias)
        return [
            Product(projection, site.source, "projected"),
            Scan(space, "projected", "scanned", *site.cache),
            Product(output, "scanned", site.target, site.adds),
        ]

    def _load_space(self, weights: Weights) -> StateSpace:
        def exact(part: str, *sizes: int) -> torch.Tensor:
            return weights.tensor(f"{self.name}.{part}", *sizes, dtype=torch.float32)

        shape, width = self.shape, self.shape.conv_width
        taps = exact("conv1d.weight", width, 1, shape.conv_kernel)[:, 0].T
        return weights.kernels.state_space(
            shape,
            taps if taps.is_meta else taps.contiguous(),
            exact("conv1d.bias", width) if self.conv_bias else taps.new_zeros(width),
            *(exact(part, shape.heads) for part in ("A_log", "dt_bias", "D")),
            exact("norm.weight", shape.inner),
            self.step_limits,
            self.eps,
        )
