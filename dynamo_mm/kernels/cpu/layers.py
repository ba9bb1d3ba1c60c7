"""Layers on the C++ kernels in csrc/. Those trust their arguments, so the checks are made here."""

from functools import cached_property
from types import ModuleType

import torch
import torch.nn.functional as F

from dynamo_mm.kernels.batch import AttentionBatch
from dynamo_mm.kernels.cpu.huge_pages import HugePageArena
from dynamo_mm.kernels.reference import (
    ACTIVATIONS,
    CrossAttention,
    Linear,
    Norm,
    PagedAttention,
)
from dynamo_mm.kernels.weight import Weight

_BF16 = torch.bfloat16


def checked(tensor: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    if tensor.shape != shape or tensor.dtype is not dtype or not tensor.is_cpu:
        raise ValueError(
            f"expected {dtype} {list(shape)} on the CPU, "
            f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        )
    return tensor.contiguous()


def _address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def norm_arguments(norm: Norm | None, width: int) -> tuple[int, int, float, bool]:
    """`norm` has been through `Norm.to`, and the caller keeps it alive."""
    if norm is None:
        return 0, 0, 0.0, False
    for part in (norm.weight, norm.bias):
        if part is not None:
            checked(part, (width,), torch.float32)
    return _address(norm.weight), _address(norm.bias), norm.eps, norm.kind == "layer"


class NativeLinear(Linear):
    """Keeps its weights only as the panels that jobs.h describes."""

    def __init__(
        self,
        native: ModuleType,
        arena: HugePageArena,
        source: Weight,
        bias: torch.Tensor | None,
        activation: str | None,
        norm: Norm | None,
    ) -> None:
        weight = source.data
        rows, self._inputs = weight.shape
        lanes = native.LANES
        self._slots = torch.arange(rows)
        self._outputs = rows
        if activation == "swiglu":
            self._outputs = rows // 2
            column, is_up = self._slots % self._outputs, self._slots // self._outputs
            self._slots = column + (column // lanes + is_up) * lanes
        panels = int(self._slots.max()) // (2 * lanes) + 1

        def spread(values: torch.Tensor) -> torch.Tensor:
            padded = values.new_zeros(panels * 2 * lanes, *values.shape[1:])
            return padded.index_copy_(0, self._slots, values)

        self._scales = None
        if source.scales is not None:
            self._scales = spread(source.scales[:, 0])
            weight = F.pad(weight - 128, (0, -self._inputs % native.QUANT_GROUP))
            weight = weight.view(torch.uint8) + native.INT8_OFFSET
        elif self._inputs % 2:
            weight = F.pad(weight, (0, 1))
        words = spread(weight).view(torch.int32).unflatten(0, (panels, -1))
        self._weight = arena.copy(words.transpose(1, 2))
        self._bias = None if bias is None else spread(bias.float())
        self.shape = self._inputs, self._outputs
        self._norm = norm
        self._native = native
        self._weights = (
            _address(self._weight),
            _address(self._scales),
            words.shape[2],
            self._inputs,
            self._outputs,
        )
        self.arguments = (
            *self._weights,
            _address(self._bias),
            list(ACTIVATIONS).index(activation),
            *norm_arguments(norm, self._inputs),
        )

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        tokens = x.shape[0]
        if residual is None:
            return self._run(x, tokens, torch.empty(tokens, self._outputs, dtype=_BF16), False)
        out = checked(residual, (tokens, self._outputs), _BF16)
        return self._run(x.clone() if x.data_ptr() == out.data_ptr() else x, tokens, out, True)

    def logits(self, x: torch.Tensor) -> torch.Tensor:
        out = torch.empty(len(x), self._outputs, dtype=torch.float32)
        return self._run(x, len(x), out, False)

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        slots = self._slots.index_select(0, ids.flatten())
        out = torch.empty(*ids.shape, self._inputs, dtype=_BF16)
        self._native.rows(*self._weights, slots.data_ptr(), len(slots), out.data_ptr())
        return out

    def _run(self, x: torch.Tensor, tokens: int, out: torch.Tensor, add: bool) -> torch.Tensor:
        x = checked(x, (tokens, self._inputs), _BF16)
        wide, threads = out.dtype is not _BF16, torch.get_num_threads()
        self._native.linear(
            *self.arguments, x.data_ptr(), tokens, out.data_ptr(), add, wide, threads
        )
        return out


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
            _address(rotary),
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
