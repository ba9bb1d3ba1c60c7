"""Filters a batch of logits and adds Gumbel noise, without a sort.

One program finds a row's thresholds, so its sums have the same order in any batch. The noise is
Philox, with the seed as its key and the token and position as its counter.
"""

import torch
import triton
import triton.language as tl

_SEARCH_BLOCK = 8192
_NOISE_BLOCK = 1024
INFINITY = tl.constexpr(float("inf"))


def perturb(logits: torch.Tensor, filters: torch.Tensor, keys: torch.Tensor) -> None:
    """Changes contiguous float32 `logits` in place, so that each row's argmax is a sample.

    filters: float32 [rows, 4] of temperature, top-k, top-p and min-p. A temperature of 0 leaves
        the row alone, and a top-k of 0 is off. Tokens that tie with the last one kept are kept.
    keys: int64 [rows, 2] of seed and position.
    """
    rows, vocabulary = logits.shape
    bounds = logits.new_empty(rows, 2)
    block = min(_SEARCH_BLOCK, triton.next_power_of_2(vocabulary))
    bounds_kernel[(rows,)](logits, filters, bounds, vocabulary, block, num_warps=16)
    noise_kernel[rows, triton.cdiv(vocabulary, _NOISE_BLOCK)](
        logits, filters, keys, bounds, vocabulary, _NOISE_BLOCK
    )


@triton.jit
def _split(
    logits, pivot, top, temperature, BY_MASS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """The count or mass of the logits above `pivot`, their least, and the largest of the rest."""
    weights = tl.zeros((BLOCK,), tl.float32)
    above = tl.full((BLOCK,), INFINITY, tl.float32)
    below = tl.full((BLOCK,), -INFINITY, tl.float32)
    for base in range(0, WIDTH, BLOCK):
        tokens = base + tl.arange(0, BLOCK)
        x = tl.load(logits + tokens, tokens < WIDTH, -INFINITY)
        if BY_MASS:
            weights += tl.where(x > pivot, tl.exp((x - top) * (1 / temperature)), 0.0)
        else:
            weights += tl.where(x > pivot, 1.0, 0.0)
        above = tl.minimum(above, tl.where(x > pivot, x, INFINITY))
        below = tl.maximum(below, tl.where(x <= pivot, x, -INFINITY))
    return tl.sum(weights), tl.min(above), tl.max(below)


@triton.jit
def _floor(
    logits,
    low,
    wanted,
    top,
    temperature,
    BY_MASS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """The highest logit from `low` up at which the count or mass reaches `wanted`, else `low`.

    Both ends of the bisection move to logits that occur, so it ends when one value is left.
    """
    high = tl.where(top < INFINITY, top, low)  # such a row fails anyway, and has no middle
    while low < high:
        middle = 0.5 * low + 0.5 * high
        pivot = tl.where((low <= middle) & (middle < high), middle, low)  # it may round to an end
        weight, above, below = _split(logits, pivot, top, temperature, BY_MASS, WIDTH, BLOCK)
        low = tl.where(weight >= wanted, above, low)
        high = tl.where(weight >= wanted, high, below)
    return low


@triton.jit
def bounds_kernel(logits, filters, bounds, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Each row's largest logit, and the least that top-k and then top-p keep."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * WIDTH
    temperature = tl.load(filters + 4 * row)
    top_k, top_p = tl.load(filters + 4 * row + 1), tl.load(filters + 4 * row + 2)
    if temperature > 0:
        largest = tl.full((BLOCK,), -INFINITY, tl.float32)
        least = tl.full((BLOCK,), INFINITY, tl.float32)
        for base in range(0, WIDTH, BLOCK):
            tokens = base + tl.arange(0, BLOCK)
            x = tl.load(logits + tokens, tokens < WIDTH, -INFINITY)
            largest = tl.maximum(largest, x)
            least = tl.minimum(least, tl.where(x > -INFINITY, x, INFINITY))
        top, floor = tl.max(largest), tl.min(least)
        if top_k > 0:
            floor = _floor(logits, floor, top_k, top, temperature, False, WIDTH, BLOCK)
        if top_p < 1:
            masses = tl.zeros((BLOCK,), tl.float32)
            for base in range(0, WIDTH, BLOCK):
                tokens = base + tl.arange(0, BLOCK)
                x = tl.load(logits + tokens, tokens < WIDTH, -INFINITY)
                masses += tl.where(x >= floor, tl.exp((x - top) * (1 / temperature)), 0.0)
            wanted = top_p * tl.sum(masses)
            floor = _floor(logits, floor, wanted, top, temperature, True, WIDTH, BLOCK)
        tl.store(bounds + 2 * row, top)
        tl.store(bounds + 2 * row + 1, floor)


@triton.jit
def _gumbel(bits):
    """The winning noise comes from the smallest uniforms, which a float resolves best."""
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    series = uniform * (1 + uniform * (0.5 + uniform / 3))  # -log(1 - u), where 1 - u would round
    return -tl.log(tl.where(uniform < 2.0**-6, series, -tl.log(1 - tl.maximum(uniform, 2.0**-6))))


@triton.jit
def noise_kernel(logits, filters, keys, bounds, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    temperature, min_p = tl.load(filters + 4 * row), tl.load(filters + 4 * row + 3)
    if temperature > 0:
        tokens = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        at = logits + row * WIDTH + tokens
        x = tl.load(at, tokens < WIDTH, -INFINITY)
        scaled = (x - tl.load(bounds + 2 * row)) / temperature
        # A NaN fails both tests, so it stays and the row is reported.
        dropped = (x < tl.load(bounds + 2 * row + 1)) | (tl.exp(scaled) < min_p)
        zeros = tl.zeros((BLOCK,), tl.uint32)
        position = zeros + tl.load(keys + 2 * row + 1).to(tl.uint32)
        bits, _, _, _ = tl.philox(
            tl.load(keys + 2 * row), tokens.to(tl.uint32), position, zeros, zeros
        )
        tl.store(at, tl.where(dropped, -INFINITY, scaled + _gumbel(bits)), tokens < WIDTH)
