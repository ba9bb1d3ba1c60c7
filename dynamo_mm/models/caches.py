"""Cache groups: layers that remember in the same way share a pool and a block table."""

from dataclasses import dataclass, replace

import torch

from dynamo_mm.kernels import Reach
from dynamo_mm.kernels.batch import cell_width


@dataclass(frozen=True)
class KvGroup:
    """A Full group, or with `window` or `chunk` a Window group, whose older blocks are freed."""

    kv_heads: int
    head_dim: int
    window: int = 0
    chunk: int = 0
    layers: int = 1

    @property
    def reach(self) -> Reach:
        return Reach(self.window, self.chunk)

    @property
    def longest_reach(self) -> int:
        """The most keys that a query sees, or 0 if there is no limit."""
        return min(filter(None, (self.window, self.chunk)), default=0)

    def pool(self, count: int, block_size: int, dtype: torch.dtype) -> torch.Tensor:
        """On the meta device."""
        shape = (count, self.layers, 2, self.kv_heads, block_size, cell_width(self.head_dim, dtype))
        return torch.empty(shape, dtype=dtype, device="meta")


@dataclass(frozen=True)
class StateGroup:
    """A recurrent state for each sequence."""

    values: int  # float32, for each layer and head
    layers: int = 1
    heads: int = 0  # which ranks divide; without any, every rank holds all of the state

    def pool(self, count: int, block_size: int, dtype: torch.dtype) -> torch.Tensor:
        """On the meta device. One more slot takes what a graph's padding writes."""
        state = (self.heads, self.values) if self.heads else (self.values,)
        return torch.empty(count + 1, self.layers, *state, dtype=torch.float32, device="meta")


CacheGroup = KvGroup | StateGroup


def group_layers(
    needs: list[CacheGroup],
) -> tuple[tuple[CacheGroup, ...], list[tuple[int, int]]]:
    """The groups, Full ones first and State ones last, and each need's group and layer."""
    kinds = sorted(dict.fromkeys(needs), key=_rank)
    places = [(kinds.index(need), needs[:at].count(need)) for at, need in enumerate(needs)]
    return tuple(replace(kind, layers=needs.count(kind)) for kind in kinds), places


def _rank(group: CacheGroup) -> int:
    return 2 if isinstance(group, StateGroup) else bool(group.longest_reach)
