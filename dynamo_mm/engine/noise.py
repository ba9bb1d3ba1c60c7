"""Temperature, filters and Gumbel noise, after which a row's argmax is a sample.

The noise depends on the seed and the position alone, so a moved request continues as it would
have; and rounding changes the token only where two scores nearly tie.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from importlib.util import find_spec

import numpy as np
import torch

from dynamo_mm.kernels.staging import to_device
from dynamo_mm.protocol.request import Sampling

# Below this, dividing by the temperature overflows and the result is the argmax anyway.
GREEDY_TEMPERATURE = 1e-5
# On a CPU, sorting the whole vocabulary takes milliseconds, and this many nearly always suffice.
_NUCLEUS_GUESS = 512

Draw = tuple[Sampling, int]  # with the position of its token
# Gives the scores, and may overwrite the logits. Greedy rows stay as they are.
Noise = Callable[[torch.Tensor, Sequence[Draw]], torch.Tensor]


def select_noise(device: torch.device, vocabulary: int) -> Noise:
    if device.type == "cuda" and find_spec("triton"):
        return BatchNoise(device, vocabulary)
    return RowNoise(device)


class BatchNoise:
    """Two Triton launches for any batch, with a counter-based generator."""

    def __init__(self, device: torch.device, vocabulary: int) -> None:
        # Imported late: Triton takes time and memory that a CPU worker has no use for.
        from dynamo_mm.kernels.cuda.sampling import perturb

        self._perturb = perturb
        # Triton compiles on first use, which would stall every stream.
        self(torch.zeros(1, vocabulary, device=device), [(Sampling(1), 0)])

    def __call__(self, logits: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
        filters = np.zeros((len(draws), 4), np.float32)
        keys = np.zeros((len(draws), 2), np.uint64)
        for row, (sampling, position) in enumerate(draws):
            if sampling.temperature >= GREEDY_TEMPERATURE:
                top_k = sampling.top_k if sampling.top_k < logits.shape[1] else 0
                filters[row] = sampling.temperature, top_k, sampling.top_p, sampling.min_p
                keys[row] = sampling.seed % 2**64, position
        logits, device = logits.contiguous(), logits.device
        self._perturb(logits, to_device(filters, device), to_device(keys.view(np.int64), device))
        return logits


class RowNoise:
    """Row by row, which suits a CPU: a row stays in its cache, and a launch costs nothing."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device)

    def __call__(self, logits: torch.Tensor, draws: Sequence[Draw]) -> torch.Tensor:
        for row, (sampling, position) in enumerate(draws):
            if sampling.temperature >= GREEDY_TEMPERATURE:
                self._perturb(logits[row], sampling, position)
        return logits

    def _perturb(self, logits: torch.Tensor, sampling: Sampling, position: int) -> None:
        logits.sub_(logits.max()).div_(sampling.temperature)
        if 0 < sampling.top_k < len(logits):
            _keep_from(logits, logits.topk(sampling.top_k).values[-1])
        if sampling.top_p < 1:
            _keep_from(logits, _nucleus_floor(logits, sampling.top_p))
        if sampling.min_p > 0:
            _keep_from(logits, math.log(sampling.min_p))
        seed = hashlib.sha256(f"{sampling.seed} {position}".encode()).digest()
        self._generator.manual_seed(int.from_bytes(seed[:8], "little"))
        uniform = torch.rand(len(logits), generator=self._generator, device=logits.device)
        logits.sub_(uniform.clamp_(min=1e-20).log_().neg_().log_())


def _keep_from(logits: torch.Tensor, floor: torch.Tensor | float) -> None:
    logits.masked_fill_(logits < floor, -math.inf)


def _nucleus_floor(logits: torch.Tensor, top_p: float) -> torch.Tensor:
    """The lowest logit among the fewest tokens whose probabilities reach `top_p`."""
    chances = logits.softmax(-1)  # unlike logsumexp, it sums alike on any number of threads
    guess = len(logits) if logits.is_cuda else min(_NUCLEUS_GUESS, len(logits))
    for count in (guess, len(logits)):
        best, token_ids = logits.topk(count)
        mass = chances[token_ids].cumsum(-1)
        if count == len(logits) or mass[-1] >= top_p:
            break
    return best[(mass < top_p).sum(0, keepdim=True).clamp(max=count - 1)]
