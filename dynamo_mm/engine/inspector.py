"""Collects what a request wants to know about its prompt, while the chunks are computed."""

import numpy as np

from dynamo_mm.protocol.blocks import cut_to_length, scored_tokens
from dynamo_mm.protocol.request import Findings, Pooling, Prompt, Scores, Scoring


class Inspector:
    """A chunk that is computed again, after a fault or a preemption, overwrites its own part."""

    def __init__(self, prompt: Prompt) -> None:
        self.asked = asked = prompt.inspection
        self.first = prompt.first_inspected or 0
        self.findings: Findings | None = None
        self.tokens = np.empty(0, np.int64)  # those whose logits it needs, rising
        self._sums: dict[int, np.ndarray] = {}  # by their first place in `tokens`
        if isinstance(asked, Pooling):
            self.tokens = np.arange(asked.start, asked.end)
        elif isinstance(asked, Scoring):
            # A token's score is in the logits of the one before.
            self.tokens = np.flatnonzero(cut_to_length(prompt, scored_tokens(prompt))) - 1
            count = len(self.tokens)
            self.findings = Scores(
                np.zeros((count, 1 + asked.alternatives), np.float32),
                np.zeros((count, asked.alternatives), np.int32),
                np.zeros(count, np.int32),
            )

    def places(self, start: int, end: int) -> range:
        """Of a chunk's tokens, in `tokens`."""
        return range(*self.tokens.searchsorted([start, end]).tolist())

    def add_states(self, place: int, states: np.ndarray) -> None:
        """In float64, so that where a step cuts the sum hardly ever shows in its float32."""
        self._sums = {earlier: total for earlier, total in self._sums.items() if earlier < place}
        self._sums[place] = states.sum(0, np.float64)

    def mean_state(self) -> np.ndarray:
        return np.sum(list(self._sums.values()), 0) / len(self.tokens)
