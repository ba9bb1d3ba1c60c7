"""Keeps a transcript in the form that a speech model was trained on.

That is a series of segments: `<start> text <end>`, with times that never go back.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from dynamo_mm.kernels.staging import to_device
from dynamo_mm.protocol.request import TranscriptRules


def follow(rules: TranscriptRules, logits: torch.Tensor, outputs: Sequence[Sequence[int]]) -> None:
    """Rule out, in each row of `logits`, the tokens that cannot come after its output."""
    forbidden = np.zeros(logits.shape, np.bool_)
    for mask, output in zip(forbidden, outputs, strict=True):
        _forbid(rules, mask, output)
    logits.masked_fill_(to_device(forbidden, logits.device), -math.inf)
    # The chance that a segment ends here is spread over many nearby times.
    text, times = logits[:, : rules.first_time], logits[:, rules.first_time :]
    times_win = times.logsumexp(1, keepdim=True) > text.amax(1, keepdim=True)
    text.clamp_(max=torch.where(times_win, -math.inf, math.inf))


def _forbid(rules: TranscriptRules, mask: np.ndarray, output: Sequence[int]) -> None:
    first_time = rules.first_time
    mask[rules.end + 1 : first_time] = True
    mask[list(rules.never if output else rules.never + rules.never_first)] = True
    if not output:
        mask[:first_time] = True
        mask[rules.latest_first_time + 1 :] = True
    elif output[-1] < first_time:
        mask[first_time : max(output) + 1] = True
    elif len(output) == 1 or output[-2] >= first_time:  # a segment has just started
        mask[first_time:] = True
    else:
        mask[: rules.end] = True
        mask[first_time : max(output)] = True
