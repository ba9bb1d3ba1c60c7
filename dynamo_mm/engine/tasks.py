"""The one place where the engine looks at what a sequence is for."""

from collections.abc import Callable

import numpy as np
import torch

from dynamo_mm.engine.runner import ModelRunner
from dynamo_mm.engine.sequence import Inspector, Sequence
from dynamo_mm.kernels.staging import to_device
from dynamo_mm.protocol import request
from dynamo_mm.protocol.blocks import cut_to_length, scored_tokens
from dynamo_mm.protocol.request import Prompt, Scores


def assign(sequence: Sequence, task: request.Task | None, runner: ModelRunner) -> None:
    match task:
        case request.Generate():
            sequence.sampling, sequence.awaits_kv = task.sampling, task.expects_kv
        case request.Export():
            sequence.exports = True
        case request.Pool():
            assert runner.pooling_head is not None
            sequence.inspector = Averager(task, runner.pooling_head)
            sequence.keeps_blocks &= task.start > 0  # a mean of all tokens can use no cached one
        case request.Score():
            sequence.inspector = Scorer(sequence.prompt, task)
            assign(sequence, task.then, runner)
        case request.Align():
            sequence.inspector = Aligner(task, runner)
            assign(sequence, task.then, runner)


class Averager(Inspector):
    def __init__(self, task: request.Pool, head: Callable[[np.ndarray], np.ndarray]) -> None:
        self.first, self.tokens = task.start, np.arange(task.start, task.end)
        self._head = head
        self._sums: dict[int, np.ndarray] = {}  # by their first place in `tokens`

    def take(self, sequence: Sequence, place: int, rows: torch.Tensor) -> None:
        """In float64, so that where a step cuts the sum hardly ever shows in its float32."""
        self._sums = {earlier: total for earlier, total in self._sums.items() if earlier < place}
        self._sums[place] = rows.cpu().numpy().sum(0, np.float64)

    def conclude(self, sequence: Sequence) -> np.ndarray:
        pooled = self._head(np.sum(list(self._sums.values()), 0) / len(self.tokens))
        if not np.isfinite(pooled).all():
            raise FloatingPointError("the pooled values are not numbers")
        return pooled


class Scorer(Inspector):
    def __init__(self, prompt: Prompt, task: request.Score) -> None:
        # A token's score is in the logits of the one before.
        self.tokens = np.flatnonzero(cut_to_length(prompt, scored_tokens(prompt))) - 1
        count = len(self.tokens)
        self.scores = Scores(
            np.zeros((count, 1 + task.alternatives), np.float32),
            np.zeros((count, task.alternatives), np.int32),
            np.zeros(count, np.int32),
        )

    def take(self, sequence: Sequence, place: int, rows: torch.Tensor) -> None:
        scores, part = self.scores, slice(place, place + len(rows))
        token_ids = sequence.layout.token_ids[self.tokens[part] + 1].astype(np.int64)
        logprobs = rows.log_softmax(-1)
        own = logprobs.gather(1, to_device(token_ids[:, None], rows.device))
        best, ids = logprobs.topk(scores.alternative_ids.shape[1])
        scores.logprobs[part] = torch.cat([own, best], 1).cpu().numpy()
        scores.alternative_ids[part] = ids.cpu().numpy()
        scores.ranks[part] = (logprobs > own).sum(1).cpu().numpy() + 1
        if np.isnan(scores.logprobs[part]).any():
            raise FloatingPointError("the prompt's scores are not numbers")

    def conclude(self, sequence: Sequence) -> Scores:
        return self.scores


class Aligner(Inspector):
    def __init__(self, task: request.Align, runner: ModelRunner) -> None:
        self._task, self._runner = task, runner

    def conclude(self, sequence: Sequence) -> np.ndarray:
        return self._runner.align(sequence, self._task)
