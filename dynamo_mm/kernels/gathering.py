"""Paged attention for torch's own operator, which needs each context copied out of the pool.

A small operator costs more to call than to run, so the indices are worked out once for all layers,
and decoding sequences of like length go through one call.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from dynamo_mm.kernels.batch import HEADER_COLUMNS, SCALE_BYTES, AttentionBatch, Reach
from dynamo_mm.kernels.staging import to_device

# Of the contexts that are copied at once. Sequences that share a prefix each get a copy of it.
_GROUP_TOKENS = 4096


class _Group(NamedTuple):
    """Sequences with equally many queries, and equally many blocks within their reach."""

    rows: torch.Tensor  # of their queries, among the step's tokens
    blocks: torch.Tensor  # [sequences, 1, blocks]
    keys: slice  # of those blocks' slots, the ones that any query sees
    unseen: torch.Tensor | None  # [sequences, 1, keys, 1], where the contexts differ
    visible: torch.Tensor | None  # [sequences, 1, queries, keys]; None is plainly causal


def store(fresh: torch.Tensor, kv: torch.Tensor, layer: int, batch: AttentionBatch) -> None:
    """`fresh` is [tokens, 2, kv_heads, head_dim]: the last keys and values of each context."""
    if store not in batch.plans:
        batch.plans[store] = _places(batch)
    rows, blocks, offsets = batch.plans[store]
    fresh = _narrowed(fresh) if kv.dtype == torch.int8 else fresh
    kv[blocks, layer, :, :, offsets] = fresh if len(rows) == len(fresh) else fresh[rows]


def _narrowed(rows: torch.Tensor) -> torch.Tensor:
    scales = rows.abs().amax(-1, keepdim=True).float().clamp_(min=1e-30) / 127
    return torch.cat([(rows / scales).round_().to(torch.int8), scales.view(torch.int8)], dim=-1)


def _widened(rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    scales = rows[..., -SCALE_BYTES:].clone(memory_format=torch.contiguous_format)
    return (rows[..., :-SCALE_BYTES] * scales.view(torch.float32)).to(dtype)


def attend(
    q: torch.Tensor,
    kv: torch.Tensor,
    layer: int,
    batch: AttentionBatch,
    reach: Reach,
    scale: float,
    soft_cap: float,
) -> torch.Tensor:
    """`q` and the result are [tokens, heads, head_dim]."""
    if reach not in batch.plans:
        batch.plans[reach] = _groups(batch, reach)
    (_, layers, _, kv_heads, block_size, width), head_dim = kv.shape, q.shape[-1]
    cells = kv.view(-1, block_size, width)
    own_cells = torch.arange(2 * kv_heads * layer, 2 * kv_heads * (layer + 1), device=kv.device)
    out = q.new_zeros(q.shape)
    for rows, blocks, keys, unseen, visible in batch.plans[reach]:
        count = len(blocks)
        wanted = own_cells.view(2, 1, -1, 1).add(blocks, alpha=2 * kv_heads * layers)
        context = cells.index_select(0, wanted.flatten()).view(2, count, kv_heads, -1, width)
        context = context[:, :, :, keys]
        if kv.dtype == torch.int8:
            context = _widened(context, q.dtype)
        if unseen is not None:
            # A mask alone would let a NaN in an unwritten slot through.
            context[:, :, :, -block_size:].masked_fill_(unseen[:, :, -block_size:], 0)
        queries = q.index_select(0, rows)
        if len(rows) == count:
            # The heads that share keys stand in for queries, so those keys are read only once.
            queries = queries.view(count, kv_heads, -1, head_dim)
            mixed = _mix(queries, context, visible, False, scale, soft_cap)
        else:
            queries = queries.transpose(0, 1)[None]
            mixed = _mix(queries, context, visible, visible is None, scale, soft_cap)
            mixed = mixed[0].transpose(0, 1)
        out.index_copy_(0, rows, mixed.reshape(len(rows), -1, head_dim))
    return out


def _mix(
    queries: torch.Tensor,
    context: torch.Tensor,
    visible: torch.Tensor | None,
    is_causal: bool,
    scale: float,
    soft_cap: float,
) -> torch.Tensor:
    keys, values = context.unbind()
    if not soft_cap:
        return F.scaled_dot_product_attention(
            queries, keys, values, visible, is_causal=is_causal, scale=scale, enable_gqa=True
        )
    keys, values = context.repeat_interleave(queries.shape[1] // context.shape[2], dim=2)
    scores = (queries @ keys.mT).float().mul_(scale / soft_cap).tanh_().mul_(soft_cap)
    if is_causal:
        visible = scores.new_ones(scores.shape[2:], dtype=torch.bool).tril_()
    if visible is not None:
        scores.masked_fill_(~visible, -math.inf)
    return scores.softmax(-1).to(values.dtype) @ values


def _real_rows(batch: AttentionBatch) -> np.ndarray:
    table = batch.host_table.astype(np.int64)
    return table[(table[:, 1] > 0) & (table[:, 2] > 0)]


def _places(batch: AttentionBatch) -> tuple[torch.Tensor, ...]:
    """The rows of the tokens that are no padding, and the block and offset of each."""
    table = _real_rows(batch)
    starts, counts, ends = table[:, :HEADER_COLUMNS].T
    owners = np.arange(len(table)).repeat(counts)
    within = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
    columns, offsets = np.divmod((ends - counts)[owners] + within, batch.block_size)
    places = np.stack([starts[owners] + within, table[owners, HEADER_COLUMNS + columns], offsets])
    return to_device(places, batch.table.device).unbind()


def _groups(batch: AttentionBatch, reach: Reach) -> list[_Group]:
    table, size = _real_rows(batch), batch.block_size
    groups: list[list[int]] = []
    decoding = defaultdict(list)  # by their count of blocks
    for number, (count, end) in enumerate(table[:, 1:HEADER_COLUMNS].tolist()):
        if count == 1:
            blocks = -(-(reach.stop or end) // size) - reach.first_key(end - 1) // size
            # Slots before `start` were never written, so they are cut off for all alike.
            decoding[blocks, reach.start and reach.first_key(end - 1) % size].append(number)
        else:
            groups.append([number])
    for (blocks, _), members in decoding.items():
        most = max(1, _GROUP_TOKENS // (blocks * size))
        groups += [members[first : first + most] for first in range(0, len(members), most)]
    return [_group(table[members], batch, reach) for members in groups]


def _group(table: np.ndarray, batch: AttentionBatch, reach: Reach) -> _Group:
    def place(values: np.ndarray) -> torch.Tensor:
        return to_device(values, batch.table.device)

    size, (starts, counts, ends) = batch.block_size, table[:, :HEADER_COLUMNS].T
    offsets = np.arange(counts[0])
    rows, positions = starts[:, None] + offsets, (ends - counts)[:, None] + offsets
    # From here on, keys are counted from each sequence's first block within reach.
    firsts = np.array([reach.first_key(at) for at in positions.flatten().tolist()])
    firsts = firsts.reshape(positions.shape)
    first_blocks = firsts[:, :1] // size
    limits = np.full_like(positions, reach.stop) if reach.stop else positions + 1
    firsts, limits = firsts - first_blocks * size, limits - first_blocks * size
    keys = slice(int(firsts.min()), int(limits.max()))
    columns = HEADER_COLUMNS + first_blocks + np.arange(-(-keys.stop // size))
    blocks = np.take_along_axis(table, columns, axis=1)[:, None]

    span_ends = batch.visible_ends if reach.two_way and len(offsets) > 1 else None
    is_causal = len(offsets) == 1 or (limits[0, 0] == keys.start + 1 and not reach.stop)
    is_alike = limits[:, -1].min() == keys.stop
    if is_causal and is_alike and firsts.max() == keys.start and span_ends is None:
        return _Group(place(rows.flatten()), place(blocks), keys, None, None)
    at = torch.arange(keys.start, keys.stop, device=batch.table.device)
    bounds = (
        place(limits) if span_ends is None else span_ends[place(rows)] - place(first_blocks * size)
    )
    visible = ((at >= place(firsts)[..., None]) & (at < bounds[..., None]))[:, None]
    unseen = None if is_alike else (at >= place(limits)).unsqueeze(1).unsqueeze(3)
    return _Group(place(rows.flatten()), place(blocks), keys, unseen, visible)
