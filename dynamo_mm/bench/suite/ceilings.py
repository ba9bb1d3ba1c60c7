"""How fast this host reads memory and multiplies matrices."""

import math
from collections.abc import Callable
from time import perf_counter

import numpy as np
import torch

from dynamo_mm.bench.suite.file import Resource

_SIDE = 1024
_SECONDS = 1


def ceilings() -> dict[Resource, float]:
    """Each for one second. Integers count as no slower than floats, which could stand in."""
    memory, floats = torch.ones(2**15, 2**13), np.ones((_SIDE, _SIDE), np.float32)
    halves, integers = (torch.ones(_SIDE, _SIDE, dtype=t) for t in (torch.bfloat16, torch.int8))
    operations = 2 * _SIDE**3 / 1e9
    in_floats = _least_seconds(lambda: floats @ floats.copy(), lambda: halves @ halves.T)
    in_integers = _least_seconds(lambda: torch._int_mm(integers, integers.T))
    return {
        "GB": memory.nbytes / 1e9 / _least_seconds(memory.sum, lambda: memory @ memory[0]),
        "GFLOP": operations / in_floats,
        "GOP": operations / min(in_floats, in_integers),
    }


def _least_seconds(*ways: Callable[[], object]) -> float:
    least = math.inf
    for way in ways:
        end = perf_counter() + _SECONDS
        while (started := perf_counter()) < end:
            way()
            least = min(least, perf_counter() - started)
    return least
