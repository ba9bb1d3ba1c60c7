"""The terms in which a family describes its decoder."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Literal

import torch

from dynamo_mm.kernels import Norm
from dynamo_mm.kernels.operations import Operation
from dynamo_mm.models.caches import CacheGroup
from dynamo_mm.models.layers.rotary import Rope
from dynamo_mm.models.loading.weights import Weights

# Values that every part may read.
STREAM = "stream"  # the residual stream, [tokens, hidden]
POSITIONS = "positions"  # int64 [tokens, position axes]


@dataclass(frozen=True)
class NormSpec:
    name: str | None  # None has no weights
    eps: float
    kind: Literal["rms", "layer"] = "rms"
    offset: float = 0.0  # added to the stored weights

    def load(self, weights: Weights, width: int) -> Norm:
        if self.name is None:
            return Norm(torch.ones(width), None, self.eps, self.kind)
        norm = weights.norm(self.name, width, self.eps, self.kind)
        if not self.offset or norm.weight.is_meta:
            return norm
        return replace(norm, weight=norm.weight + self.offset)


@dataclass(frozen=True)
class PartSite:
    """Where a part is loaded. It reads `source` through `norm`, and writes to `target`."""

    weights: Weights
    hidden: int
    norm: Norm | None = None
    source: str = STREAM
    target: str = STREAM
    adds: bool = True  # to the target, in place of replacing it
    rotary: str | None = None  # the value that holds the layer's table
    cache: tuple[int, int] = (-1, -1)  # its group, and its layer there


class Part(ABC):
    """A mixer or a feed-forward network."""

    name: str  # that its tensors' names start with

    @property
    def remembers(self) -> CacheGroup | str | None:
        """What one such layer keeps, or the name of an earlier part whose cache it reads."""
        return None

    @abstractmethod
    def load(self, site: PartSite) -> list[Operation]:
        """Values that it names itself last until the next part, which may use the same names.

        It also runs on the meta device, where it must do no arithmetic.
        """


@dataclass(frozen=True)
class Norms:
    """Before the mixer and the ffn, and for a sandwich also before each is added to the stream."""

    mixer: NormSpec | None = None
    ffn: NormSpec | None = None
    after_mixer: NormSpec | None = None
    after_ffn: NormSpec | None = None


@dataclass(frozen=True)
class LayerSpec:
    mixer: Part | None
    ffn: Part | None
    norms: Norms
    rope: Rope | None = None
    extras: tuple[Part, ...] = ()  # that run last, on the stream as it is

    def parts(self) -> list[tuple[Part, NormSpec | None, NormSpec | None]]:
        """In order, each with the norms before and after it."""
        norms = self.norms
        main = (self.mixer, norms.mixer, norms.after_mixer), (self.ffn, norms.ffn, norms.after_ffn)
        present = [(part, before, after) for part, before, after in main if part]
        return [*present, *((part, None, None) for part in self.extras)]
