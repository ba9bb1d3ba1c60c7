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
    """Each worker owns a slot in a shared file, which says until when it is busy, and with what."""

    def __init__(self, path: Path, cores: int) -> None:
        self._cores = cores
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        os.ftruncate(self._file, 2 * _SLOTS * 8)
        slots = np.frombuffer(mmap.mmap(self._file, 0), np.float64).reshape(2, _SLOTS)
        self._busy_until, self._at_prompts_until = slots
        self._slot = next(slot for slot in range(_SLOTS) if self._take(slot))
        self._threads = 0

    def claim(self, *, for_prompts: bool = False) -> None:
        """Call before a step, on the thread that runs it."""
        now = time.monotonic()
        self._busy_until[self._slot] = now + _CLAIM_SECONDS
        self._at_prompts_until[self._slot] = (now + _CLAIM_SECONDS) * for_prompts
        threads = max(1, self._cores // int(np.count_nonzero(self._busy_until > now)))
        if threads != self._threads:
            self._threads = threads
            torch.set_num_threads(threads)

    def are_wanted(self) -> bool:
        wanted = self._at_prompts_until > time.monotonic()
        wanted[self._slot] = False
        return bool(wanted.any())

    def release(self) -> None:
        self._busy_until[self._slot] = self._at_prompts_until[self._slot] = 0

    def _take(self, slot: int) -> bool:
        """The lock goes when the process does."""
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, slot)
        except OSError:
            return False
        return True
