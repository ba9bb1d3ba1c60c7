"""Triton kernels, with cuBLAS for float weights. Nothing here waits for the device."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton

from dynamo_mm.kernels.backend import Kernels
from dynamo_mm.kernels.batch import HEADER_COLUMNS, AttentionBatch, segment_table
from dynamo_mm.kernels.cuda.attention import attention_kernel, merge_kernel
from dynamo_mm.kernels.cuda.delta import TritonDeltaRule
from dynamo_mm.kernels.cuda.experts import TritonExperts, are_alike
from dynamo_mm.kernels.cuda.packed import packed_product
from dynamo_mm.kernels.cuda.rowwise import norm_kernel, prepare_kernel, swiglu_kernel
from dynamo_mm.kernels.delta import DeltaRule, DeltaShape
from dynamo_mm.kernels.experts import Expert, RoutedExperts, Routing
from dynamo_mm.kernels.reference import Linear, Norm, PackedLinear, PagedAttention
from dynamo_mm.kernels.staging import to_device
from dynamo_mm.kernels.weight import Weight

# Decode splits each context until there are about two programs for each of an H100's 132 SMs.
_DECODE_PROGRAMS = 256
_MAX_SPLITS = 32
_KEY_STEP = 64
_SWIGLU_BLOCK = 1024


def _norm_arguments(norm: Norm | None) -> tuple[Any, ...]:
    if norm is None:
        return None, None, 0.0, False
    return norm.weight, norm.bias, norm.eps, norm.kind == "layer"


def _normalize(x: torch.Tensor, norm: Norm) -> torch.Tensor:
    x, width = x.contiguous(), x.shape[-1]
    out = torch.empty_like(x)
    *affine, centered = _norm_arguments(norm)
    warps = 8 if width > 2048 else 4
    norm_kernel[(x.numel() // width,)](x, out, *affine, width, centered, num_warps=warps)
    return out


class TritonLinear(Linear):
    @property
    def matrix(self) -> Weight:
        return Weight.of(self._weight)

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        is_plain = self._activation is None and self._bias is None and self._norm is None
        if residual is None or not is_plain or self._weight.dtype != x.dtype or x is residual:
            return super().__call__(x, residual)
        return residual.addmm_(x, self._weight.T)

    def _normalize(self, x: torch.Tensor) -> torch.Tensor:
        return x if self._norm is None else _normalize(x, self._norm)

    def _activate(self, y: torch.Tensor) -> torch.Tensor:
        if self._activation != "swiglu":
            return super()._activate(y)
        tokens, width = len(y), y.shape[1] // 2
        out = y.new_empty(tokens, width)
        swiglu_kernel[tokens, triton.cdiv(width, _SWIGLU_BLOCK)](y, out, width, _SWIGLU_BLOCK)
        return out


class TritonPackedLinear(TritonLinear, PackedLinear):
    @property
    def matrix(self) -> Weight:
        return self._packed

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        if self._activation is not None:
            return super().__call__(x, residual)
        return packed_product(self._normalize(x), self._packed, self._bias, residual)

    def _product(self, x: torch.Tensor) -> torch.Tensor:
        return packed_product(x, self._packed, self._bias, None)


class TritonAttention(PagedAttention):
    def __call__(
        self,
        qkv: torch.Tensor,
        rotary: torch.Tensor | None,
        kv: torch.Tensor,
        layer: int,
        batch: AttentionBatch,
    ) -> torch.Tensor:
        splits, reach = None, self.reach
        if batch.max_query_len == 1:
            longest = (batch.table.shape[1] - HEADER_COLUMNS) * batch.block_size
            longest = min(longest, reach.window or reach.chunk or longest)
            wanted = triton.cdiv(_DECODE_PROGRAMS, len(qkv) * self.kv_heads)
            splits = max(min(wanted, triton.cdiv(longest, _KEY_STEP), _MAX_SPLITS), 1)
        ends = batch.visible_ends if reach.two_way else None
        out = self.run(qkv, rotary, kv[:, layer], batch.table, batch.block_size, splits, ends)
        return self._gate(out, qkv)

    def run(
        self,
        qkv: torch.Tensor,
        rotary: torch.Tensor | None,
        keys: torch.Tensor,
        table: torch.Tensor,
        block_size: int,
        decode_splits: int | None,
        visible_ends: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """A block size of 0 is dense attention, for which `keys` is scratch."""
        tokens, sharing, reach = len(qkv), self.heads // self.kv_heads, self.reach
        queries = qkv.new_empty(tokens, self.reads * self.heads * self.head_dim)
        if not tokens:
            return queries
        where = (table, *table.shape, keys.stride(0))
        shape = (self.heads, self.kv_heads, self.head_dim, block_size)
        prepare_kernel[(tokens,)](
            qkv.contiguous(),
            queries,
            keys,
            None if rotary is None else rotary.contiguous(),
            *where,
            *_norm_arguments(self.q_norm),
            *_norm_arguments(self.k_norm),
            *_norm_arguments(self.v_norm),
            *shape,
            0 if rotary is None else rotary.shape[1],
            *self.widths,
        )
        if not self.reads:
            return queries

        # Wide heads take smaller tiles, to fit in shared memory.
        head_bytes = self.head_dim * qkv.element_size()
        shrink = 1 if head_bytes <= 256 else 2 if head_bytes <= 512 else 4
        rows = 16 if decode_splits else max(128 // shrink**2, 16)
        out = parts = torch.empty_like(queries)
        splits, log_totals = decode_splits or 1, None
        if splits > 1:
            log_totals = out.new_empty(tokens * self.heads, splits, dtype=torch.float32)
            parts = log_totals.new_empty(*log_totals.shape, self.head_dim)
        attention_kernel[tokens * sharing // rows + len(table), self.kv_heads, splits](
            queries,
            keys,
            parts,
            log_totals,
            visible_ends,
            *where,
            self.scale * math.log2(math.e),
            self.soft_cap * math.log2(math.e),
            *shape,
            rows,
            _KEY_STEP // shrink,
            reach.window,
            reach.chunk,
            reach.start,
            reach.stop,
            num_warps=8 if rows == 128 else 4,
            num_stages=2,
        )
        if splits > 1:
            merge_kernel[(tokens * self.heads,)](
                parts, log_totals, out, splits, self.head_dim, _MAX_SPLITS
            )
        return out


class TritonKernels(Kernels):
    capturable = True
    narrow_kv = False

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype, "Triton kernels and cuBLAS")

    def norm(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        return _normalize(x, norm.to(self.device, torch.float32))

    def delta_rule(self, shape: DeltaShape, *fields: Any) -> DeltaRule:
        return TritonDeltaRule(shape, *fields)

    def dense_attention(
        self,
        qkv: torch.Tensor,
        heads: int,
        segment_lens: Sequence[int],
        rotary: torch.Tensor | None = None,
    ) -> torch.Tensor:
        head_dim = qkv.shape[1] // (3 * heads)
        keys = qkv.new_empty(len(qkv), 2 * heads * head_dim)
        table = to_device(segment_table(segment_lens), self.device)
        attention = TritonAttention(heads, heads, head_dim, head_dim**-0.5)
        return attention.run(qkv, rotary, keys, table, block_size=0, decode_splits=None)

    def moe(self, experts: Sequence[Expert], first: int, routing: Routing) -> RoutedExperts:
        pairs: Any = experts
        if all(isinstance(linear, TritonLinear) for pair in pairs for linear in pair):
            ups, downs = [up.matrix for up, _ in pairs], [down.matrix for _, down in pairs]
            if are_alike(ups) and are_alike(downs):
                return TritonExperts(ups, pairs[0][0]._activate, downs, first, routing)
        return super().moe(experts, first, routing)

    def _attention(self, *settings: Any, **options: Any) -> PagedAttention:
        return TritonAttention(*settings, **options)

    def _linear(self, weight: Weight, *rest: Any) -> Linear:
        if weight.format == "float":
            return TritonLinear(weight.data, *rest)
        return TritonPackedLinear(weight.unpacked().to(self.device, self.dtype), self.dtype, *rest)
