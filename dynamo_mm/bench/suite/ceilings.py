"""How fast this host reads memory and multiplies matrices."""

import math
from collections.abc import Callable
from functools import partial
from time import perf_counter

import numpy as np
import torch

from dynamo_mm.bench.suite.file import Resource
from dynamo_mm.kernels import Weight, select_kernels
from dynamo_mm.models.loading.rounding import Rounding

_SIDE = 2048
_MEMORY_ROWS = 2**17  # far more than any cache holds
_SECONDS = 1


def ceilings() -> dict[Resource, float]:
    """The best of several libraries. Integers count as no slower than floats."""
    floats, memory = np.ones((_SIDE, _SIDE), np.float32), torch.ones(_MEMORY_ROWS // 2, _SIDE)
    halves, integers = (torch.ones(_SIDE, _SIDE, dtype=t) for t in (torch.bfloat16, torch.int8))
    reading = _least_seconds(memory.sum, lambda: memory @ memory[0], _ours(1, _MEMORY_ROWS))
    in_floats = _least_seconds(
        lambda: floats @ floats.copy(), lambda: halves @ halves.T, _ours(_SIDE, _SIDE)
    )
    in_integers = _least_seconds(
        lambda: torch._int_mm(integers, integers.T), _ours(_SIDE, _SIDE, "int8")
    )
    operations = 2 * _SIDE**3 / 1e9
    return {
        "GB": memory.nbytes / 1e9 / reading,
        "GFLOP": operations / in_floats,
        "GOP": operations / min(in_floats, in_integers),
    }


def _ours(rows: int, outputs: int, quantization: str | None = None) -> Callable[[], object]:
    kernels = select_kernels(torch.device("cpu"), torch.bfloat16)
    x, values = (torch.ones(count, _SIDE, dtype=torch.bfloat16) for count in (rows, outputs))
    weight = Rounding(quantization, "tower")(Weight.of(values), "", None, kernels)
    return partial(kernels.linear(weight), x)


def _least_seconds(*ways: Callable[[], object]) -> float:
    least = math.inf
    for way in ways:
        end = perf_counter() + _SECONDS
        while (started := perf_counter()) < end:
            way()
            least = min(least, perf_counter() - started)
    return least
