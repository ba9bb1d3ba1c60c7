"""Has the host provide a pool's next memory while the engine is idle.

A pool takes memory only as it is used. On some virtual machines a new page is so slow to come that
a long prompt would noticeably wait for it.
"""

import mmap

import torch

from dynamo_mm.engine.cache.block_pool import BlockPool

_MOST_BYTES = 48 << 20
_LARGEST_BLOCK = 1 << 20  # or those bytes would hold too little of a prompt to matter


class Reserve:
    def __init__(self, pool: BlockPool, memory: torch.Tensor) -> None:
        self._pool = pool
        self._blocks = memory.flatten(1).view(torch.uint8).numpy()
        self._touched = 0

    def extend(self) -> bool:
        """By one block, up to as many as have been used. Returns whether it did."""
        used, size = self._pool.ever_used, self._blocks.shape[1]
        block, end = max(self._touched, used), used + min(used, _MOST_BYTES // size)
        if size > _LARGEST_BLOCK or block >= min(self._pool.size, end):
            return False
        self._blocks[block, :: mmap.PAGESIZE] = 0
        self._touched = block + 1
        return True
