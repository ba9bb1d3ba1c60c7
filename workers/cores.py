"""Divides a host's cores among the workers that have work at this moment."""

import fcntl
import mmap
import os
import time
from pathlib import Path

import numpy as np
import torch

_SLOTS = 256
# A worker that dies or freezes at work stops counting after this long.
_CLAIM_SECONDS = 5.0


class CoreShare:
    """Each worker owns a slot in a shared file, which says until when it is busy."""

    def __init__(self, path: Path, cores: int) -> None:
        self._cores = cores
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        os.ftruncate(self._file, _SLOTS * 8)
        self._busy_until = np.frombuffer(mmap.mmap(self._file, 0), np.float64)
        self._slot = next(slot for slot in range(_SLOTS) if self._take(slot))
        self._threads = 0

    def claim(self) -> None:
        """Call before a step, on the thread that runs it."""
        now = time.monotonic()
        self._busy_until[self._slot] = now + _CLAIM_SECONDS
        threads = max(1, self._cores // int(np.count_nonzero(self._busy_until > now)))
        if threads != self._threads:
            self._threads = threads
            torch.set_num_threads(threads)

    def release(self) -> None:
        self._busy_until[self._slot] = 0

    def _take(self, slot: int) -> bool:
        """The lock goes when the process does."""
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, slot)
        except OSError:
            return False
        return True
