"""Bytes on their way into the store, in a file that is then given the name of their hash."""

import hashlib
import os
import threading
import uuid
from pathlib import Path

_SYNC_BYTES = 8 << 20  # so that the last sync, which holds up the store, is short


class SpoolFile:
    """Its methods block, and any thread may call them."""

    def __init__(self, folder: Path) -> None:
        self.size = 0
        self._path = folder / f"partial-{uuid.uuid4().hex}"
        self._hash = hashlib.sha256()
        self._turn = threading.Lock()
        self._is_discarded = False

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def append(self, data: bytes) -> None:
        """After a failure, it can only be discarded."""
        with self._turn:
            if self._is_discarded:
                return
            with self._path.open("ab") as file:
                file.write(data)
                if (self.size + len(data)) // _SYNC_BYTES > self.size // _SYNC_BYTES:
                    os.fsync(file.fileno())
            self._hash.update(data)
            self.size += len(data)

    def content(self) -> bytes:
        return self._path.read_bytes() if self.size else b""

    def settle(self) -> None:
        """It is on the disk before any row names it, so a power cut leaves no row without it."""
        sync_path(self._path)
        self._path.rename(self._path.with_name(self.digest))
        sync_path(self._path.parent)

    def discard(self) -> None:
        with self._turn:
            self._is_discarded = True
            self._path.unlink(missing_ok=True)


def sync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
