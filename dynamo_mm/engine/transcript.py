"""Keeps a transcript in the form that a speech model was trained on.

That is a series of segments: `<start> text <end>`, with times that never go back.
"""

import math
from collections.abc import Sequence

import torch

from dynamo_mm.protocol.request import TranscriptRules


def follow(rules: TranscriptRules, logits: torch.Tensor, output: Sequence[int]) -> None:
    """Rule out, in `logits`, the tokens that cannot come after `output`."""
    first_time = rules.first_time
    logits[rules.end + 1 : first_time] = -math.inf
    logits[list(rules.never if output else rules.never + rules.never_first)] = -math.inf
    if not output:
        logits[:first_time] = -math.inf
        logits[rules.latest_first_time + 1 :] = -math.inf
    else:
        _keep_segments(rules, logits, output)
        # The chance that a segment ends here is spread over many nearby times.
        times_win = logits[first_time:].logsumexp(0) > logits[:first_time].max()
        logits[:first_time].masked_fill_(times_win, -math.inf)


def _keep_segments(rules: TranscriptRules, logits: torch.Tensor, output: Sequence[int]) -> None:
    first_time = rules.first_time
    latest = max(output)
    if output[-1] < first_time:
        logits[first_time : latest + 1] = -math.inf
    elif len(output) == 1 or output[-2] >= first_time:  # a segment has just started
        logits[first_time:] = -math.inf
    else:
        logits[: rules.end] = -math.inf
        logits[first_time:latest] = -math.inf
