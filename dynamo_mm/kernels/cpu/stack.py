"""A decoder's layers on the C++ kernels, with their checks and buffers made once for a step.

Streaming the weights empties the caches, so the Python around each kernel runs cold. Layer by
layer, it would take a fifth of a small model's decode step.
"""

from collections.abc import Sequence
from types import ModuleType

import torch

from dynamo_mm.kernels.batch import AttentionBatch
from dynamo_mm.kernels.cpu.arguments import checked
from dynamo_mm.kernels.cpu.layers import NativeAttention
from dynamo_mm.kernels.cpu.linear import NativeLinear

NativeLayer = tuple[NativeLinear, NativeAttention, NativeLinear, NativeLinear, NativeLinear]


class NativeStack:
    def __init__(self, native: ModuleType, layers: Sequence[NativeLayer]) -> None:
        self._native = native
        self._layers = layers  # they own the memory that their arguments point to
        self._arguments = [[part.arguments for part in layer] for layer in layers]
        _, attention, _, gate_up, _ = layers[0]
        self._attention = attention
        heads = attention.heads, attention.kv_heads, attention.head_dim
        width, inner = gate_up.shape
        mixed = attention.heads * attention.head_dim
        projected = mixed + 2 * attention.kv_heads * attention.head_dim
        self._width, self._buffer_widths = width, (projected, mixed, inner)
        wanted = [(width, projected), (mixed, width), (width, inner), (inner, width)]
        for qkv, attend, *rest in layers:
            shapes = [linear.shape for linear in (qkv, *rest)]
            if shapes != wanted or (attend.heads, attend.kv_heads, attend.head_dim) != heads:
                raise ValueError("the layers of a stack must fit together and be alike")

    def __call__(
        self, x: torch.Tensor, rotary: torch.Tensor, kv: torch.Tensor, batch: AttentionBatch
    ) -> torch.Tensor:
        tokens, threads = batch.num_tokens, torch.get_num_threads()
        x = checked(x, (tokens, self._width), torch.bfloat16)
        rotary = checked(rotary, (tokens, self._attention.head_dim), torch.float32)
        pool = self._attention.checked_pool(kv, len(self._layers) - 1, batch)[:3]
        buffers = [x.new_empty(tokens, width) for width in self._buffer_widths]
        stream, angles, projected, mixed, inner = (t.data_ptr() for t in (x, rotary, *buffers))
        places = (projected, angles, mixed, batch.table.data_ptr(), *batch.table.shape, *pool)
        linear, attention = self._native.linear, self._native.attention
        for index, (qkv, attend, output, gate_up, down) in enumerate(self._arguments):
            linear(*qkv, stream, tokens, projected, False, False, threads)
            attention(*attend, *places, index, batch.block_size, threads, True, True)
            linear(*output, mixed, tokens, stream, True, False, threads)
            linear(*gate_up, stream, tokens, inner, False, False, threads)
            linear(*down, inner, tokens, stream, True, False, threads)
        return x
