"""Where each sequence of one step lies, among the step's tokens and in a cache's pool."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from dynamo_mm.kernels.staging import copy_into, to_device

HEADER_COLUMNS = 3
# The block size of a pool of recurrent states. A sequence has two slots there in place of blocks:
# the one that a step reads, which is negative at the sequence's start, and the one that it writes.
STATES = 0
# In a pool of int8, a token's key or value has a float32 scale beside its levels.
SCALE_BYTES = 4


@dataclass(frozen=True)
class Reach:
    """The keys that a query sees: by default its own and all before it. A zero sets no limit."""

    window: int = 0  # the last so many, its own included
    chunk: int = 0  # those since the last multiple of this
    start: int = 0  # none before this position, which is a multiple of 16
    stop: int = 0  # all before this position and no others, wherever the query is
    two_way: bool = False  # also later ones, up to the batch's `visible_ends`

    def first_key(self, position: int) -> int:
        in_window = position - self.window + 1 if self.window else 0
        in_chunk = position - position % self.chunk if self.chunk else 0
        return max(self.start, in_window, in_chunk)


@dataclass(slots=True)
class AttentionBatch:
    """One int32 table, so that a step costs a single copy to the device.

    A row is `[first token, query length, context length, block, block, ...]`. A sequence's
    queries are the last tokens of its context. A row whose context is empty is padding.
    Blocks that no query reaches may be any number.
    """

    table: torch.Tensor
    host_table: np.ndarray
    block_size: int
    num_tokens: int
    max_query_len: int
    # int32 [tokens]: the end of each one's span, or its position plus one. None without spans.
    visible_ends: torch.Tensor | None = None
    # What has been worked out from the table, for the next layers.
    plans: dict[Any, Any] = field(default_factory=dict)

    @classmethod
    def build(
        cls,
        query_lens: Sequence[int],
        context_lens: Sequence[int],
        block_tables: Sequence[Sequence[int]],
        block_size: int,
        device: torch.device | str,
        visible_ends: torch.Tensor | None = None,
    ) -> Self:
        max_blocks = _count_blocks(max(context_lens, default=0), block_size)
        rows = np.zeros((len(query_lens), HEADER_COLUMNS + max_blocks), np.int32)
        _fill(rows, query_lens, context_lens, block_tables, block_size)
        table, longest = to_device(rows, device), max(query_lens, default=0)
        return cls(table, rows, block_size, sum(query_lens), longest, visible_ends)

    @classmethod
    def from_table(
        cls,
        rows: np.ndarray,
        block_size: int,
        device: torch.device | str,
        visible_ends: torch.Tensor | None = None,
    ) -> Self:
        """The batch whose `host_table` this was."""
        table, counts = to_device(rows, device), rows[:, 1].tolist()
        return cls(table, rows, block_size, sum(counts), max(counts, default=0), visible_ends)

    @classmethod
    def for_graph(
        cls, batch_size: int, longest: int, block_size: int, device: torch.device | str
    ) -> Self:
        """A decode batch at a fixed address, for a CUDA graph. All padding until `refill`."""
        rows = np.zeros((batch_size, HEADER_COLUMNS + _count_blocks(longest, block_size)), np.int32)
        rows[:, 0] = np.arange(batch_size)
        rows[:, 1] = 1
        return cls(torch.tensor(rows, device=device), rows, block_size, batch_size, 1)

    def narrowed(self, tokens: np.ndarray) -> Self:
        """These of its tokens alone, each as the last of its context, to read what is written."""
        rows = self.host_table[self.host_table[:, 0].searchsorted(tokens, "right") - 1]
        rows[:, 2] -= rows[:, 0] + rows[:, 1] - 1 - tokens
        rows[:, 0], rows[:, 1] = np.arange(len(tokens)), 1
        return self.from_table(rows, self.block_size, self.table.device)

    def refill(self, context_lens: Sequence[int], block_tables: Sequence[Sequence[int]]) -> None:
        """Point the leading rows at these sequences. The others write no KV and give zeros."""
        used = len(context_lens)
        _fill(self.host_table, [1] * used, context_lens, block_tables, self.block_size)
        self.host_table[used:, 2] = 0
        self.plans.clear()
        copy_into(self.table, self.host_table)


class CacheView(NamedTuple):
    """One cache group's memory, and a step's places in it.

    KV is [blocks, layers, 2, kv_heads, block_size, `cell_width`]. States are float32
    [slots, layers, values] or [slots, layers, heads, values], and the last slot is for padding.
    """

    pool: torch.Tensor
    batch: AttentionBatch


def cell_width(head_dim: int, dtype: torch.dtype) -> int:
    """The last axis of a KV pool."""
    return head_dim + SCALE_BYTES * (dtype == torch.int8)


def block_size_of(pool: torch.Tensor) -> int:
    return STATES if pool.ndim < 6 else pool.shape[-2]


def view_caches(
    pools: Sequence[torch.Tensor],
    query_lens: Sequence[int],
    context_lens: Sequence[int],
    block_tables: Sequence[Sequence[Sequence[int]]],
    visible_ends: torch.Tensor | None = None,
) -> list[CacheView]:
    """`block_tables` are by pool, and then by sequence."""
    lens, views = (query_lens, context_lens), []
    for pool, tables in zip(pools, block_tables, strict=True):
        batch = AttentionBatch.build(*lens, tables, block_size_of(pool), pool.device, visible_ends)
        views.append(CacheView(pool, batch))
    return views


def segment_table(segment_lens: Sequence[int]) -> torch.Tensor:
    """The same table for dense attention, where a segment is its own context and has no blocks."""
    lengths = np.asarray(segment_lens, np.int32)
    starts = lengths.cumsum(dtype=np.int32) - lengths
    return torch.from_numpy(np.stack([starts, lengths, lengths], axis=1))


def _count_blocks(tokens: int, block_size: int) -> int:
    return 2 if block_size == STATES else -(-tokens // block_size)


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
        needed = _count_blocks(context_len, block_size)
        if query_len > context_len or len(blocks) < needed:
            raise ValueError(
                f"sequence {row} has {query_len} new tokens and {len(blocks)} blocks of "
                f"{block_size} for a context of {context_len}"
            )
        rows[row, : HEADER_COLUMNS + needed] = (start, query_len, context_len, *blocks[:needed])
        start += query_len
