"""Some rows of a batch, taken with a number of launches that does not depend on how many."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from dynamo_mm.kernels.staging import to_device


def take_rows(batch: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
    """`rows` ascend. The result may be a view."""
    if _are_neighbours(rows):
        return batch[rows[0] : rows[-1] + 1]
    return batch.index_select(0, to_device(np.array(rows), batch.device))


@contextmanager
def changing_rows(batch: torch.Tensor, rows: Sequence[int]) -> Iterator[torch.Tensor]:
    """As `take_rows`, but changes reach `batch`."""
    part = take_rows(batch, rows)
    yield part
    if not _are_neighbours(rows):
        batch.index_copy_(0, to_device(np.array(rows), batch.device), part)


def _are_neighbours(rows: Sequence[int]) -> bool:
    return rows[-1] - rows[0] + 1 == len(rows)
