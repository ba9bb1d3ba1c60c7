"""Attention as a decoder's mixer."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

import torch

from dynamo_mm.kernels import Reach
from dynamo_mm.kernels.operations import Attend, Operation, Product, RowFunction
from dynamo_mm.models.caches import KvGroup
from dynamo_mm.models.layers.specs import POSITIONS, NormSpec, Part, PartSite

QueryScale = Callable[[torch.Tensor], torch.Tensor]  # from positions to factors, both [tokens, 1]


@dataclass(frozen=True)
class Attention(Part):
    name: str
    heads: int
    kv_heads: int
    head_dim: int
    reach: Reach = field(default_factory=Reach)
    scale: float | None = None  # of the scores; None is head_dim ** -0.5
    soft_cap: float = 0.0
    biased: Collection[str] = ()  # those of q_proj, k_proj, v_proj and `output` that have a bias
    output: str = "o_proj"
    q_norm: NormSpec | None = None
    k_norm: NormSpec | None = None
    v_norm: NormSpec | None = None
    gated: bool = False  # q_proj gives each head a query and then the gates of its result
    kv_of: str | None = None  # an earlier attention, whose keys and values it reads as they are
    values_from_keys: bool = False  # k_proj serves as v_proj too
    query_scale: QueryScale | None = None  # applies before q_norm

    @property
    def remembers(self) -> KvGroup | str:
        reach = self.reach
        return self.kv_of or KvGroup(self.kv_heads, self.head_dim, reach.window, reach.chunk)

    def load(self, site: PartSite) -> list[Operation]:
        weights, name, width = site.weights, self.name, self.head_dim
        counts = {"q_proj": self.heads * (1 + self.gated)}
        if not self.kv_of:
            own = ("k_proj",) if self.values_from_keys else ("k_proj", "v_proj")
            counts |= dict.fromkeys(own, self.kv_heads)
        projection = weights.linear(
            {f"{name}.{part}": count * width for part, count in counts.items()},
            site.hidden,
            bias=[f"{name}.{part}" for part in counts if part in self.biased],
            norm=site.norm,
        )
        norms = [self.q_norm] if self.kv_of else [self.q_norm, self.k_norm, self.v_norm]
        attention = weights.attention(
            self.heads,
            self.kv_heads,
            width,
            width**-0.5 if self.scale is None else self.scale,
            *(norm and norm.load(weights, width) for norm in norms),
            reach=self.reach,
            soft_cap=self.soft_cap,
            gated=self.gated,
            writes=not self.kv_of,
        )
        output = weights.linear(
            {f"{name}.{self.output}": site.hidden},
            self.heads * width,
            bias=self.output in self.biased,
        )

        queries = attention.widths[0]
        operations: list[Operation] = [Product(projection, site.source, "qkv")]
        if self.values_from_keys and not self.kv_of:
            operations.append(RowFunction(partial(_repeat_keys, queries), ("qkv",), "qkv"))
        if self.query_scale:
            scaled = partial(_scale_queries, self.query_scale, queries)
            operations.append(RowFunction(scaled, ("qkv", POSITIONS), "qkv"))
        return [
            *operations,
            Attend(attention, "qkv", "attended", site.rotary, *site.cache),
            Product(output, "attended", site.target, site.adds),
        ]


def _repeat_keys(queries: int, qk: torch.Tensor) -> torch.Tensor:
    return torch.cat([qk, qk[:, queries:]], dim=1)


def _scale_queries(
    scale: QueryScale, queries: int, qkv: torch.Tensor, positions: torch.Tensor
) -> torch.Tensor:
    qkv[:, :queries] *= scale(positions[:, :1])
    return qkv
