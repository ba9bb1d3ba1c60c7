"""Attention on the C++ kernels."""

from functools import cached_property
from types import ModuleType

import torch
import torch.nn.functional as F

from dynamo_mm.kernels.batch import AttentionBatch
from dynamo_mm.kernels.cpu.arguments import address, checked, norm_arguments
from dynamo_mm.kernels.reference import (
    CrossAttention,
    PagedAttention,
)

_BF16 = torch.bfloat16


class NativeAttention(PagedAttention):
    native: ModuleType
    writes = reads = True  # a half of `NativeCrossAttention` does only one

    def __call__(
        self,
        qkv: torch.Tensor,
        rotary: torch.Tensor | None,
        kv: torch.Tensor,
        layer: int,
        batch: AttentionBatch,
    ) -> torch.Tensor:
        pool = self.checked_pool(kv, layer, batch)
        return self.run(qkv, batch.num_tokens, rotary, batch.table, pool)

    def checked_pool(self, kv: torch.Tensor, layer: int, batch: AttentionBatch) -> tuple[int, ...]:
        blocks, layers = kv.shape[0], kv.shape[1]
        shape = (blocks, layers, 2, self.kv_heads, batch.block_size, self.head_dim)
        if checked(kv, shape, _BF16) is not kv or not 0 <= layer < layers:
            raise ValueError(f"the KV pool must be contiguous and have a layer {layer}")
        return kv.data_ptr(), blocks, layers, layer, batch.block_size

    def run(
        self,
        qkv: torch.Tensor,
        tokens: int,
        rotary: torch.Tensor | None,
        table: torch.Tensor,
        pool: tuple[int, ...] = (0, 0, 0, 0, 0),
    ) -> torch.Tensor:
        """Without a pool, attention is dense."""
        qkv = checked(qkv, (tokens, (self.heads + 2 * self.kv_heads) * self.head_dim), _BF16)
        if rotary is not None:
            rotary = checked(rotary, (tokens, self.head_dim), torch.float32)
        out = torch.empty(tokens, self.heads * self.head_dim, dtype=_BF16)
        self.native.attention(
            *self.arguments,
            qkv.data_ptr(),
            address(rotary),
            out.data_ptr(),
            table.data_ptr(),
            *table.shape,
            *pool,
            torch.get_num_threads(),
            self.writes,
            self.reads,
        )
        return out

    @cached_property
    def arguments(self) -> tuple[float, ...]:
        return (
            self.heads,
            self.kv_heads,
            self.head_dim,
            self.scale,
            *norm_arguments(self.q_norm, self.head_dim),
            *norm_arguments(self.k_norm, self.head_dim),
        )


class NativeCrossAttention(CrossAttention):
    def __init__(self, writer: NativeAttention, reader: NativeAttention) -> None:
        super().__init__(writer.heads, writer.head_dim)
        self._writer, self._reader = writer, reader
        writer.reads = reader.writes = False

    def write(
        self, rows: torch.Tensor, kv: torch.Tensor, layer: int, batch: AttentionBatch
    ) -> None:
        self._writer(F.pad(rows, (self.heads * self.head_dim, 0)), None, kv, layer, batch)

    def read(
        self, queries: torch.Tensor, kv: torch.Tensor, layer: int, batch: AttentionBatch
    ) -> torch.Tensor:
        return self._reader(F.pad(queries, (0, 2 * queries.shape[1])), None, kv, layer, batch)
