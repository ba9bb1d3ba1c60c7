"""Triton kernels that work on one token at a time."""

import triton
import triton.language as tl

from dynamo_mm.kernels.batch import HEADER_COLUMNS

HEADER = tl.constexpr(HEADER_COLUMNS)


@triton.jit
def norm_kernel(x, out, weight, bias, eps, WIDTH: tl.constexpr, CENTERED: tl.constexpr):
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    y = tl.load(x + at, inside, 0.0).to(tl.float32)
    if CENTERED:
        y = tl.where(inside, y - tl.sum(y) / WIDTH, 0.0)
    y *= tl.rsqrt(tl.sum(y * y) / WIDTH + eps) * tl.load(weight + columns, inside, 0.0)
    if bias is not None:
        y += tl.load(bias + columns, inside, 0.0)
    tl.store(out + at, y, inside)


@triton.jit
def swiglu_kernel(x, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(x + row * 2 * WIDTH + columns, inside, 0.0).to(tl.float32)
    up = tl.load(x + (row * 2 + 1) * WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def count_rows(table, sequences, table_width, rank, SCALE: tl.constexpr, TILE: tl.constexpr):
    """How many sequences start at or before `rank`: a token if TILE is 0, else a tile."""
    count = 0
    for base in range(0, sequences, 128):
        rows = base + tl.arange(0, 128)
        first = tl.load(table + rows * table_width, rows < sequences, 0)
        if TILE:
            first = first * SCALE // TILE + rows
        count += tl.sum(((first <= rank) & (rows < sequences)).to(tl.int32))
    return count


@triton.jit
def _prepare_heads(
    source,
    source_stride,
    target,
    target_stride,
    angles,
    weight,
    bias,
    eps,
    CENTERED: tl.constexpr,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TURNED: tl.constexpr,
):
    """Copies one token's heads through their norm and rotary, either of which may be None."""
    heads = tl.arange(0, triton.next_power_of_2(HEADS))[:, None]
    dims = tl.arange(0, triton.next_power_of_2(DIM))[None, :]
    HALF: tl.constexpr = max(TURNED // 2, 1)
    partners = (dims + HALF) % (2 * HALF) % DIM
    inside = (heads < HEADS) & (dims < DIM)
    x = tl.load(source + heads * source_stride + dims, inside, 0.0).to(tl.float32)
    partner = tl.load(source + heads * source_stride + partners, inside, 0.0).to(tl.float32)
    if weight is not None:
        if CENTERED:
            mean = tl.sum(x, 1, keep_dims=True) / DIM
            x = tl.where(inside, x - mean, 0.0)
            partner -= mean
        scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
        x *= scale * tl.load(weight + dims, dims < DIM, 0.0)
        partner *= scale * tl.load(weight + partners)
        if bias is not None:
            x += tl.load(bias + dims, dims < DIM, 0.0)
            partner += tl.load(bias + partners)
    if angles is not None:
        cos, sin = tl.load(angles + dims % HALF), tl.load(angles + HALF + dims % HALF)
        x = tl.where(dims < TURNED, x * cos + tl.where(dims < HALF, -partner, partner) * sin, x)
    tl.store(target + heads * target_stride + dims, x, inside)


@triton.jit(do_not_specialize=["sequences", "table_width"])
def prepare_kernel(
    qkv,
    queries,
    keys,
    rotary,
    table,
    sequences,
    table_width,
    block_stride,
    q_weight,
    q_bias,
    q_eps,
    Q_CENTERED: tl.constexpr,
    k_weight,
    k_bias,
    k_eps,
    K_CENTERED: tl.constexpr,
    v_weight,
    v_bias,
    v_eps,
    V_CENTERED: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    TURNED: tl.constexpr,
    Q_WIDTH: tl.constexpr,
    KV_WIDTH: tl.constexpr,
):
    """Norm and rotary, then Q to `queries`, and K and V to their slot in `keys`.

    `keys` is one layer of the pool. With a BLOCK_SIZE of 0 it is [tokens, 2, KV_HEADS, DIM].
    TURNED is the width of `rotary`, and the other two are `PagedAttention.widths`.
    """
    token = tl.program_id(0).to(tl.int64)
    source = qkv + token * (Q_WIDTH + KV_WIDTH)
    angles = rotary
    if rotary is not None:
        angles = rotary + token * TURNED
    if Q_WIDTH:
        q, target = Q_WIDTH // HEADS, queries + token * HEADS * DIM
        _prepare_heads(
            source, q, target, DIM, angles, q_weight, q_bias, q_eps, Q_CENTERED, HEADS, DIM, TURNED
        )
    if KV_WIDTH:
        row = table + (count_rows(table, sequences, table_width, token, 1, 0) - 1) * table_width
        context_len = tl.load(row + 2)
        if context_len > 0:
            if BLOCK_SIZE:
                position = token - tl.load(row) + context_len - tl.load(row + 1)
                block = tl.load(row + HEADER + position // BLOCK_SIZE).to(tl.int64)
                to = keys + block * block_stride + position % BLOCK_SIZE * DIM
            else:
                to = keys + token * block_stride
            CELL: tl.constexpr = max(BLOCK_SIZE, 1) * DIM
            k = source + Q_WIDTH
            _prepare_heads(
                k, DIM, to, CELL, angles, k_weight, k_bias, k_eps, K_CENTERED, KV_HEADS, DIM, TURNED
            )
            v, to = k + KV_HEADS * DIM, to + KV_HEADS * CELL
            _prepare_heads(
                v, DIM, to, CELL, None, v_weight, v_bias, v_eps, V_CENTERED, KV_HEADS, DIM, 0
            )
