"""Sizes prefill chunks and encoder slices, from measured speed, so that streams keep flowing."""

import math
import time
from collections.abc import Sequence
from typing import Protocol

from dynamo_mm.engine.sequence import Chunk

# Roughly the context at which a token's attention costs as much as its matrix products.
_ATTENTION_CROSSOVER = 4096
_SMOOTHING = 0.3
# With no stream to serve, the tower still pauses this often to let new requests in.
_IDLE_SLICE_SECONDS = 0.1
# And a step lasts no longer, so that short work can pass and workers can divide their cores.
_IDLE_STEP_SECONDS = 0.25
_LEAST_IDLE_ALLOWANCE = 256.0  # smaller chunks would slow a lone prompt
_FIRST_ALLOWANCE = 32.0


def token_cost(context: int) -> float:
    return 1 + context / _ATTENTION_CROSSOVER


class Cores(Protocol):
    """A host's, which other workers may be using too."""

    def claim(self, *, for_prompts: bool) -> None:
        """Call before a step, on the thread that runs it."""

    def are_wanted(self) -> bool:
        """Whether another worker is at a prompt or its media."""


class Pacer:
    def __init__(self, gap_target_seconds: float, *, shares_cores: bool) -> None:
        """A target of 0 turns pacing off."""
        self._target = gap_target_seconds or math.inf
        self._unhurried = _IDLE_STEP_SECONDS if shares_cores or gap_target_seconds else math.inf
        self._least_idle_allowance = 1.0 if shares_cores else _LEAST_IDLE_ALLOWANCE
        self._decode_seconds = self._last_step_end = 0.0
        self._seconds_per_cost: float | None = None

    def spare_seconds(self, *, streaming: bool) -> float:
        """How long a step may spend on new requests."""
        if not streaming:
            return self._unhurried
        # Where decoding alone misses the target, new requests still get half of the time.
        return max(self._target - self._decode_seconds, self._decode_seconds)

    def next_step_due(self) -> float:
        """Until then, by `time.perf_counter`, streams can leave the cores to another worker."""
        spare = self._target - self._decode_seconds
        return self._last_step_end + spare if spare < math.inf else 0.0

    def seconds_since_step(self) -> float:
        return time.perf_counter() - self._last_step_end

    def prefill_allowance(self, seconds: float, *, streaming: bool) -> float:
        least = 1.0 if streaming else self._least_idle_allowance
        if self._seconds_per_cost is None:
            return math.inf if seconds == math.inf else max(least, _FIRST_ALLOWANCE)
        return max(least, seconds / self._seconds_per_cost)

    def prefill_seconds(self, chunks: Sequence[Chunk]) -> float:
        return _cost([chunk for chunk in chunks if chunk.is_prefill]) * (
            self._seconds_per_cost or 0
        )

    def seconds_for(self, start: int, end: int) -> float:
        """To compute these tokens of a prompt. Until one has been timed, anything is quicker."""
        return (end - start) * token_cost((start + end) // 2) * (self._seconds_per_cost or math.inf)

    def encode_seconds(self, seconds: float, *, streaming: bool) -> float:
        return seconds if streaming and seconds < math.inf else _IDLE_SLICE_SECONDS

    def observe(self, chunks: Sequence[Chunk], seconds: float) -> None:
        self._last_step_end = time.perf_counter()
        prefills = [chunk for chunk in chunks if chunk.is_prefill]
        if not prefills:
            self._decode_seconds += _SMOOTHING * (seconds - self._decode_seconds)
            return
        if len(prefills) < len(chunks):
            seconds = max(seconds - self._decode_seconds, seconds / 4)
        cost = _cost(prefills)
        previous = self._seconds_per_cost or seconds / cost
        self._seconds_per_cost = previous + _SMOOTHING * (seconds / cost - previous)


def _cost(chunks: Sequence[Chunk]) -> float:
    return sum((chunk.end - chunk.start) * token_cost(chunk.start) for chunk in chunks)
