"""How fast this host reads memory and multiplies matrices."""

import math
from collections.abc import Callable
from functools import cache, partial
from time import perf_counter, sleep

import numpy as np
import torch

from dynamo_mm.bench.suite.file import Resource
from dynamo_mm.kernels import Weight, select_kernels
from dynamo_mm.models.loading.rounding import Rounding

_SIDE = 2048
_MEMORY_BYTES = 1 << 29  # far more than any cache holds
_SECONDS = 0.3

Way = Callable[[], object]


def speed(resource: Resource) -> float:
    """Now, since a host that shares its hardware may lose half of it within minutes."""
    work = _MEMORY_BYTES if resource == "GB" else 2 * _SIDE**3
    seconds = _least_seconds(_quickest(resource))
    sleep(_SECONDS)  # until the library's threads have stopped spinning
    return work / 1e9 / seconds


@cache
def _quickest(resource: Resource) -> Way:
    """Of several libraries. Integers count as no slower than floats."""
    ways: list[Way]
    if resource == "GB":
        memory = torch.ones(_MEMORY_BYTES // 4 // _SIDE, _SIDE)
        ways = [memory.sum, lambda: memory @ memory[0], _ours(1, _MEMORY_BYTES // _SIDE, "int8")]
    elif resource == "GFLOP":
        floats = np.ones((_SIDE, _SIDE), np.float32)
        halves = torch.ones(_SIDE, _SIDE, dtype=torch.bfloat16)
        ways = [lambda: floats @ floats.copy(), lambda: halves @ halves.T, _ours(_SIDE, _SIDE)]
    else:
        integers = torch.ones(_SIDE, _SIDE, dtype=torch.int8)
        ways = [lambda: torch._int_mm(integers, integers.T), _ours(_SIDE, _SIDE, "int8")]
        ways.append(_quickest("GFLOP"))
    return min(ways, key=lambda way: min(_least_seconds(way) for _ in range(3)))


def _ours(rows: int, outputs: int, quantization: str | None = None) -> Way:
    kernels = select_kernels(torch.device("cpu"), torch.bfloat16)
    x, values = (torch.ones(count, _SIDE, dtype=torch.bfloat16) for count in (rows, _SIDE))
    weight = Rounding(quantization, "tower")(Weight.of(values), "", None, kernels)
    return partial(kernels.linear(weight.take_outputs(torch.arange(outputs) % _SIDE)), x)


def _least_seconds(way: Way) -> float:
    least, end = math.inf, perf_counter() + _SECONDS
    while (started := perf_counter()) < end:
        way()
        least = min(least, perf_counter() - started)
    return least
