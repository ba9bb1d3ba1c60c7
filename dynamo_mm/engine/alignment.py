"""Finds when a transcript's tokens are spoken, by dynamic time warping on cross-attention."""

import numpy as np
import torch
import torch.nn.functional as F

_MEDIAN_WIDTH = 7  # as in the Whisper paper's code


def token_starts(scores: torch.Tensor, skipped: int) -> np.ndarray:
    """`scores` are [heads, tokens, audio rows], before the softmax.

    For each token after the first `skipped`, gives the first row that it attends to.
    """
    total = torch.zeros_like(scores[0])
    for head in scores:
        weights = head.softmax(-1)
        spread, mean = torch.std_mean(weights, dim=0, correction=0)
        total += _smoothed((weights - mean) / spread.clamp(min=1e-30))
    return _warp(-total[skipped:].cpu().double().numpy())


def _smoothed(weights: torch.Tensor) -> torch.Tensor:
    margin = _MEDIAN_WIDTH // 2
    if weights.shape[1] <= margin:
        return weights
    padded = F.pad(weights, (margin, margin), mode="reflect")
    return padded.unfold(1, _MEDIAN_WIDTH, 1).median(-1).values


def _warp(costs: np.ndarray) -> np.ndarray:
    """Where each row starts on the cheapest path from corner to corner, going right and down."""
    totals = np.full((len(costs) + 1, costs.shape[1] + 1), np.inf)
    totals[0, 0] = 0
    entries = np.empty_like(costs)  # of entering a row there, less the row's costs before
    for row, own in enumerate(costs):
        running = own.cumsum()
        entries[row] = np.minimum(totals[row, :-1], totals[row, 1:]) - (running - own)
        totals[row + 1, 1:] = running + np.minimum.accumulate(entries[row])
    starts, end = np.zeros(len(costs), np.int32), costs.shape[1]
    for row in reversed(range(len(costs))):
        starts[row] = start = int(entries[row, :end].argmin())
        end = start + bool(totals[row, start + 1] <= totals[row, start])
    return starts
