"""Keeps a transcript in the form that a speech model was trained on.

That is a series of segments: `<start> text <end>`, with times that never go back.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from dynamo_mm.kernels.staging import to_device
from dynamo_mm.protocol.request import TranscriptRules


def follow(logits: torch.Tensor, rows: Sequence[tuple[TranscriptRules, Sequence[int]]]) -> None:
    """Rule out, in each row of one model's `logits`, what cannot come after that row's output."""
    # On a CPU they are changed in place by numpy, since torch would wake its threads.
    barriers = logits.numpy() if logits.is_cpu else np.zeros(logits.shape, np.float32)
    for scores, (rules, output) in zip(barriers, rows, strict=True):
        for tokens in _forbidden(rules, output):
            scores[tokens] = -math.inf
    if not logits.is_cpu:
        logits += to_device(barriers, logits.device)
    # The chance that a segment ends here is spread over many nearby times.
    text, times = logits[:, : rules.first_time], logits[:, rules.first_time :]
    ending = times.logsumexp(1, keepdim=True)
    if logits.is_cpu:
        text.numpy()[ending.numpy()[:, 0] > text.numpy().max(1)] = -math.inf
    else:
        text.clamp_(max=torch.where(ending > text.amax(1, keepdim=True), -math.inf, math.inf))


def _forbidden(rules: TranscriptRules, output: Sequence[int]) -> list[slice | list[int]]:
    first_time = rules.first_time
    always: list[slice | list[int]] = [slice(rules.end + 1, first_time), list(rules.never)]
    if not output:
        late = slice(rules.latest_first_time + 1, None)
        return [*always, list(rules.never_first), slice(first_time), late]
    if output[-1] < first_time:
        return [*always, slice(first_time, max(output) + 1)]
    if len(output) == 1 or output[-2] >= first_time:  # a segment has just started
        end = [rules.end] if output[-1] < rules.earliest_open_end else []
        return [*always, slice(first_time, None), end]
    return [*always, slice(rules.end), slice(first_time, max(output))]
