"""Loads one rank's share of a decoder, as layers that combine their results with the other ranks'.

A decoder is written for the whole model. Its `splits` say, by the last part of a layer's name,
which way that layer is divided. Layers that it does not name are copied to every rank.
A routed expert is never divided: `share` gives it to one rank.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from enum import Enum
from functools import partial
from typing import Any, Protocol

import torch
import torch.nn.functional as F

from dynamo_mm.kernels import Kernels, Linear, PagedAttention, RoutedExperts, Routing, Weight
from dynamo_mm.kernels.experts import Expert
from dynamo_mm.models.loading.checkpoint import Cut, TensorSource
from dynamo_mm.models.loading.rounding import Rounding
from dynamo_mm.models.loading.weights import Weights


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
        rounding: Rounding,
        ranks: Ranks,
        splits: Mapping[str, Split],
    ) -> None:
        super().__init__(source, kernels, rounding)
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

    def layer(self, name: str, weight: Weight, *rest: Any, **options: Any) -> Linear:
        if weight.order is None or self._split(name) is not Split.INPUTS:
            return super().layer(name, weight, *rest, **options)
        # Its groups draw on every rank's inputs, so ranks divide the columns as they are stored.
        share = share_of(weight.inputs, self._ranks)
        columns = weight.order[share.start : share.stop].to(self.kernels.device, copy=True)
        if (origin := options.get("origin")) and not columns.is_meta:
            options["origin"] = replace(origin, columns=columns.cpu())
        part = super().layer(name, replace(weight, order=None).take_inputs(share), *rest, **options)
        self.bytes_loaded += columns.nbytes
        return _Regathered(part, columns, weight.inputs, self._ranks)

    def embedding(self, name: str, rows: int, width: int) -> Callable[[torch.Tensor], torch.Tensor]:
        return partial(_look_up, super().embedding(name, rows, width), rows, self._ranks)

    def attention(self, heads: int, kv_heads: int, *rest: Any, **options: Any) -> PagedAttention:
        size = self._ranks.size
        return super().attention(heads // size, kv_heads // size, *rest, **options)

    def share(self, count: int) -> range:
        return share_of(count, self._ranks)

    def moe(self, experts: Sequence[Expert], first: int, routing: Routing) -> RoutedExperts:
        return _SummedExperts(super().moe(experts, first, routing), self._ranks)

    def _split(self, layer: str) -> Split | None:
        return None if ".experts." in layer else self._splits.get(layer.rpartition(".")[2])

    def _cut(self, layer: str, shape: tuple[int, ...]) -> Cut | None:
        split = self._split(layer)
        axis = int(split is Split.INPUTS)
        if split is None or axis == len(shape):
            return None
        return Cut(axis, share_of(shape[axis], self._ranks), shape[axis])

    def _packed(self, layer: str, outputs: int, inputs: int) -> Weight | None:
        weight, cut = super()._packed(layer, outputs, inputs), self._cut(layer, (outputs, inputs))
        if weight is None or cut is None:
            return weight
        if cut.axis == 0:  # by indices, because a view would keep the other ranks' rows
            return weight.take_outputs(torch.arange(cut.part.start, cut.part.stop))
        return weight.take_inputs(cut.part) if weight.order is None else weight


class _Regathered(Linear):
    """Takes this rank's share of the inputs, and gives its part `columns` of all ranks'."""

    def __init__(self, part: Linear, columns: torch.Tensor, inputs: int, ranks: Ranks) -> None:
        self._part = part
        self._columns = columns
        self._inputs = inputs
        self._ranks = ranks

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        whole = _side_by_side(x, self._inputs, self._ranks)
        return self._part(whole.index_select(1, self._columns), residual)


class _Summed(Linear):
    def __init__(self, part: Linear, ranks: Ranks) -> None:
        self._part = part
        self._ranks = ranks

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        return self._ranks.sum(self._part(x, None if self._ranks.rank else residual))


class _SummedExperts(RoutedExperts):
    def __init__(self, part: RoutedExperts, ranks: Ranks) -> None:
        self._part = part
        self._ranks = ranks
        self.capturable = part.capturable

    def __call__(
        self, x: torch.Tensor, logits: torch.Tensor, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        return self._ranks.sum(self._part(x, logits, None if self._ranks.rank else residual))


class _Vocabulary(Linear):
    def __init__(self, part: Linear, tokens: int, ranks: Ranks) -> None:
        self._part = part
        self._tokens = tokens
        self._ranks = ranks

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        return _side_by_side(self._part.logits(x), self._tokens, self._ranks).contiguous()

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        return _look_up(self._part.rows, self._tokens, self._ranks, ids)


def _side_by_side(own: torch.Tensor, width: int, ranks: Ranks) -> torch.Tensor:
    """From each rank's share of `width` columns to all of them."""
    padded = F.pad(own, (0, -(-width // ranks.size) - own.shape[1]))
    return ranks.gather(padded).transpose(0, 1).flatten(1)[:, :width]


def _look_up(
    own_rows: Callable[[torch.Tensor], torch.Tensor], tokens: int, ranks: Ranks, ids: torch.Tensor
) -> torch.Tensor:
    share = share_of(tokens, ranks)
    nearest = ids.clamp(share.start, share.stop - 1)
    return ranks.sum(own_rows(nearest - share.start).masked_fill_((nearest != ids)[:, None], 0))
