"""A dense feed-forward network."""

from dataclasses import dataclass

from dynamo_mm.kernels import Linear, Norm
from dynamo_mm.kernels.operations import Operation, Product
from dynamo_mm.kernels.reference import GATED
from dynamo_mm.models.layers.specs import Part, PartSite
from dynamo_mm.models.loading.weights import Weights


@dataclass(frozen=True)
class Mlp(Part):
    name: str
    inner: int
    activation: str = "swiglu"  # in the kernels' terms; a gated one adds `gate_proj`
    bias: bool = False
    up: str = "up_proj"
    down: str = "down_proj"

    def load(self, site: PartSite) -> list[Operation]:
        up, down = self.linears(site.weights, site.hidden, site.norm)
        return [Product(up, site.source, "inner"), Product(down, "inner", site.target, site.adds)]

    def linears(self, weights: Weights, hidden: int, norm: Norm | None) -> tuple[Linear, Linear]:
        first = ("gate_proj", self.up) if self.activation in GATED else (self.up,)
        outputs = {f"{self.name}.{part}": self.inner for part in first}
        return (
            weights.linear(outputs, hidden, bias=self.bias, activation=self.activation, norm=norm),
            weights.linear({f"{self.name}.{self.down}": hidden}, self.inner, bias=self.bias),
        )
