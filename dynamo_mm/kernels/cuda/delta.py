"""The gated delta rule in Triton. It takes the tokens one by one, with a matrix in registers."""

from dataclasses import astuple

import torch
import triton
import triton.language as tl

from dynamo_mm.kernels.batch import HEADER_COLUMNS, AttentionBatch
from dynamo_mm.kernels.cuda.rowwise import HEADER, count_rows
from dynamo_mm.kernels.delta import LENGTH_EPS, DeltaRule

ROW = tl.constexpr(HEADER_COLUMNS + 2)
EPS = tl.constexpr(LENGTH_EPS)
_STRIP = 32  # columns of a matrix to a program


class TritonDeltaRule(DeltaRule):
    def __call__(
        self,
        x: torch.Tensor,
        rates: torch.Tensor,
        states: torch.Tensor,
        layer: int,
        batch: AttentionBatch,
    ) -> torch.Tensor:
        shape, tokens, table = self.shape, len(x), batch.table
        x, sizes, out = x.contiguous(), astuple(shape), x.new_empty(tokens, shape.widths[-1])
        if not tokens:
            return out
        mixed = rates.new_empty(tokens, shape.key_heads, sum(shape.head_channels))
        y = torch.zeros_like(out, dtype=torch.float32)  # padding is not written
        pool = states[:, layer], states.stride(0), states.stride(2), table
        convolve_kernel[tokens, shape.key_heads](x, self.taps, mixed, *pool, len(table), *sizes)
        recur_kernel[len(table), shape.value_heads, triton.cdiv(shape.value_dim, _STRIP)](
            x, mixed, rates.contiguous(), self.log_rate, self.step_bias, y, *pool, *sizes, _STRIP
        )
        gate_kernel[tokens, shape.value_heads](
            y, x[:, -out.shape[1] :], x.stride(0), self.gain, self.eps, out, shape.value_dim
        )
        return out


@triton.jit
def _columns(head, channels, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUES: tl.constexpr):
    """Where a key head's channels lie among all queries, keys and values."""
    part = tl.minimum(channels // KEY_DIM, 2)
    return channels + part * (HEADS - 1) * KEY_DIM + head * tl.where(part < 2, KEY_DIM, VALUES)


@triton.jit
def _input_at(offset, x, width, recent, CHANNELS: tl.constexpr, has_past, inside):
    """`offset` counts from the step's first token, at which `x` points and `recent` ends."""
    fresh = tl.load(x + offset * width, inside & (offset >= 0), 0.0).to(tl.float32)
    return fresh + tl.load(recent + offset * CHANNELS, inside & (offset < 0) & has_past, 0.0)


@triton.jit(do_not_specialize=["sequences"])
def convolve_kernel(
    x,
    taps,
    mixed,
    states,
    slot_stride,
    head_stride,
    table,
    sequences,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KERNEL: tl.constexpr,
):
    """One token's query, key and values of one key head, to `mixed`."""
    CHANNELS: tl.constexpr = 2 * KEY_DIM + SHARING * VALUE_DIM
    WIDTH: tl.constexpr = 2 * HEADS * (CHANNELS - KEY_DIM)
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = table + (count_rows(table, sequences, ROW, token, 1, 0) - 1) * ROW
    first, source = tl.load(row).to(tl.int64), tl.load(row + HEADER).to(tl.int64)
    channels = tl.arange(0, triton.next_power_of_2(CHANNELS))
    inside = (channels < CHANNELS) & (tl.load(row + 2) > 0)
    columns = _columns(head, channels, HEADS, KEY_DIM, SHARING * VALUE_DIM)
    fresh = x + first * WIDTH + columns
    recent = states + source * slot_stride + head * head_stride + (KERNEL - 1) * CHANNELS + channels
    total = tl.zeros(channels.shape, tl.float32)
    for tap in tl.static_range(KERNEL):
        offset = token - first + tap - (KERNEL - 1)
        value = _input_at(offset, fresh, WIDTH, recent, CHANNELS, source >= 0, inside)
        total += value * tl.load(taps + columns * KERNEL + tap, inside, 0.0)
    total *= tl.sigmoid(total)
    part = channels // KEY_DIM
    q_scale = tl.rsqrt((tl.sum(tl.where(part == 0, total * total, 0.0)) + EPS) * KEY_DIM)
    k_scale = tl.rsqrt(tl.sum(tl.where(part == 1, total * total, 0.0)) + EPS)
    total *= tl.where(part == 0, q_scale, tl.where(part == 1, k_scale, 1.0))
    tl.store(mixed + (token * HEADS + head) * CHANNELS + channels, total, inside)


@triton.jit
def recur_kernel(
    x,
    mixed,
    rates,
    log_rate,
    step_bias,
    y,
    states,
    slot_stride,
    head_stride,
    table,
    HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KERNEL: tl.constexpr,
    STRIP: tl.constexpr,
):
    """Takes a strip of one matrix through a sequence's tokens, and writes the new state."""
    CHANNELS: tl.constexpr = 2 * KEY_DIM + SHARING * VALUE_DIM
    WIDTH: tl.constexpr = 2 * HEADS * (CHANNELS - KEY_DIM)
    row, value_head = table + tl.program_id(0) * ROW, tl.program_id(1)
    if tl.load(row + 2) > 0:
        head, own = value_head // SHARING, value_head % SHARING
        first, count = tl.load(row).to(tl.int64), tl.load(row + 1)
        source = tl.load(row + HEADER).to(tl.int64)
        before = states + source * slot_stride + head * head_stride
        after = states + tl.load(row + HEADER + 1).to(tl.int64) * slot_stride + head * head_stride
        rows = tl.arange(0, triton.next_power_of_2(KEY_DIM))
        strip = tl.program_id(2) * STRIP + tl.arange(0, STRIP)
        cells = (KERNEL - 1) * CHANNELS + (own * KEY_DIM + rows[:, None]) * VALUE_DIM + strip
        inside = (rows[:, None] < KEY_DIM) & (strip < VALUE_DIM)
        matrix = tl.load(before + cells, inside & (source >= 0), 0.0)
        rate, bias = tl.exp(tl.load(log_rate + value_head)), tl.load(step_bias + value_head)
        for offset in range(count):
            token = first + offset
            inputs = mixed + (token * HEADS + head) * CHANNELS
            q = tl.load(inputs + rows, rows < KEY_DIM, 0.0)[:, None]
            k = tl.load(inputs + KEY_DIM + rows, rows < KEY_DIM, 0.0)[:, None]
            v = tl.load(inputs + 2 * KEY_DIM + own * VALUE_DIM + strip, strip < VALUE_DIM, 0.0)
            b = rates + token * 2 * HEADS * SHARING + value_head
            step = tl.load(b + HEADS * SHARING) + bias
            matrix *= tl.exp(-rate * (tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))))
            matrix += k * (tl.sigmoid(tl.load(b)) * (v - tl.sum(k * matrix, 0)))
            at = (token * HEADS * SHARING + value_head) * VALUE_DIM + strip
            tl.store(y + at, tl.sum(q * matrix, 0), strip < VALUE_DIM)
        tl.store(after + cells, matrix, inside)

        if (own == 0) & (tl.program_id(2) == 0):
            channels = tl.arange(0, triton.next_power_of_2(CHANNELS))
            fresh = x + first * WIDTH
            fresh += _columns(head, channels, HEADS, KEY_DIM, SHARING * VALUE_DIM)
            recent, is_channel = before + (KERNEL - 1) * CHANNELS + channels, channels < CHANNELS
            for age in tl.static_range(KERNEL - 1):
                kept = count + age - (KERNEL - 1)
                value = _input_at(kept, fresh, WIDTH, recent, CHANNELS, source >= 0, is_channel)
                tl.debug_barrier()  # the two slots may be one
                tl.store(after + age * CHANNELS + channels, value, is_channel)


@triton.jit
def gate_kernel(y, gates, gates_stride, gain, eps, out, DIM: tl.constexpr):
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    dims = tl.arange(0, triton.next_power_of_2(DIM))
    at = (token * tl.num_programs(1) + head) * DIM + dims
    values = tl.load(y + at, dims < DIM, 0.0)
    values *= tl.rsqrt(tl.sum(values * values) / DIM + eps) * tl.load(gain + dims, dims < DIM, 0.0)
    z = tl.load(gates + token * gates_stride + head * DIM + dims, dims < DIM, 0.0).to(tl.float32)
    tl.store(out + at, values * z * tl.sigmoid(z), dims < DIM)
