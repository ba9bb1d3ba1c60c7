"""The disk cache's folder, which any number of processes share and may die in at any moment.

A file holds one page, and then a checksum of its name and content. It is written as `partial` and
renamed. `used` is both the lock and a count of bytes, which grows before a file does. So the count
is never too low, and it is put right whenever the files are listed.
"""

# ruff: noqa: PTH108, PTH104, PTH116, PTH123 (`Path` interns names, which Python 3.12 never frees)

import fcntl
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from dynamo_mm.models.config import cache_folder

Buffer = Any  # whatever has the buffer protocol

FOLDER_VARIABLE = "DYNAMO_MM_DISK_CACHE_DIR"
_NAME = re.compile("[0-9a-f]{32}-([0-9a-f]{2})+")
_CHECKSUM_BYTES = 16
_DISK_BLOCK = 4096
_USUAL_SHARE, _USUAL_MOST_BYTES = 0.1, 32 << 30
_LARGEST_SHARE = 0.9
# Eviction makes more room than one page needs, since it has to list all files.
_FULL_AFTER_EVICTION = 0.9
_LOCK_SECONDS = 10.0


class PageFile(NamedTuple):
    used_at: float
    name: str
    nbytes: int


class PageFolder:
    """Its methods raise `OSError`, but for those that answer with a bool."""

    def __init__(self, parent: Path | None, cap: int | None, lifetime_seconds: float) -> None:
        usual = os.environ.get(FOLDER_VARIABLE) or cache_folder()
        self.path = Path(parent or usual).expanduser() / "pages"
        self.on_listing: Callable[[list[PageFile]], None] = lambda files: None
        self._cap = cap
        self._lifetime = lifetime_seconds
        self._prefix = f"{self.path}/"

    def identity(self) -> str:
        """The same for all who share the folder, under whatever path."""
        with self._locked():
            with suppress(FileExistsError), open(self._prefix + "id", "x", opener=_private) as file:
                file.write(secrets.token_hex(8))
            return (self.path / "id").read_bytes().hex()

    def capacity(self, held: int) -> int:
        """It shrinks as others fill the disk."""
        room = shutil.disk_usage(self.path).free + held
        usual = min(room * _USUAL_SHARE, _USUAL_MOST_BYTES)
        return int(min(usual if self._cap is None else self._cap, room * _LARGEST_SHARE))

    def holds(self, name: str) -> bool:
        try:
            return time.time() - os.stat(self._prefix + name).st_mtime < self._lifetime
        except OSError:
            return False

    def renew(self, name: str) -> bool:
        """Count it as used just now, if it is there."""
        try:
            os.utime(self._prefix + name)
        except OSError:
            return False
        return True

    def load(self, name: str, parts: Sequence[Buffer]) -> bool:
        """A file that is not as it was written is removed."""
        try:
            with open(self._prefix + name, "rb") as file:
                for part in parts:
                    file.readinto(part)
                if file.read(_CHECKSUM_BYTES + 1) == _checksum(name, parts):
                    return True
            os.unlink(self._prefix + name)
        except OSError:
            pass
        return False

    def save(self, name: str, parts: Sequence[Buffer], is_intact: Callable[[], bool]) -> bool:
        """`is_intact` is asked last, whether the parts stayed unchanged. Raises `OSError` too."""
        size = _on_disk(sum(memoryview(part).nbytes for part in parts) + _CHECKSUM_BYTES)
        with self._locked() as ledger:
            count = os.pread(ledger, 32, 0)
            held = int(count) if count.isdigit() else self._evict(0)
            if size > (capacity := self.capacity(held)) * _FULL_AFTER_EVICTION:
                return False
            if held + size > capacity:
                held = self._evict(size)
            _write_count(ledger, held + size)
            partial = self._prefix + "partial"
            try:
                with open(partial, "wb", opener=_private) as file:
                    file.writelines([*parts, _checksum(name, parts)])
                if is_saved := is_intact():
                    os.rename(partial, self._prefix + name)
            finally:
                with suppress(FileNotFoundError):
                    os.unlink(partial)
        return is_saved

    def tidy(self) -> int:
        """Remove what has expired or is beyond the cap. Returns the capacity."""
        with self._locked() as ledger:
            _write_count(ledger, held := self._evict(0))
        return self.capacity(held)

    def clear(self) -> None:
        with self._locked() as ledger:
            self._remove(file.name for file in self.files())
            _write_count(ledger, 0)

    def files(self) -> list[PageFile]:
        """Those used longest ago come first."""
        files = []
        with os.scandir(self.path) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):
                    if _NAME.fullmatch(entry.name) and entry.is_file():
                        facts = entry.stat()
                        files.append(PageFile(facts.st_mtime, entry.name, _on_disk(facts.st_size)))
        return sorted(files)

    def _evict(self, wanted: int) -> int:
        """Make room for so many bytes, and return how many are still held."""
        files, expiry = self.files(), time.time() - self._lifetime
        held = sum(file.nbytes for file in files)
        limit = self.capacity(held) * (_FULL_AFTER_EVICTION if wanted else 1) - wanted
        count = 0
        while count < len(files) and (held > limit or files[count].used_at < expiry):
            held -= files[count].nbytes
            count += 1
        self._remove(file.name for file in files[:count])
        self.on_listing(files[count:])
        return held

    def _remove(self, names: Iterator[str]) -> None:
        for name in ("partial", *names):
            with suppress(FileNotFoundError):
                os.unlink(self._prefix + name)

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """The folder is made again if need be, since anyone may delete it."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        if (facts := self.path.stat()).st_uid != os.geteuid():
            raise PermissionError(f"{self.path} belongs to another user")
        if facts.st_mode & 0o077:
            self.path.chmod(0o700)
        ledger = _private(self._prefix + "used", os.O_RDWR | os.O_CREAT)
        try:
            deadline = time.monotonic() + _LOCK_SECONDS
            while not _try_lock(ledger):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"another process keeps {self.path} locked")
                time.sleep(0.002)
            yield ledger
        finally:
            os.close(ledger)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _write_count(ledger: int, held: int) -> None:
    os.pwrite(ledger, b"%032d" % held, 0)


def _on_disk(nbytes: int) -> int:
    return -(-nbytes // _DISK_BLOCK) * _DISK_BLOCK


def _checksum(name: str, parts: Sequence[Buffer]) -> bytes:
    digest = xxhash.xxh3_128(name.encode())
    for part in parts:
        digest.update(part)
    return digest.digest()
