"""Penalties, biases and masks. The host lists a batch's changes, and each kind is applied once."""

import math
from collections.abc import Sequence as Many
from typing import NamedTuple

import numpy as np
import torch

from dynamo_mm.engine import transcript
from dynamo_mm.engine.rows import changing_rows
from dynamo_mm.engine.sequence import Sequence
from dynamo_mm.kernels.staging import to_device
from dynamo_mm.protocol.request import Sampling


class Row(NamedTuple):
    """What one row of logits is for."""

    sequence: Sequence
    sampling: Sampling
    position: int  # of the token that is drawn


class _Entries:
    """Single logits of a batch, each with a value."""

    def __init__(self, logits: torch.Tensor) -> None:
        self._logits = logits
        self._places: list[np.ndarray] = []
        self._values: list[np.ndarray] = []

    def __bool__(self) -> bool:
        return bool(self._places)

    def add(
        self, row: int, token_ids: np.ndarray | Many[int], values: np.ndarray | Many[float] | float
    ) -> None:
        ids, vocabulary = np.asarray(token_ids, np.int64), self._logits.shape[1]
        # Such an id would change another row, or break a GPU's context.
        if ids.view(np.uint64).max(initial=0) >= vocabulary:
            raise IndexError(f"a token id is outside the vocabulary of {vocabulary}")
        self._places.append(ids + row * vocabulary)
        self._values.append(np.full(len(ids), values, np.float32))

    def on_device(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Their places in the flattened batch, and their values."""
        places, values = np.concatenate(self._places), np.concatenate(self._values)
        return to_device(places, self._logits.device), to_device(values, self._logits.device)


def has_penalties(sampling: Sampling) -> bool:
    return bool(
        sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
    )


def apply(logits: torch.Tensor, rows: Many[Row]) -> None:
    """Changes `logits` in place."""
    _penalize(logits, rows)
    _bias(logits, rows)
    _follow_transcripts(logits, rows)
    _forbid(logits, rows)


def _penalize(logits: torch.Tensor, rows: Many[Row]) -> None:
    factors, costs = _Entries(logits), _Entries(logits)
    for row, (sequence, sampling, _) in enumerate(rows):
        if not has_penalties(sampling):
            continue
        output = np.array(sequence.output, np.int64)
        if sampling.repetition_penalty != 1:
            seen = np.concatenate([sequence.prompt.token_ids, output])
            factors.add(row, seen, sampling.repetition_penalty)
        if sampling.presence_penalty or sampling.frequency_penalty:
            token_ids, counts = np.unique(output, return_counts=True)
            for_counts = sampling.frequency_penalty * counts.astype(np.float32)
            costs.add(row, token_ids, -(sampling.presence_penalty + for_counts))
    if factors:
        places, penalties = factors.on_device()
        values = logits.take(places)
        # A token that was seen twice is written twice, with the same value.
        logits.put_(places, torch.where(values > 0, values / penalties, values * penalties))
    if costs:
        logits.put_(*costs.on_device(), accumulate=True)


def _bias(logits: torch.Tensor, rows: Many[Row]) -> None:
    biases = _Entries(logits)
    for row, (_, sampling, _) in enumerate(rows):
        if sampling.logit_bias:
            token_ids, values = zip(*sampling.logit_bias, strict=True)
            biases.add(row, token_ids, values)
    if biases:
        logits.put_(*biases.on_device(), accumulate=True)


def _follow_transcripts(logits: torch.Tensor, rows: Many[Row]) -> None:
    followers = {
        row: (sampling.transcript, sequence.output)
        for row, (sequence, sampling, _) in enumerate(rows)
        if sampling.transcript is not None
    }
    if followers:
        with changing_rows(logits, list(followers)) as part:
            transcript.follow(part, list(followers.values()))


def _forbid(logits: torch.Tensor, rows: Many[Row]) -> None:
    masks, barred = {}, _Entries(logits)
    for row, (sequence, sampling, position) in enumerate(rows):
        may_stop = position - sequence.prompt_length >= sampling.min_tokens
        if sampling.allowed_token_ids:
            masks[row] = np.ones(logits.shape[1], np.bool_)
            masks[row][sequence.allowed_ids] = False
        if (words := sequence.bad_words) is not None:
            forbidden = masks[row] = words.forbidden(sequence.output) | masks.get(row, False)
            forbidden[list(sampling.stop_token_ids)] |= not may_stop
            sequence.is_cornered = bool(forbidden.all())
            if sequence.is_cornered:
                forbidden[words.end_token] = False
        elif sequence.grammar is not None:
            forbidden = sequence.grammar.forbidden()
            if not may_stop:
                complete = forbidden.copy()
                forbidden[list(sampling.stop_token_ids)] = True
                # A grammar that allows nothing more wins over `min_tokens`.
                forbidden = complete if forbidden.all() else forbidden
            masks[row] = forbidden[: logits.shape[1]]
        elif not may_stop:
            barred.add(row, sampling.stop_token_ids, -math.inf)
    if masks:
        with changing_rows(logits, list(masks)) as part:
            part.masked_fill_(to_device(np.array(list(masks.values())), part.device), -math.inf)
    if barred:
        logits.put_(*barred.on_device())
