"""Attention on the C++ kernels."""

from functools import cached_property
from types import ModuleType

import torch

from dynamo_mm.kernels.batch import AttentionBatch, cell_width
from dynamo_mm.kernels.cpu.arguments import address, checked, norm_arguments
from dynamo_mm.kernels.reference import PagedAttention

_BF16 = torch.bfloat16


class NativeAttention(PagedAttention):
    native: ModuleType

    def __call__(
        self,
        qkv: torch.Tensor,
        rotary: torch.Tensor | None,
        kv: torch.Tensor,
        layer: int,
        batch: AttentionBatch,
    ) -> torch.Tensor:
        cache = self.cache_arguments(kv, layer, batch)
        return self.run(qkv, batch.num_tokens, rotary, cache, layer)

    def run(
        self,
        qkv: torch.Tensor,
        tokens: int,
        rotary: torch.Tensor | None,
        cache: tuple[int, ...],
        layer: int = 0,
    ) -> torch.Tensor:
        qkv = checked(qkv, (tokens, sum(self.widths)), _BF16)
        rotary = None if rotary is None else self.checked_rotary(rotary, tokens)
        out = torch.empty(tokens, self.reads * self.heads * self.head_dim, dtype=_BF16)
        angles = address(rotary), 0 if rotary is None else rotary.shape[1]
        places = qkv.data_ptr(), *angles, out.data_ptr(), *cache, layer
        self.native.attention(*self.arguments, *places, torch.get_num_threads())
        return out

    def checked_rotary(self, rotary: torch.Tensor, tokens: int) -> torch.Tensor:
        width = min(rotary.shape[-1], self.head_dim) // 2 * 2
        return checked(rotary, (tokens, width), torch.float32)

    def cache_arguments(
        self, kv: torch.Tensor, layer: int, batch: AttentionBatch
    ) -> tuple[int, ...]:
        blocks, layers, ends = kv.shape[0], kv.shape[1], batch.visible_ends
        is_narrow = kv.dtype == torch.int8
        width = cell_width(self.head_dim, kv.dtype)
        shape = (blocks, layers, 2, self.kv_heads, batch.block_size, width)
        if (
            checked(kv, shape, kv.dtype if is_narrow else _BF16) is not kv
            or not 0 <= layer < layers
        ):
            raise ValueError(f"the KV pool must be contiguous and have a layer {layer}")
        if ends is not None and checked(ends, (batch.num_tokens,), torch.int32) is not ends:
            raise ValueError("visible_ends must be contiguous")
        table = batch.table.data_ptr(), *batch.table.shape
        return *table, address(ends), kv.data_ptr(), is_narrow, blocks, layers, batch.block_size

    @cached_property
    def arguments(self) -> tuple[float, ...]:
        reach, norms = self.reach, (self.q_norm, self.k_norm, self.v_norm)
        return (
            *(self.heads, self.kv_heads, self.head_dim, self.scale, self.soft_cap),
            *(value for norm in norms for value in norm_arguments(norm, self.head_dim)),
            *(reach.window, reach.chunk, reach.start, reach.stop, reach.two_way),
            *(self.gated, self.reads, self.writes),
        )


def dense_arguments(table: torch.Tensor) -> tuple[int, ...]:
    """In place of `cache_arguments`: without a pool, attention is dense."""
    return table.data_ptr(), *table.shape, 0, 0, 0, 0, 0, 0
