"""Runs one sequence through a decoder without an engine, to check it or to warm it up."""

from collections.abc import Sequence

import numpy as np
import torch

from dynamo_mm.kernels.batch import STATES, block_size_of, view_caches
from dynamo_mm.kernels.staging import to_device
from dynamo_mm.models.interface import Decoder, Step


class LoneSequence:
    def __init__(self, decoder: Decoder, pools: Sequence[torch.Tensor]) -> None:
        self._decoder = decoder
        self._pools = pools
        self._length = 0

    def extend(
        self,
        token_ids: torch.Tensor,
        positions: torch.Tensor,
        media: tuple[torch.Tensor, torch.Tensor] | None,
        wanted: torch.Tensor,
        visible_ends: np.ndarray | None = None,
    ) -> torch.Tensor:
        """The logits of the `wanted` among these next tokens. See `Step` and `AttentionBatch`."""
        count, tables = len(token_ids), [[self._table(pool)] for pool in self._pools]
        self._length += count
        ends = None if visible_ends is None else to_device(visible_ends, token_ids.device).int()
        caches = view_caches(self._pools, [count], [self._length], tables, ends)
        step = Step(token_ids, positions, media, caches, wanted)
        return self._decoder.logits(self._decoder.forward(step))

    def _table(self, pool: torch.Tensor) -> Sequence[int]:
        if block_size_of(pool) == STATES:
            return [0 if self._length else -1, 0]
        return range(len(pool))
