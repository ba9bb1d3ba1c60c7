"""Paged attention for torch's own operator, which needs each context copied out of the pool.

A small operator costs more to call than to run, so the indices are worked out once for all layers,
and decoding sequences of like length go through one call.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from dynamo_mm.kernels.batch import HEADER_COLUMNS, AttentionBatch
from dynamo_mm.kernels.staging import to_device

# Of the contexts that are copied at once. Sequences that share a prefix each get a copy of it.
_GROUP_TOKENS = 4096


class _Group(NamedTuple):
    """Sequences with equally many queries and blocks."""

    rows: torch.Tensor  # of their queries, among the step's tokens
    blocks: torch.Tensor  # [sequences, 1, blocks]
    longest: int
    past_end: torch.Tensor | None  # [sequences, 1, longest, 1], where the contexts differ


class _Plan(NamedTuple):
    rows: torch.Tensor  # of the tokens that are no padding
    blocks: torch.Tensor  # and where each is stored
    offsets: torch.Tensor
    groups: list[_Group]


def store(fresh: torch.Tensor, kv: torch.Tensor, layer: int, batch: AttentionBatch) -> None:
    """`fresh` is [tokens, 2, kv_heads, head_dim]: the last keys and values of each context."""
    plan = _plan(batch)
    is_whole = len(plan.rows) == len(fresh)
    kv[plan.blocks, layer, :, :, plan.offsets] = fresh if is_whole else fresh[plan.rows]


def attend(
    q: torch.Tensor,
    kv: torch.Tensor,
    layer: int,
    batch: AttentionBatch,
    scale: float,
    *,
    causal: bool,
) -> torch.Tensor:
    """`q` is [tokens, heads, head_dim], and the result [tokens, heads * head_dim]."""
    _, layers, _, kv_heads, block_size, head_dim = kv.shape
    cells = kv.view(-1, block_size, head_dim)
    own_cells = torch.arange(2 * kv_heads * layer, 2 * kv_heads * (layer + 1), device=kv.device)
    out = q.new_zeros(q.shape)
    for rows, blocks, longest, past_end in _plan(batch).groups:
        count = len(blocks)
        wanted = own_cells.view(2, 1, -1, 1).add(blocks, alpha=2 * kv_heads * layers)
        context = cells.index_select(0, wanted.flatten()).view(2, count, kv_heads, -1, head_dim)
        context, visible = context[:, :, :, :longest], None
        if past_end is not None:
            # A mask alone would let a NaN in an unwritten slot through.
            context[:, :, :, -block_size:].masked_fill_(past_end[:, :, -block_size:], 0)
            visible = ~past_end.mT
        queries = q.index_select(0, rows)
        if len(rows) == count:
            # The heads that share keys stand in for queries, so those keys are read only once.
            queries = queries.view(count, kv_heads, -1, head_dim)
            keys, values = context.unbind()
            mixed = F.scaled_dot_product_attention(queries, keys, values, visible, scale=scale)
        else:
            mixed = _attend_chunk(queries, context, scale, causal=causal)
        out.index_copy_(0, rows, mixed.reshape(len(rows), -1, head_dim))
    return out.flatten(1)


def _attend_chunk(
    queries: torch.Tensor, context: torch.Tensor, scale: float, *, causal: bool
) -> torch.Tensor:
    count, length, visible = len(queries), context.shape[3], None
    if causal and count < length:
        visible = queries.new_ones(count, length, dtype=torch.bool).tril_(length - count)
    return F.scaled_dot_product_attention(
        queries.transpose(0, 1)[None],
        context[0],
        context[1],
        visible,
        is_causal=causal and visible is None,
        scale=scale,
        enable_gqa=True,
    )[0].transpose(0, 1)


def _plan(batch: AttentionBatch) -> _Plan:
    if batch.plan is None:
        table = batch.host_table.astype(np.int64)
        table = table[(table[:, 1] > 0) & (table[:, 2] > 0)]
        starts, counts, ends = table[:, :HEADER_COLUMNS].T
        owners = np.arange(len(table)).repeat(counts)
        within = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
        columns, offsets = np.divmod((ends - counts)[owners] + within, batch.block_size)
        places = np.stack(
            [starts[owners] + within, table[owners, HEADER_COLUMNS + columns], offsets]
        )
        rows, blocks, slots = to_device(places, batch.table.device)
        groups = [_group(table[members], batch) for members in _divide(table, batch.block_size)]
        batch.plan = _Plan(rows, blocks, slots, groups)
    return batch.plan


def _divide(table: np.ndarray, block_size: int) -> list[list[int]]:
    groups: list[list[int]] = []
    decoding = defaultdict(list)  # by their count of blocks
    for number, (count, end) in enumerate(table[:, 1:HEADER_COLUMNS].tolist()):
        if count == 1:
            decoding[-(-end // block_size)].append(number)
        else:
            groups.append([number])
    for blocks, members in decoding.items():
        most = max(1, _GROUP_TOKENS // (blocks * block_size))
        groups += [members[first : first + most] for first in range(0, len(members), most)]
    return groups


def _group(table: np.ndarray, batch: AttentionBatch) -> _Group:
    def place(values: np.ndarray) -> torch.Tensor:
        return to_device(values, batch.table.device)

    starts, counts, ends = table[:, :HEADER_COLUMNS].T
    longest, past_end = int(ends.max()), None
    if ends.min() < longest:
        past_end = place(np.arange(longest) >= ends[:, None])[:, None, :, None]
    blocks = table[:, None, HEADER_COLUMNS : HEADER_COLUMNS - (-longest // batch.block_size)]
    rows = (starts[:, None] + np.arange(counts[0])).flatten()
    return _Group(place(rows), place(blocks), longest, past_end)
