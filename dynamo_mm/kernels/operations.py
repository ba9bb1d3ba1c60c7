"""A decoder as a list of operations on named values, which a backend may run many at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from dynamo_mm.kernels.batch import CacheView
from dynamo_mm.kernels.experts import RoutedExperts
from dynamo_mm.kernels.reference import Linear, Norm, PagedAttention

# Each has one row for each of the step's tokens.
Values = dict[str, torch.Tensor]


class Operation(ABC):
    """One that `adds` may change its target in place, so no two names may share a tensor."""

    #: If not, it works row by row, and may be given only some of the step's tokens.
    uses_cache = False

    @property
    def capturable(self) -> bool:
        """In a CUDA graph: in a decode step, the host reads nothing that changes."""
        return True

    @abstractmethod
    def run(self, values: Values, caches: Sequence[CacheView]) -> None: ...


@dataclass(eq=False)
class Product(Operation):
    linear: Linear
    source: str
    target: str
    adds: bool = False
    gives_logits: bool = False  # in float32; it cannot also add

    def run(self, values: Values, caches: Sequence[CacheView]) -> None:
        x = values[self.source]
        if self.gives_logits:
            values[self.target] = self.linear.logits(x)
        else:
            values[self.target] = self.linear(x, values[self.target] if self.adds else None)


@dataclass(eq=False)
class Normalize(Operation):
    function: Callable[[torch.Tensor, Norm], torch.Tensor]
    norm: Norm
    source: str
    target: str
    adds: bool = False

    def run(self, values: Values, caches: Sequence[CacheView]) -> None:
        y = self.function(values[self.source], self.norm)
        values[self.target] = y.add_(values[self.target]) if self.adds else y


@dataclass(eq=False)
class Attend(Operation):
    attention: PagedAttention
    source: str
    target: str
    rotary: str | None
    group: int
    layer: int

    uses_cache = True

    def run(self, values: Values, caches: Sequence[CacheView]) -> None:
        pool, batch = caches[self.group]
        rotary = None if self.rotary is None else values[self.rotary]
        values[self.target] = self.attention(values[self.source], rotary, pool, self.layer, batch)


@dataclass(eq=False)
class MixExperts(Operation):
    experts: RoutedExperts
    source: str
    logits: str
    target: str
    adds: bool = False

    @property
    def capturable(self) -> bool:
        return self.experts.capturable

    def run(self, values: Values, caches: Sequence[CacheView]) -> None:
        residual = values[self.target] if self.adds else None
        values[self.target] = self.experts(values[self.source], values[self.logits], residual)


@dataclass(eq=False)
class RowFunction(Operation):
    """Any function of torch that works row by row and does not wait for the device."""

    function: Callable[..., torch.Tensor]
    sources: tuple[str, ...]
    target: str

    def run(self, values: Values, caches: Sequence[CacheView]) -> None:
        values[self.target] = self.function(*(values[name] for name in self.sources))
