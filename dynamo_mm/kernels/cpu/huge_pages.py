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
        self._free = memoryview(b"")

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._free):
            slab = mmap.mmap(-1, max(size, _SLAB_BYTES), flags=mmap.MAP_PRIVATE)
            # Only advice: macOS lacks it, and a kernel built without huge pages refuses it.
            with contextlib.suppress(OSError, AttributeError):
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._free = memoryview(slab)
        place = self._free[:size]
        self._free = self._free[size + -size % _CACHE_LINE :]
        # A storage of its own, so that saving it does not save the slab.
        return torch.frombuffer(place, dtype=dtype).view(shape)
