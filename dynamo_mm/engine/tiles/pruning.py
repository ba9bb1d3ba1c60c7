"""Efficient Video Sampling (arXiv 2510.14624): drop the tokens that changed least."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import torch


def rows_to_keep(frames: Iterable[torch.Tensor], dropped: int) -> np.ndarray:
    """A mask over all rows of two or more frames, each [rows, width]. The first stays whole."""
    change = torch.stack(
        [
            1 - torch.cosine_similarity(frame.float(), previous.float(), dim=-1)
            for previous, frame in pairwise(frames)
        ]
    )
    scores = torch.cat([torch.full_like(change[0], torch.inf), change.flatten()])
    order = scores.argsort(descending=True, stable=True)
    keep = np.zeros(len(scores), bool)
    keep[order[: len(scores) - dropped].numpy()] = True
    return keep
