"""A product with a packed weight, which is widened only in registers, a tile at a time."""

import math

import torch
import triton
import triton.language as tl

from dynamo_mm.kernels.weight import MIDDLE, Weight

# Decode waits for memory, so the inputs are split until each of an H100's 132 SMs has a few
# programs. Prefill has enough tiles, and makes them large to widen each weight less often.
_DECODE_TOKENS = 64
_DECODE_PROGRAMS = 512
_LEAST_SPLIT_INPUTS = 512
_LEAST_STEP = 32
_FINISH_BLOCK = 512


def packed_product(
    x: torch.Tensor, weight: Weight, bias: torch.Tensor | None, residual: torch.Tensor | None
) -> torch.Tensor:
    """`x @ weight.T + bias + residual`, in a new tensor. The weight's parts are contiguous."""
    tokens, outputs, inputs = len(x), weight.outputs, weight.inputs
    out = x.new_empty(tokens, outputs)
    if x.shape[1] != inputs or (residual is not None and residual.shape != out.shape):
        raise ValueError(f"expected {inputs} inputs, and {outputs} outputs in a residual")
    if not tokens:
        return out
    x = x.contiguous() if weight.order is None else x.index_select(1, weight.order)
    bias, residual = (None if part is None else part.contiguous() for part in (bias, residual))

    is_decode = tokens <= _DECODE_TOKENS
    token_tile = max(triton.next_power_of_2(tokens), 16) if is_decode else 128
    output_tile = 64 if is_decode else 128
    step = input_step(weight, x.dtype, few_tokens=is_decode)
    output_tiles, splits = triton.cdiv(outputs, output_tile), 1
    if is_decode:
        splits = max(min(_DECODE_PROGRAMS // output_tiles, inputs // _LEAST_SPLIT_INPUTS), 1)
    span = triton.cdiv(inputs, splits * step) * step
    splits = triton.cdiv(inputs, span)

    # Partial sums are added in a fixed order, which atomic additions would not keep.
    parts = out if splits == 1 else x.new_empty(splits, tokens, outputs, dtype=torch.float32)
    product_kernel[triton.cdiv(tokens, token_tile), output_tiles, splits](
        x,
        weight.data,
        weight.scales,
        weight.zeros,
        weight.offsets,
        *((bias, residual) if splits == 1 else (None, None)),
        parts,
        tokens,
        outputs,
        inputs,
        weight.format,
        MIDDLE.get(weight.format, 0),
        weight.group,
        token_tile,
        output_tile,
        step,
        span,
        is_decode,
        num_warps=4 if is_decode else 8,
        num_stages=3,
    )
    if splits > 1:
        finish_kernel[tokens, triton.cdiv(outputs, _FINISH_BLOCK)](
            parts, bias, residual, out, outputs, splits, _FINISH_BLOCK
        )
    return out


def input_step(weight: Weight, dtype: torch.dtype, *, few_tokens: bool) -> int:
    """The inputs of one tile: inside one group if that can be, so that a row has one scale."""
    # Tiles of float32 take twice the shared memory, and the GPUs that need them have the least.
    most = _LEAST_STEP if dtype == torch.float32 else 128 if few_tokens else 64
    if weight.format == "float" or weight.group >= weight.inputs:
        return most
    return max(math.gcd(weight.group, most), _LEAST_STEP)


@triton.jit
def _levels(data, rows, start, INPUTS: tl.constexpr, FORMAT: tl.constexpr, STEP: tl.constexpr):
    """[rows, STEP] of uint8, or of floats."""
    PER_BYTE: tl.constexpr = 2 if FORMAT == "int4" else 1
    WIDTH: tl.constexpr = (INPUTS + PER_BYTE - 1) // PER_BYTE
    columns = tl.multiple_of(start // PER_BYTE, STEP // PER_BYTE) + tl.arange(0, STEP // PER_BYTE)
    stored = tl.load(data + rows[:, None] * WIDTH + columns[None, :], columns[None, :] < WIDTH, 0)
    if FORMAT == "int4":
        stored = tl.interleave(stored & 15, stored >> 4)
    return stored


@triton.jit
def _widen(levels, zeros, FORMAT: tl.constexpr):
    """To float32, before the scale. Every such value is exact in bfloat16 and float16 too."""
    if FORMAT == "fp8":
        # GPUs before capability 8.9 cannot convert e4m3. In a float16's fields, its bits give
        # the value over 256, subnormals included.
        bits = levels.to(tl.uint16)
        bits = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        # These bits are 2**23 + level, and cost less than a conversion.
        shifted = (levels.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)
        values = shifted - (zeros + 2.0**23)
    return values


@triton.jit
def tile_sums(
    x,
    real,
    data,
    scales,
    zeros,
    offsets,
    order,
    rows,
    first,
    end,
    INPUTS: tl.constexpr,
    FORMAT: tl.constexpr,
    MIDDLE: tl.constexpr,
    GROUP: tl.constexpr,
    STEP: tl.constexpr,
    FEW_TOKENS: tl.constexpr,
):
    """[rows, tokens] over the columns from `first` to `end`. `x` and `real` are [1, tokens].

    The weight is the left operand, which tensor cores can take from registers.
    """
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    ONE_SCALE: tl.constexpr = GROUPS == 1 or GROUP % STEP == 0
    sums = tl.zeros((rows.shape[0], real.shape[1]), tl.float32)
    for start in range(first, end, STEP):
        columns = start + tl.arange(0, STEP)
        sources = columns if order is None else tl.load(order + columns, columns < INPUTS, 0)
        given = tl.load(x + sources[:, None], (columns[:, None] < INPUTS) & real, 0.0)
        values = _levels(data, rows, start, INPUTS, FORMAT, STEP)
        if FORMAT == "float":
            sums = tl.dot(values, given, sums, input_precision="ieee")
        else:
            if ONE_SCALE:
                groups = rows[:, None] * GROUPS + start // GROUP
            else:
                groups = rows[:, None] * GROUPS + tl.minimum(columns // GROUP, GROUPS - 1)[None, :]
            scale = tl.load(scales + groups)
            zero = MIDDLE if zeros is None else tl.load(zeros + groups).to(tl.float32)
            wide = _widen(values, zero, FORMAT)
            if offsets is not None:
                wide = wide * scale + tl.load(offsets + groups)
                sums = tl.dot(wide.to(given.dtype), given, sums, input_precision="ieee")
            elif ONE_SCALE and FEW_TOKENS:  # there are fewer sums to scale than weights
                sums += tl.dot(wide.to(given.dtype), given, input_precision="ieee") * scale
            else:
                sums = tl.dot((wide * scale).to(given.dtype), given, sums, input_precision="ieee")
    return sums


@triton.jit
def _store(sums, bias, residual, out, at, columns, inside):
    if bias is not None:
        sums += tl.load(bias + columns).to(tl.float32)
    if residual is not None:
        sums += tl.load(residual + at, inside, 0.0).to(tl.float32)
    tl.store(out + at, sums, inside)


@triton.jit(do_not_specialize=["tokens"])
def product_kernel(
    x,
    data,
    scales,
    zeros,
    offsets,
    bias,
    residual,
    out,
    tokens,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    FORMAT: tl.constexpr,
    MIDDLE: tl.constexpr,
    GROUP: tl.constexpr,
    TOKEN_TILE: tl.constexpr,
    OUTPUT_TILE: tl.constexpr,
    STEP: tl.constexpr,
    SPAN: tl.constexpr,
    FEW_TOKENS: tl.constexpr,
):
    """Sums SPAN inputs into `out` [splits, tokens, OUTPUTS]."""
    own_tokens = tl.program_id(0).to(tl.int64) * TOKEN_TILE + tl.arange(0, TOKEN_TILE)[None, :]
    own_outputs = tl.program_id(1).to(tl.int64) * OUTPUT_TILE + tl.arange(0, OUTPUT_TILE)
    rows = tl.minimum(own_outputs, OUTPUTS - 1)  # spare rows repeat the last, and are not stored
    first = tl.program_id(2) * SPAN
    sums = tile_sums(
        x + own_tokens * INPUTS,
        own_tokens < tokens,
        data,
        scales,
        zeros,
        offsets,
        None,
        rows,
        first,
        tl.minimum(first + SPAN, INPUTS),
        INPUTS,
        FORMAT,
        MIDDLE,
        GROUP,
        STEP,
        FEW_TOKENS,
    )
    at = (tl.program_id(2) * tokens + own_tokens) * OUTPUTS + own_outputs[:, None]
    stored = (own_tokens < tokens) & (own_outputs[:, None] < OUTPUTS)
    _store(sums, bias, residual, out, at, rows[:, None], stored)


@triton.jit
def finish_kernel(
    parts, bias, residual, out, OUTPUTS: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr
):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * OUTPUTS + columns, columns < OUTPUTS
    sums = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        sums += tl.load(parts + split * tl.num_programs(0) * OUTPUTS + at, inside, 0.0)
    _store(sums, bias, residual, out, at, tl.minimum(columns, OUTPUTS - 1), inside)
