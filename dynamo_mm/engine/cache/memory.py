"""Sizes and maps the cache groups' pools and the embedding arena."""

import bisect
import contextlib
import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.engine.cache.block_pool import BlockPool
from dynamo_mm.engine.cache.groups import (
    FullGroup,
    Group,
    SnapshotGroup,
    WindowGroup,
    window_blocks,
)
from dynamo_mm.engine.reporter import Reporter
from dynamo_mm.errors import ShortageError, StartupError
from dynamo_mm.models.caches import CacheGroup, KvGroup

GIB = 1 << 30
PAGE_ROWS = 64
_USUAL_HOST_POOL_BYTES = 2 * GIB
# A recording's KV is of no use for long, and a CPU gains nothing from reading more pieces at once.
_USUAL_SPEECH_PIECES = 12
_USUAL_GPU_FRACTION = 0.9
_MOST_BLOCKS = 1 << 26
# Where memory is short, a Window group still gets this part of a Full group's blocks.
_LEAST_WINDOW_SHARE = 8
_STATE_BYTES_PER_KV_BYTE = 2
# A running sequence holds two states. Two more leave room for its snapshots.
_SLOTS_PER_SEQUENCE = 4
# A prompt of whole blocks leaves two snapshots, and its answer a third.
_LEAST_SLOTS = 5
# What a step's activations take at most, beside weights and pools.
WORKING_BYTES = GIB // 4


@dataclass(frozen=True)
class PoolPlan:
    """Every pool's size follows from `blocks`, the count that a Full group would get."""

    caches: Sequence[CacheGroup]
    config: EngineConfig
    context: int  # the longest sequence wanted
    dtype: torch.dtype
    is_speech: bool = False

    def pools(self, blocks: int) -> list[torch.Tensor]:
        """On the meta device."""
        size, dtype = self.config.tokens_per_block, self.dtype
        kv = [
            g.pool(self._count(g, blocks), size, dtype)
            for g in self.caches
            if isinstance(g, KvGroup)
        ]
        states = [group for group in self.caches if not isinstance(group, KvGroup)]
        slot_bytes = sum(group.pool(0, size, dtype).nbytes for group in states) or 1
        slots = _STATE_BYTES_PER_KV_BYTE * sum(pool.nbytes for pool in kv) // slot_bytes
        slots = min(slots if kv else blocks, _SLOTS_PER_SEQUENCE * self.config.max_batch_size)
        return kv + [group.pool(max(slots, _LEAST_SLOTS), size, dtype) for group in states]

    def count_blocks(self, room: int, device: torch.device) -> int:
        """How many to make in `room` bytes: the least that any of the `KV_LIMITS` allows."""
        config, size = self.config, self.config.tokens_per_block
        limits = [-(-config.kv_max_tokens // size)] if config.kv_max_tokens else []
        limits += [self._most_in(config.kv_max_bytes)] if config.kv_max_bytes else []
        if device.type == "cuda":
            # With a share of the whole GPU, `room` already leaves the rest free.
            usual = 1 if config.gpu_memory_utilization else _USUAL_GPU_FRACTION
            limits.append(self._most_in(int(room * (config.free_gpu_memory_fraction or usual))))
        wanted = max(self._most_in(_USUAL_HOST_POOL_BYTES), -(-self.context // size))
        if self.is_speech:
            wanted = min(wanted, _USUAL_SPEECH_PIECES * -(-self.context // size))
        blocks = min(limits or [wanted, self._most_in(room)])
        if blocks < 1:
            raise ShortageError("too little memory: the KV cache has no room for a single block")
        if self._bytes(blocks) > room:
            raise ShortageError(
                f"too little memory: kv_cache_config asks for {gib(self._bytes(blocks))}, "
                f"and this worker has {gib(room)} to spare"
            )
        if config.max_seq_len and blocks * size < self.context:
            reason = f"the KV cache has room for {blocks * size} tokens"
            kind = StartupError if config.kv_max_tokens or config.kv_max_bytes else ShortageError
            raise kind(f"max_seq_len is {self.context}, but {reason}")
        return blocks

    def _count(self, group: KvGroup, blocks: int) -> int:
        config, size = self.config, self.config.tokens_per_block
        if not group.longest_reach or config.kv_max_tokens or not config.enable_chunked_prefill:
            return blocks
        # The longest sequence gets what it needs, and the rest is for short ones, which fill both.
        one = window_blocks(group.longest_reach, config.max_num_tokens, size)
        beyond = blocks - self.context // size
        return min(blocks, max(one + max(beyond, 0), blocks // _LEAST_WINDOW_SHARE))

    def _bytes(self, blocks: int) -> int:
        return sum(pool.nbytes for pool in self.pools(blocks))

    def _most_in(self, room: int) -> int:
        return bisect.bisect_right(range(1, _MOST_BLOCKS), room, key=self._bytes)


def manage(
    caches: Sequence[CacheGroup],
    pools: Sequence[torch.Tensor],
    config: EngineConfig,
    reporter: Reporter,
) -> list[Group]:
    """The bookkeeping of each pool. Routers hear of the first one's hashes."""
    size, groups = config.tokens_per_block, list[Group]()
    chunk = config.max_num_tokens if config.enable_chunked_prefill else None
    for cache, memory in zip(caches, pools, strict=False):
        is_kv = isinstance(cache, KvGroup)
        pool = BlockPool(len(memory) - (not is_kv), None if groups else reporter)
        if not isinstance(cache, KvGroup):
            groups.append(SnapshotGroup(pool, size))
        elif cache.longest_reach:
            groups.append(
                WindowGroup(pool, size, cache.reach.first_key, cache.longest_reach, chunk)
            )
        else:
            groups.append(FullGroup(pool, size))
    return groups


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
