"""A file's bytes and their hash. Only small ones are held in memory."""

import hashlib
import io
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from dynamo_mm.config.frontend import MB
from dynamo_mm.errors import RequestError

_MEMORY_BYTES = 8 * MB


class Blob:
    """Any number of threads may read it at once. Its file is closed when it is dropped."""

    def __init__(self, content: bytes | BinaryIO, size: int, digest: bytes) -> None:
        self._content = content
        self.size = size
        self.digest = digest
        if not isinstance(content, bytes):
            weakref.finalize(self, content.close)

    def open(self) -> BinaryIO:
        if isinstance(self._content, bytes):
            return io.BytesIO(self._content)
        return io.BufferedReader(_Cursor(self, self._content.fileno()))

    @contextmanager
    def as_file(self) -> Iterator[BinaryIO]:
        """With a descriptor, for another process. Its position is shared and means nothing."""
        if not isinstance(self._content, bytes):
            yield self._content
            return
        with tempfile.TemporaryFile() as file:
            file.write(self._content)
            file.flush()
            yield file

    def head(self, count: int) -> bytes:
        if isinstance(self._content, bytes):
            return self._content[:count]
        return os.pread(self._content.fileno(), count, 0)


class _Cursor(io.RawIOBase):
    """A position of its own in a shared file."""

    def __init__(self, blob: Blob, descriptor: int) -> None:
        self._blob = blob
        self._descriptor = descriptor
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._blob.size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._descriptor, [buffer], self._position)
        self._position += count
        return count

    def readall(self) -> bytes:
        return self.read(max(0, self._blob.size - self._position))


def check_file_size(size: int, limit_mb: float) -> None:
    if size > limit_mb * MB:
        raise RequestError(
            f"The file is larger than the limit of {limit_mb:g} MB (--max-file-size-mb).", 413
        )


class BlobWriter:
    """Collects a blob piece by piece, up to the size limit."""

    def __init__(self, max_file_size_mb: float) -> None:
        self._limit_mb = max_file_size_mb
        self._hash = hashlib.sha256()
        self._size = 0
        self._pieces: list[bytes] = []
        self._file: BinaryIO | None = None

    def expect(self, size: int) -> None:
        check_file_size(size, self._limit_mb)

    def write(self, piece: bytes) -> None:
        self._size += len(piece)
        self.expect(self._size)
        self._hash.update(piece)
        self._pieces.append(piece)
        if self._size > _MEMORY_BYTES:
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                self._abandon = weakref.finalize(self, self._file.close)
            self._file.writelines(self._pieces)
            self._pieces.clear()

    def finish(self) -> Blob:
        if not self._size:
            raise RequestError("The file is empty.")
        if self._file is None:
            return Blob(b"".join(self._pieces), self._size, self._hash.digest())
        self._file.flush()
        self._abandon.detach()
        return Blob(self._file, self._size, self._hash.digest())
