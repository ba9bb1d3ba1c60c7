"""The gated delta-net as a decoder's mixer."""

from dataclasses import dataclass, replace

import torch

from dynamo_mm.kernels import Linear, Weight
from dynamo_mm.kernels.delta import DeltaRule, DeltaShape, Recur
from dynamo_mm.kernels.operations import Operation, Product
from dynamo_mm.models.caches import StateGroup
from dynamo_mm.models.layers.specs import Part, PartSite
from dynamo_mm.models.loading.checkpoint import Cut, TensorSource
from dynamo_mm.models.loading.sharding import Split
from dynamo_mm.models.loading.views import SplitLayers
from dynamo_mm.models.loading.weights import Weights

_INPUTS = ("in_proj_q", "in_proj_k", "in_proj_v", "in_proj_z")
# Ranks divide the key heads, each with its value heads and its state.
DELTA_SPLITS = {**dict.fromkeys(_INPUTS, Split.OUTPUTS), "out_proj": Split.INPUTS}


@dataclass(frozen=True)
class DeltaNet(Part):
    """Its decoder's source must be wrapped in `separate_projections`."""

    name: str
    shape: DeltaShape
    eps: float

    @property
    def remembers(self) -> StateGroup:
        return StateGroup(sum(self.shape.state_parts), heads=self.shape.key_heads)

    def load(self, site: PartSite) -> list[Operation]:
        weights, name, shape = site.weights, self.name, self.shape
        outputs = {f"{name}.{part}": n for part, n in zip(_INPUTS, shape.widths, strict=True)}
        inputs = weights.linear(outputs, site.hidden, bias=False, norm=site.norm)
        output = weights.linear({f"{name}.out_proj": site.hidden}, shape.widths[-1], bias=False)
        return [
            Product(inputs, site.source, "projected"),
            Product(self._load_rates(site), site.source, "rates", gives_logits=True),
            Recur(self._load_rule(weights), "projected", "rates", "recalled", *site.cache),
            Product(output, "recalled", site.target, site.adds),
        ]

    def _load_rates(self, site: PartSite) -> Linear:
        """They are never rounded: they are small, and an error in a decay adds up over tokens."""
        weights, kernels, count = site.weights, site.weights.kernels, self.shape.value_heads
        cut = Cut(0, weights.share(count), count)
        both = torch.empty(
            2 * len(cut.part), site.hidden, dtype=kernels.dtype, device=kernels.device
        )
        names = [f"{self.name}.in_proj_{part}" for part in "ba"]
        for name, rows in zip(names, both.split_with_sizes([len(cut.part)] * 2), strict=True):
            weights.source.read(f"{name}.weight", rows, cut)
        origin = weights.origin(dict.fromkeys(names, count), site.hidden, cut)
        return weights.layer(names[0], Weight.of(both), norm=site.norm, exact=True, origin=origin)

    def _load_rule(self, weights: Weights) -> DeltaRule:
        shape, heads = self.shape, weights.share(self.shape.key_heads)

        def exact(part: str, *sizes: int) -> torch.Tensor:
            return weights.tensor(f"{self.name}.{part}", *sizes, dtype=torch.float32)

        def own(whole: torch.Tensor) -> torch.Tensor:
            each = len(whole) // shape.key_heads
            return whole[heads.start * each : heads.stop * each]

        taps = exact("conv1d.weight", sum(shape.widths[:3]), 1, shape.conv_kernel)[:, 0]
        if not taps.is_meta:
            taps = torch.cat([own(part) for part in taps.split(shape.widths[:3])])
        return weights.kernels.delta_rule(
            replace(shape, key_heads=len(heads)),
            taps,
            own(exact("A_log", shape.value_heads)),
            own(exact("dt_bias", shape.value_heads)),
            exact("norm.weight", shape.value_dim),
            self.eps,
        )


def separate_projections(shape: DeltaShape, source: TensorSource) -> TensorSource:
    return SplitLayers(source, "in_proj_qkv", dict(zip(_INPUTS[:3], shape.widths, strict=False)))
