"""Memory on 2 MiB pages. A decode step reads every weight once, so TLB misses would add up."""

import contextlib
import math
import mmap

import torch

_SLAB_BYTES = 64 << 20
_CACHE_LINE = 64


class HugePageArena:
    """Places tensors side by side in slabs. A slab is unmapped when its last tensor goes."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            slab = mmap.mmap(-1, max(size, _SLAB_BYTES), flags=mmap.MAP_PRIVATE)
            # Only advice: a kernel built without huge pages refuses it.
            with contextlib.suppress(OSError):
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(slab, dtype=torch.uint8)
        place = self._free[:size]
        self._free = self._free[size + -size % _CACHE_LINE :]
        # Detached from the slab's views, so that any grad mode may write to it.
        return place.data.view(dtype).view(shape)
