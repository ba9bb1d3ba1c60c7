"""Sizes and maps the KV pool and the embedding arena."""

import contextlib
import math
import mmap

import torch

from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.errors import StartupError
from dynamo_mm.models.interface import ModelShape

GIB = 1 << 30
PAGE_ROWS = 64
_USUAL_HOST_POOL_BYTES = 2 * GIB
_USUAL_GPU_FRACTION = 0.9
_MOST_STATE_PER_KV = 4
# What a step's activations take at most, beside weights and pools.
WORKING_BYTES = GIB // 4


def block_shape(shape: ModelShape, config: EngineConfig, itemsize: int = 2) -> tuple[int, ...]:
    """A recurrent state takes the room of further layers."""
    layer = 2, shape.kv_heads, config.tokens_per_block, shape.head_dim
    return shape.layers + math.ceil(shape.state_bytes / (math.prod(layer) * itemsize)), *layer


def least_block_size(shape: ModelShape) -> int:
    """The tokens that a block needs, lest its recurrent state dwarf their 16-bit KV."""
    token_bytes = shape.layers * 2 * shape.kv_heads * shape.head_dim * 2
    tokens = math.ceil(shape.state_bytes / (_MOST_STATE_PER_KV * token_bytes))
    return 1 << max(tokens - 1, 0).bit_length()


def count_blocks(
    config: EngineConfig, block_bytes: int, context: int, room: int, device: torch.device
) -> int:
    """How many KV blocks to make in `room` bytes. `context` is the longest sequence wanted."""
    size = config.tokens_per_block
    asked = []
    if config.kv_max_tokens:
        asked.append(-(-config.kv_max_tokens // size))
    if config.kv_max_bytes:
        asked.append(config.kv_max_bytes // block_bytes)
    if device.type == "cuda":
        fraction = config.free_gpu_memory_fraction or _USUAL_GPU_FRACTION
        blocks = min([*asked, int(room * fraction) // block_bytes])
    elif asked:
        blocks = min(asked)
        if blocks * block_bytes > room:
            raise StartupError(
                f"too little memory: kv_cache_config asks for {gib(blocks * block_bytes)}, "
                f"and this worker has {gib(room)} to spare"
            )
    else:
        wanted = max(_USUAL_HOST_POOL_BYTES // block_bytes, -(-context // size))
        blocks = min(wanted, room // block_bytes)
    if blocks < 1:
        raise StartupError("too little memory: the KV cache has no room for a single block")
    if config.max_seq_len and blocks * size < context:
        raise StartupError(
            f"max_seq_len is {context}, but the KV cache has room for {blocks * size} tokens"
        )
    return blocks


def allocate(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Zeros. On the host they take up memory only once they are used."""
    if device.type != "cpu" or 0 in shape:
        return torch.zeros(shape, dtype=dtype, device=device)
    area = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    # Only advice, which not every system takes.
    with contextlib.suppress(OSError, AttributeError):
        area.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(area, dtype=dtype).view(shape)


def gib(count: float) -> str:
    return f"{max(count, 0) / GIB:.1f} GiB"
