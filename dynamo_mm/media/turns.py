"""Finds a speaker's turns in sound as it arrives, and keeps only the turn that is open."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dynamo_mm.media.voice import CHUNK, RATE

LONGEST_TURN = 600 * RATE
_LONG_TURN = 60 * RATE  # after which a breath ends it
_BREATH = 3 * CHUNK
_LEAST_CHUNKS = 3
_HYSTERESIS = 0.15


class TurnRules(NamedTuple):
    threshold: float
    padding: int  # in samples, as are all places and lengths here
    silence: int


class TurnEdge(NamedTuple):
    is_start: bool
    at: int  # among all samples so far


class TurnBuffer:
    def __init__(self) -> None:
        self.start = 0  # of the samples that it holds
        self.in_turn = False
        self.is_voiced = False  # at its very end
        self._sound = bytearray()
        self._judged = self._voiced_until = self._voiced_chunks = 0
        self._onset: int | None = None

    def __len__(self) -> int:
        return len(self._sound) // 2

    def samples(self, first: int = 0) -> np.ndarray:
        return np.frombuffer(self._sound[2 * first :], np.int16)

    def take(self, end: int | None = None) -> np.ndarray:
        """Removes and returns what comes before `end`. That closes the turn."""
        taken = np.frombuffer(self._sound[: None if end is None else 2 * (end - self.start)], "h")
        self._drop(len(taken))
        self.in_turn, self._onset, self._voiced_chunks = False, None, 0
        return taken

    def add(
        self, samples: np.ndarray, chances: np.ndarray, rules: TurnRules | None
    ) -> Iterator[TurnEdge]:
        """`chances` are the `Detector`'s. At a turn's end the caller must `take` it."""
        self._sound += samples.tobytes()
        for chance in chances.tolist():
            self._judged += CHUNK
            threshold = rules.threshold if rules else 0.5
            self.is_voiced = chance >= threshold - _HYSTERESIS * (self._onset is not None)
            if rules:
                yield from self._judge(chance, rules)

    def _judge(self, chance: float, rules: TurnRules) -> Iterator[TurnEdge]:
        now = self._judged
        if self.is_voiced:
            self._onset = now - CHUNK if self._onset is None else self._onset
            self._voiced_until = now
            self._voiced_chunks += chance >= rules.threshold
        if not self.in_turn:
            first = now if self._onset is None else self._onset
            self._drop(max(0, first - rules.padding - self.start))
            if self._voiced_chunks >= _LEAST_CHUNKS:
                self.in_turn = True
                yield TurnEdge(True, self.start)
        enough = min(rules.silence, _BREATH) if now - self.start > _LONG_TURN else rules.silence
        if now - self._voiced_until >= max(enough, 1) or now - self.start >= LONGEST_TURN:
            if self.in_turn:
                yield TurnEdge(False, now)
            self._onset, self._voiced_chunks = None, 0

    def _drop(self, count: int) -> None:
        del self._sound[: 2 * count]
        self.start += count
