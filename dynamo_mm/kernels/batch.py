"""Where each sequence of one step lies, among the step's tokens and in the KV pool."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from dynamo_mm.kernels.staging import copy_into, to_device

HEADER_COLUMNS = 3


@dataclass(slots=True)
class AttentionBatch:
    """One int32 table, so that a step costs a single copy to the device.

    A row is `[first token, query length, context length, block, block, ...]`. A sequence's
    queries are the last tokens of its context. A row whose context is empty is padding.
    """

    table: torch.Tensor
    host_table: np.ndarray
    block_size: int
    num_tokens: int
    max_query_len: int
    plan: Any = None  # what a backend has worked out from the table, for its next layers

    @classmethod
    def build(
        cls,
        query_lens: Sequence[int],
        context_lens: Sequence[int],
        block_tables: Sequence[Sequence[int]],
        block_size: int,
        device: torch.device | str,
    ) -> Self:
        max_blocks = -(-max(context_lens, default=0) // block_size)
        rows = np.zeros((len(query_lens), HEADER_COLUMNS + max_blocks), np.int32)
        _fill(rows, query_lens, context_lens, block_tables, block_size)
        table = to_device(rows, device)
        return cls(table, rows, block_size, sum(query_lens), max(query_lens, default=0))

    @classmethod
    def from_table(cls, rows: np.ndarray, block_size: int, device: torch.device | str) -> Self:
        """The batch whose `host_table` this was."""
        table = to_device(rows, device)
        return cls(table, rows, block_size, int(rows[:, 1].sum()), int(rows[:, 1].max()))

    @classmethod
    def for_graph(
        cls, batch_size: int, max_blocks: int, block_size: int, device: torch.device | str
    ) -> Self:
        """A decode batch at a fixed address, for a CUDA graph. All padding until `refill`."""
        rows = np.zeros((batch_size, HEADER_COLUMNS + max_blocks), np.int32)
        rows[:, 0] = np.arange(batch_size)
        rows[:, 1] = 1
        return cls(torch.tensor(rows, device=device), rows, block_size, batch_size, 1)

    def refill(self, context_lens: Sequence[int], block_tables: Sequence[Sequence[int]]) -> None:
        """Point the leading rows at these sequences. The others write no KV and give zeros."""
        used = len(context_lens)
        _fill(self.host_table, [1] * used, context_lens, block_tables, self.block_size)
        self.host_table[used:, 2] = 0
        self.plan = None
        copy_into(self.table, self.host_table)


def segment_table(segment_lens: Sequence[int]) -> torch.Tensor:
    """The same table for dense attention, where a segment is its own context and has no blocks."""
    lengths = np.asarray(segment_lens, np.int32)
    starts = lengths.cumsum(dtype=np.int32) - lengths
    return torch.from_numpy(np.stack([starts, lengths, lengths], axis=1))


def _fill(
    rows: np.ndarray,
    query_lens: Sequence[int],
    context_lens: Sequence[int],
    block_tables: Sequence[Sequence[int]],
    block_size: int,
) -> None:
    start = 0
    sequences = zip(query_lens, context_lens, block_tables, strict=True)
    for row, (query_len, context_len, blocks) in enumerate(sequences):
        needed = -(-context_len // block_size)
        if query_len > context_len or len(blocks) < needed:
            raise ValueError(
                f"sequence {row} has {query_len} new tokens and {len(blocks)} blocks of "
                f"{block_size} for a context of {context_len}"
            )
        rows[row, : HEADER_COLUMNS + needed] = (start, query_len, context_len, *blocks[:needed])
        start += query_len
