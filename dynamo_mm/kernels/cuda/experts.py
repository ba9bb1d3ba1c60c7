"""Routed experts as two grouped products. The host never learns the choices, so a graph holds it.

A pair is a token and one of its chosen experts. Pairs are sorted by expert, and each program
multiplies a tile of one expert's pairs, so an expert that nobody chose is not read.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from dynamo_mm.kernels.cuda.packed import input_step, tile_sums
from dynamo_mm.kernels.experts import RoutedExperts, Routing
from dynamo_mm.kernels.weight import MIDDLE, Weight

_PARTS = ("data", "scales", "zeros", "offsets", "order")
_ALIGNMENT = 16
_OUTPUT_TILE = 64


def are_alike(weights: Sequence[Weight]) -> bool:
    """Whether one compiled kernel serves them all."""
    kinds = {
        (w.format, w.outputs, w.inputs, w.group, *(getattr(w, name) is None for name in _PARTS))
        for w in weights
    }
    return len(kinds) == 1


class GroupedWeights:
    """Each is found by its distance from the first. Stacking would need their memory twice."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self._first = weights[0]
        self._parts = [
            [None if (part := getattr(w, name)) is None else part.contiguous() for name in _PARTS]
            for w in weights
        ]
        distances = [list(map(_distance, own, self._parts[0])) for own in self._parts]
        self._alignment = math.gcd(_ALIGNMENT, *(row[0] for row in distances))
        self._distances = torch.tensor(distances, device=self._first.data.device)

    def multiply(
        self,
        x: torch.Tensor,
        pairs: torch.Tensor,
        starts: torch.Tensor,
        factors: torch.Tensor | None,
    ) -> torch.Tensor:
        """A row for each pair, which is zeros if its expert is not here.

        `x` has a row for each token or for each pair. `starts` cuts `pairs` by expert.
        """
        weight, count = self._first, len(self._parts)
        out = x.new_zeros(len(pairs), weight.outputs)
        tile = 16 if len(pairs) <= 16 * count else 64
        tiles = min(len(pairs), len(pairs) // tile + count)
        grouped_kernel[tiles, triton.cdiv(weight.outputs, _OUTPUT_TILE)](
            x,
            *self._parts[0],
            self._distances,
            pairs,
            starts,
            factors,
            out,
            count,
            len(pairs) // len(x),
            self._alignment,
            weight.outputs,
            weight.inputs,
            weight.format,
            MIDDLE.get(weight.format, 0),
            weight.group or weight.inputs,
            tile,
            _OUTPUT_TILE,
            input_step(weight, x.dtype, few_tokens=tile == 16),
            num_warps=4,
            num_stages=3,
        )
        return out


class TritonExperts(RoutedExperts):
    capturable = True

    def __init__(
        self,
        ups: Sequence[Weight],
        activate: Callable[[torch.Tensor], torch.Tensor],
        downs: Sequence[Weight],
        first: int,
        routing: Routing,
    ) -> None:
        self._ups, self._downs = GroupedWeights(ups), GroupedWeights(downs)
        self._activate = activate
        self._routing = routing
        self._numbers = torch.arange(first, first + len(ups) + 1, device=ups[0].data.device)

    def __call__(
        self, x: torch.Tensor, logits: torch.Tensor, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        if not len(x):
            return torch.empty_like(x)
        choices, scores = self._routing.choose(logits)
        experts, pairs = choices.flatten().sort(stable=True)
        starts, factors = torch.searchsorted(experts, self._numbers), scores.flatten()
        before, after = (factors, None) if self._routing.scales_inputs else (None, factors)
        inner = self._activate(self._ups.multiply(x.contiguous(), pairs, starts, before))
        results = self._downs.multiply(inner.contiguous(), pairs, starts, after)
        total = results.unflatten(0, choices.shape).sum(1, dtype=torch.float32)
        return (total if residual is None else total.add_(residual)).to(x.dtype)


def _distance(part: Any, first: Any) -> int:
    return 0 if part is None else (part.data_ptr() - first.data_ptr()) // part.itemsize


@triton.jit
def grouped_kernel(
    x,
    data,
    scales,
    zeros,
    offsets,
    order,
    distances,
    pairs,
    starts,
    factors,
    out,
    EXPERTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    FORMAT: tl.constexpr,
    MIDDLE: tl.constexpr,
    GROUP: tl.constexpr,
    PAIR_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    STEP: tl.constexpr,
):
    """The grid is (at least as many tiles as the experts' pairs fill, tiles of outputs)."""
    numbers = tl.arange(0, triton.next_power_of_2(EXPERTS))
    here = numbers < EXPERTS
    counts = tl.load(starts + numbers + 1, here, 0) - tl.load(starts + numbers, here, 0)
    tiles = tl.cdiv(counts.to(tl.int32), PAIR_TILE)
    earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= EXPERTS:
        return

    tile = tl.program_id(0) - tl.sum(tl.where(earlier, tiles, 0))
    slots = tl.load(starts + expert) + tile * PAIR_TILE + tl.arange(0, PAIR_TILE)[None, :]
    real = slots < tl.load(starts + expert + 1)
    own_pairs = tl.load(pairs + slots, real, 0)
    own_outputs = tl.program_id(1).to(tl.int64) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    distances += 5 * expert
    data += tl.multiple_of(tl.load(distances), ALIGNMENT)
    if scales is not None:
        scales += tl.load(distances + 1)
    if zeros is not None:
        zeros += tl.load(distances + 2)
    if offsets is not None:
        offsets += tl.load(distances + 3)
    if order is not None:
        order += tl.load(distances + 4)
    sums = tile_sums(
        x + own_pairs // PAIRS_PER_ROW * INPUTS,
        real,
        data,
        scales,
        zeros,
        offsets,
        order,
        tl.minimum(own_outputs, OUTPUTS - 1),
        0,
        INPUTS,
        INPUTS,
        FORMAT,
        MIDDLE,
        GROUP,
        STEP,
        PAIR_TILE == 16,
    )
    if factors is not None:
        sums *= tl.load(factors + own_pairs)
    stored = real & (own_outputs[:, None] < OUTPUTS)
    tl.store(out + own_pairs * OUTPUTS + own_outputs[:, None], sums, stored)
