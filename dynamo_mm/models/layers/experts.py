"""A feed-forward network of routed experts, perhaps beside a shared one."""

from dataclasses import dataclass, replace

import torch

from dynamo_mm.kernels import Linear, RoutedExperts, Routing, Weight
from dynamo_mm.kernels.experts import Expert
from dynamo_mm.kernels.operations import MixExperts, Operation, Product, RowFunction
from dynamo_mm.models.layers.mlp import Mlp
from dynamo_mm.models.layers.specs import Part, PartSite
from dynamo_mm.models.loading.checkpoint import Cut
from dynamo_mm.models.loading.weights import Weights


@dataclass(frozen=True)
class Experts(Part):
    """On disk each is an `Mlp` named `experts.N`, or two tensors hold the matrices of all.

    Ranks divide the routed experts among them whole.
    """

    name: str
    inner: int
    routing: Routing
    activation: str = "swiglu"
    # The names below follow `name`.
    router: str = "gate"
    favour: str | None = None  # the tensors of `Routing.favour` and `Routing.factors`
    factors: str | None = None
    shared_gate: str | None = None  # a layer with one output, whose sigmoid scales `shared`
    shared: Mlp | None = None

    def load(self, site: PartSite) -> list[Operation]:
        weights, source, operations = site.weights, site.source, list[Operation]()
        if site.norm:
            operations.append(weights.kernels.normalizing(site.norm, source, "normed"))
            source = "normed"
        router = self.load_gate(weights, self.router, self.routing.experts, site.hidden)
        routed = self.load_routed(weights, site.hidden)
        operations += [
            Product(router, source, "router logits", gives_logits=True),
            MixExperts(routed, source, "router logits", site.target, site.adds),
        ]
        beside = replace(site, norm=None, source=source, adds=True)
        if self.shared and self.shared_gate:
            gate = self.load_gate(weights, self.shared_gate, 1, site.hidden)
            operations += [
                *self.shared.load(replace(beside, target="shared", adds=False)),
                Product(gate, source, "shared gate"),
                RowFunction(_add_gated, (site.target, "shared", "shared gate"), site.target),
            ]
        elif self.shared:
            operations += self.shared.load(beside)
        return operations

    def load_gate(self, weights: Weights, name: str, outputs: int, hidden: int) -> Linear:
        """It is never rounded, because a small error would choose another expert."""
        return weights.kernels.linear(weights.tensor(f"{self.name}.{name}.weight", outputs, hidden))

    def load_routed(self, weights: Weights, hidden: int) -> RoutedExperts:
        count = self.routing.experts
        favour, factors = (
            weights.tensor(f"{self.name}.{name}", count, dtype=torch.float32) if name else None
            for name in (self.favour, self.factors)
        )
        share = weights.share(count)
        experts = [self._load_expert(weights, hidden, number) for number in share]
        return weights.moe(
            experts, share.start, replace(self.routing, favour=favour, factors=factors)
        )

    def _load_expert(self, weights: Weights, hidden: int, number: int) -> Expert:
        name, count, inner = f"{self.name}.experts", self.routing.experts, self.inner
        shapes = [weights.source.shape(f"{name}.{part}") for part in ("gate_up_proj", "down_proj")]
        if not any(shapes):
            return Mlp(f"{name}.{number}", inner, self.activation).linears(weights, hidden, None)
        # One of the two may be square, but never both.
        inputs_first = shapes == [(count, hidden, 2 * inner), (count, inner, hidden)]

        def stacked(part: str, outputs: int, inputs: int, activation: str | None) -> Linear:
            device, layer = weights.matrix_device, f"{name}.{number}.{part}"
            if packed := weights.source.packed(layer, outputs, inputs, dry=device.type == "meta"):
                return weights.layer(layer, packed, activation=activation)
            out = torch.empty(1, outputs, inputs, dtype=weights.kernels.dtype, device=device)
            cut = Cut(0, range(number, number + 1), count)
            weights.source.read(f"{name}.{part}", out.transpose(1, 2) if inputs_first else out, cut)
            return weights.layer(layer, Weight.of(out[0]), activation=activation)

        gate_up = stacked("gate_up_proj", 2 * inner, hidden, self.activation)
        return gate_up, stacked("down_proj", hidden, inner, None)


def _add_gated(total: torch.Tensor, shared: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    return total.addcmul_(shared, gate.sigmoid())
