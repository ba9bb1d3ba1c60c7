"""Loads one rank's share of a decoder, as layers that combine their results with the other ranks'.

A decoder is written for the whole model. Its `splits` say, by the last part of a layer's name,
which way that layer is divided. Layers that it does not name are copied to every rank.
"""

from collections.abc import Callable, Mapping
from enum import Enum
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F

from dynamo_mm.kernels import Kernels, Linear, PagedAttention
from dynamo_mm.models.checkpoint import Cut, TensorSource
from dynamo_mm.models.weights import Weights


class Ranks(Protocol):
    """Every rank must make the same calls in the same order."""

    rank: int
    size: int

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """It may change `values` in place."""

    def gather(self, values: torch.Tensor) -> torch.Tensor:
        """All ranks' values, along a new first axis."""


class Split(Enum):
    OUTPUTS = "outputs"  # each rank computes some, and passes only those on
    INPUTS = "inputs"  # it takes such a part, and the ranks' results are added up
    VOCABULARY = "vocabulary"


LLAMA_SPLITS: Mapping[str, Split] = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), Split.OUTPUTS),
    **dict.fromkeys(("o_proj", "down_proj"), Split.INPUTS),
    **dict.fromkeys(("embed_tokens", "lm_head"), Split.VOCABULARY),
}


def share_of(count: int, ranks: Ranks) -> range:
    """Only the last shares can be shorter than the first."""
    width = -(-count // ranks.size)
    return range(count)[ranks.rank * width : (ranks.rank + 1) * width]


class ShardedWeights(Weights):
    def __init__(
        self,
        source: TensorSource,
        kernels: Kernels,
        quantization: str | None,
        ranks: Ranks,
        splits: Mapping[str, Split],
    ) -> None:
        super().__init__(source, kernels, quantization)
        self._ranks = ranks
        self._splits = splits

    def linear(self, outputs: Mapping[str, int], *inputs: int, **options: Any) -> Linear:
        name, width = next(iter(outputs.items()))
        split = self._split(name)
        if split is Split.INPUTS and self._ranks.rank:
            options["bias"] = False
        part = super().linear(outputs, *inputs, **options)
        if split is Split.INPUTS:
            return _Summed(part, self._ranks)
        return _Vocabulary(part, width, self._ranks) if split is Split.VOCABULARY else part

    def embedding(self, name: str, *shape: int) -> Callable[[torch.Tensor], torch.Tensor]:
        return partial(_look_up, super().embedding(name, *shape), shape[0], self._ranks)

    def attention(self, heads: int, kv_heads: int, *rest: Any, **options: Any) -> PagedAttention:
        size = self._ranks.size
        return super().attention(heads // size, kv_heads // size, *rest, **options)

    def share(self, count: int) -> range:
        return share_of(count, self._ranks)

    def total(self) -> Callable[[torch.Tensor], torch.Tensor]:
        return self._ranks.sum

    def _split(self, layer: str) -> Split | None:
        return self._splits.get(layer.rpartition(".")[2])

    def _stack(
        self, rows: Mapping[str, int], suffix: str, shape: tuple[int, ...], dtype: torch.dtype
    ) -> torch.Tensor:
        split = self._split(next(iter(rows))) if suffix else None
        if split is None or (split is Split.INPUTS and not shape):
            return super()._stack(rows, suffix, shape, dtype)
        if split is Split.INPUTS:
            inputs = share_of(shape[0], self._ranks)
            cuts = {name: (count, Cut(1, inputs, shape[0])) for name, count in rows.items()}
            shape = (len(inputs),)
        else:
            shares = {name: share_of(count, self._ranks) for name, count in rows.items()}
            cuts = {name: (len(own), Cut(0, own, rows[name])) for name, own in shares.items()}
        counts = [count for count, _ in cuts.values()]
        out = torch.empty(sum(counts), *shape, dtype=dtype, device=self.kernels.device)
        for (name, (_, cut)), part in zip(cuts.items(), out.split_with_sizes(counts), strict=True):
            self.source.read(name + suffix, part, cut)
        self.bytes_loaded += out.nbytes
        return out


class _Summed(Linear):
    def __init__(self, part: Linear, ranks: Ranks) -> None:
        self._part = part
        self._ranks = ranks

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        return self._ranks.sum(self._part(x, None if self._ranks.rank else residual))


class _Vocabulary(Linear):
    def __init__(self, part: Linear, tokens: int, ranks: Ranks) -> None:
        self._part = part
        self._tokens = tokens
        self._ranks = ranks

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        own = self._part.logits(x)
        padded = F.pad(own, (0, -(-self._tokens // self._ranks.size) - own.shape[1]))
        return self._ranks.gather(padded).transpose(0, 1).flatten(1)[:, : self._tokens].contiguous()

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        return _look_up(self._part.rows, self._tokens, self._ranks, ids)


def _look_up(
    own_rows: Callable[[torch.Tensor], torch.Tensor], tokens: int, ranks: Ranks, ids: torch.Tensor
) -> torch.Tensor:
    share = share_of(tokens, ranks)
    nearest = ids.clamp(share.start, share.stop - 1)
    return ranks.sum(own_rows(nearest - share.start).masked_fill_((nearest != ids)[:, None], 0))
