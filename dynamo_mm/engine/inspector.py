"""Collects what a request wants to know about its prompt, while the chunks are computed."""

import numpy as np

from dynamo_mm.protocol.blocks import cut_to_length, scored_tokens
from dynamo_mm.protocol.request import Findings, Prompt, Scores, Scoring


class Inspector:
    """A chunk that is computed again, after a fault or a preemption, overwrites its own part."""

    def __init__(self, prompt: Prompt) -> None:
        self.asked = asked = prompt.inspection
        self.findings: Findings | None = None
        self.scored = np.empty(0, np.int64)  # the tokens that `Scores` has rows for
        if isinstance(asked, Scoring):
            self.scored = np.flatnonzero(cut_to_length(prompt, scored_tokens(prompt)))
            count = len(self.scored)
            self.findings = Scores(
                np.zeros((count, 1 + asked.alternatives), np.float32),
                np.zeros((count, asked.alternatives), np.int32),
                np.zeros(count, np.int32),
            )

    def predicted_by(self, start: int, end: int) -> range:
        """The rows of `Scores` that the logits of these tokens give."""
        return range(*self.scored.searchsorted([start + 1, end + 1]).tolist())
