"""Triton flash attention for prefill, decode and vision towers."""

import triton
import triton.language as tl

from dynamo_mm.kernels.cuda.rowwise import HEADER, count_rows


@triton.jit
def _first_key(position, WINDOW: tl.constexpr, CHUNK: tl.constexpr, START: tl.constexpr):
    first = position * 0 + START
    if WINDOW:
        first = tl.maximum(first, position - WINDOW + 1)
    if CHUNK:
        first = tl.maximum(first, position - position % CHUNK)
    return first


@triton.jit(do_not_specialize=["sequences", "table_width"])
def attention_kernel(
    queries,
    keys,
    out,
    log_totals,
    visible_ends,
    table,
    sequences,
    table_width,
    block_stride,
    scale_log2,
    CAP_LOG2: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNK: tl.constexpr,
    START: tl.constexpr,
    STOP: tl.constexpr,
):
    """The grid is (tiles, KV heads, splits of the context). A row is one token of one head.

    Sequence i's tiles start at `first token * SHARING // ROWS + i`, which leaves room for all of
    them without a table of tiles. `keys` is as in `prepare_kernel`; a BLOCK_SIZE of 0 is dense.
    With several splits, `out` and `log_totals` have an axis for them after the heads.
    The last four arguments are a `Reach`'s.
    """
    SHARING: tl.constexpr = HEADS // KV_HEADS
    CELL: tl.constexpr = max(BLOCK_SIZE, 1) * DIM
    # Late tiles see the most keys, so they start first.
    tile = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    index = count_rows(table, sequences, table_width, tile, SHARING, ROWS) - 1
    entry = table + index * table_width
    first, query_len, context_len = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    first_row = (tile - first * SHARING // ROWS - index) * ROWS
    if first_row >= query_len * SHARING:
        return

    rows = first_row + tl.arange(0, ROWS)
    dims = tl.arange(0, max(triton.next_power_of_2(DIM), 16))[None, :]
    real = rows < query_len * SHARING
    heads = (first + rows // SHARING).to(tl.int64) * HEADS + kv_head * SHARING + rows % SHARING
    q = tl.load(queries + heads[:, None] * DIM + dims, real[:, None] & (dims < DIM), 0.0)
    offsets = tl.minimum(rows // SHARING, query_len - 1)
    limits = tl.full([ROWS], context_len, tl.int32)
    if STOP:
        limits = tl.minimum(limits, STOP)
    elif visible_ends is not None:
        limits = tl.load(visible_ends + first + offsets)
    elif BLOCK_SIZE:
        limits = context_len - query_len + offsets + 1
    firsts = _first_key(tl.maximum(context_len - query_len + offsets, 0), WINDOW, CHUNK, START)
    lowest, highest = tl.min(firsts), tl.max(limits)
    share = tl.cdiv(tl.cdiv(tl.maximum(highest - lowest, 0), splits), KEYS) * KEYS
    end = tl.minimum(highest, lowest + (split + 1) * share)

    # Finite, because a row may see none of a step's keys.
    peak = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    sums = tl.zeros(q.shape, tl.float32)
    for start in range(lowest + split * share, end, KEYS):
        positions = start + tl.arange(0, KEYS)
        written = positions < end
        if BLOCK_SIZE:
            blocks = tl.load(entry + HEADER + positions // BLOCK_SIZE, written, 0)
            slots = blocks.to(tl.int64) * block_stride + positions % BLOCK_SIZE * DIM
        else:
            slots = (first + positions).to(tl.int64) * block_stride
        at = keys + kv_head * CELL + slots[:, None] + dims
        inside = written[:, None] & (dims < DIM)
        scores = tl.dot(q, tl.trans(tl.load(at, inside, 0.0)), input_precision="ieee")
        scores *= scale_log2
        if CAP_LOG2 > 0:
            scores = (2 * tl.sigmoid(scores * (2 / CAP_LOG2)) - 1) * CAP_LOG2
        seen = (positions[None, :] >= firsts[:, None]) & (positions[None, :] < limits[:, None])
        scores = tl.where(seen, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        values = tl.load(at + KV_HEADS * CELL, inside, 0.0)
        sums = tl.dot(weights.to(q.dtype), values, sums * decay[:, None], input_precision="ieee")
        total = total * decay + tl.sum(weights, 1)
        peak = new_peak

    # The peak's own weight is 1, so this changes only padding and empty splits, into zeros.
    total = tl.maximum(total, 1.0)
    places = heads * splits + split
    tl.store(
        out + places[:, None] * DIM + dims, sums / total[:, None], real[:, None] & (dims < DIM)
    )
    if log_totals is not None:
        tl.store(log_totals + places, peak + tl.log2(total), real)


@triton.jit(do_not_specialize=["splits"])
def merge_kernel(parts, log_totals, out, splits, DIM: tl.constexpr, MAX_SPLITS: tl.constexpr):
    """Averages the splits of one head by their shares of the softmax."""
    head = tl.program_id(0).to(tl.int64)
    places = head * splits + tl.arange(0, MAX_SPLITS)
    used = tl.arange(0, MAX_SPLITS) < splits
    dims = tl.arange(0, triton.next_power_of_2(DIM))
    logs = tl.load(log_totals + places, used, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    values = tl.load(parts + places[:, None] * DIM + dims, used[:, None] & (dims < DIM), 0.0)
    merged = tl.sum(values * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + head * DIM + dims, merged, dims < DIM)
