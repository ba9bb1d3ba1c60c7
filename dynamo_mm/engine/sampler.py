"""Turns a batch of logits into tokens, on the device that holds them and without waiting for it."""

import math
from collections.abc import Sequence as Many
from dataclasses import dataclass

import numpy as np
import torch

from dynamo_mm.engine import logit_rules
from dynamo_mm.engine.logit_rules import Row
from dynamo_mm.engine.noise import GREEDY_TEMPERATURE, Noise
from dynamo_mm.engine.rows import take_rows
from dynamo_mm.engine.sequence import Chunk, Sequence
from dynamo_mm.kernels.staging import to_host
from dynamo_mm.protocol.request import Token


def needs_history(sequence: Sequence) -> bool:
    """Whether its next token cannot be sampled before its last one has been read."""
    return sequence.sampling is not None and (
        sequence.grammar is not None
        or sequence.sampling.transcript is not None
        or sequence.bad_words is not None
        or logit_rules.has_penalties(sequence.sampling)
    )


class _AskedLogprobs:
    """Of the rows that ask for them. They are the model's own, before any option changes them."""

    def __init__(self, logits: torch.Tensor, counts: dict[int, int]) -> None:
        """`counts` has the number of alternatives that each of those rows wants."""
        self._counts = counts
        self._all = take_rows(logits, list(counts)).log_softmax(-1)

    def fetch(self, token_ids: torch.Tensor) -> None:
        chosen = self._all.gather(1, take_rows(token_ids, list(self._counts))[:, None])
        most = max(self._counts.values())
        best = (self._all if most else chosen).topk(most)  # even none would take a pass over all
        self._parts = [to_host(part) for part in (chosen, *best)]
        del self._all  # it is large, and the next step may be launched before this one is read

    def read(self) -> dict[int, tuple[float, tuple[tuple[int, float], ...]]]:
        rows = zip(self._counts.items(), *(part.tolist() for part in self._parts), strict=True)
        return {
            row: (chosen, tuple(zip(ids[:count], values[:count], strict=True)))
            for (row, count), (chosen,), values, ids in rows
        }


@dataclass
class Sampled:
    """Results that may still be on their way from the device."""

    device_token_ids: torch.Tensor
    _token_ids: torch.Tensor
    _scores: torch.Tensor
    _logprobs: _AskedLogprobs | None

    def read(self) -> list[Token | None]:
        """None stands for a row in which no token has a finite score."""
        logprobs = self._logprobs.read() if self._logprobs else {}
        tokens: list[Token | None] = []
        pairs = zip(self._token_ids.tolist(), self._scores.tolist(), strict=True)
        for row, (token_id, score) in enumerate(pairs):
            if not math.isfinite(score):
                tokens.append(None)
            elif row in logprobs:
                tokens.append(Token(token_id, None, *logprobs[row]))
            else:
                tokens.append(Token(token_id))
        return tokens


def sample(logits: torch.Tensor, chunks: Many[Chunk], noise: Noise) -> Sampled:
    """One row of float32 `logits` per chunk; they are overwritten."""
    rows, counts, any_rules, any_draws = [], {}, False, False
    for row, (sequence, _, position, *_) in enumerate(chunks):
        sampling = sequence.sampling
        assert sampling is not None
        rows.append(Row(sequence, sampling, position))
        if sampling.logprobs is not None:
            counts[row] = sampling.logprobs
        any_rules |= bool(sampling.logit_bias or sampling.min_tokens or needs_history(sequence))
        any_rules |= bool(sampling.allowed_token_ids)
        any_draws |= sampling.temperature >= GREEDY_TEMPERATURE

    logprobs = _AskedLogprobs(logits, counts) if counts else None
    if any_rules:
        logit_rules.apply(logits, rows)
    if any_draws:
        logits = noise(logits, [(sampling, position) for _, sampling, position in rows])
    scores, token_ids = _row_maxima(logits)
    if logprobs:
        logprobs.fetch(token_ids)
    return Sampled(token_ids, to_host(token_ids), to_host(scores), logprobs)


def _row_maxima(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if not logits.is_cpu:
        scores, token_ids = logits.max(-1)
        return scores, token_ids
    # numpy's argmax is vectorised and torch's is not. Both take NaN for the largest value.
    rows = logits.numpy()
    token_ids = rows.argmax(-1)
    return torch.from_numpy(rows[np.arange(len(rows)), token_ids]), torch.from_numpy(token_ids)
