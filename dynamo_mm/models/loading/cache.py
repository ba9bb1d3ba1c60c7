"""Keeps the matrices of a decoder or a tower on disk, rounded and arranged for the C++ kernels.

The files are mapped, so the workers of a host share one copy. A file's name is its key and then the
checksum of its content.
"""

import logging
import mmap
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from dynamo_mm.kernels import Weight
from dynamo_mm.models.config import cache_folder

logger = logging.getLogger(__name__)

_MOST_BYTES = 64 << 30
_LONGEST_WAIT_S = 120

mapped_files: dict[str, int] = {}  # by this process, each with its size


def cached_matrices(description: object, make: Callable[[], list[Weight]]) -> list[Weight]:
    """`description` has all that `make` depends on, except our own code."""
    from filelock import FileLock

    folder, key = cache_folder() / "weights", _hash(f"{description!r} {code_digest()}".encode())
    if (found := _read(folder, key)) is not None:
        return found
    matrices = make()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock", _LONGEST_WAIT_S):
            # A worker that started beside this one may have been quicker.
            return _read(folder, key) or _write(folder, key, matrices) or matrices
    except (OSError, RuntimeError) as error:  # torch.save raises the second on a full disk
        logger.warning("The weights are not cached, so the next start is no quicker: %s", error)
        return matrices


def _read(folder: Path, key: str) -> list[Weight] | None:
    with suppress(OSError, ValueError):  # an empty file cannot be mapped
        for path in folder.glob(f"{key}-*"):
            if path.name == f"{key}-{_checksum(path)}":
                with suppress(OSError):
                    path.touch()
                mapped_files[path.name] = path.stat().st_size
                torch.serialization.add_safe_globals([Weight, *Weight.__subclasses__()])
                return torch.load(path, mmap=True, weights_only=True)
    return None


def _write(folder: Path, key: str, matrices: list[Weight]) -> list[Weight] | None:
    partial = folder / "partial"
    for useless in (partial, *folder.glob(f"{key}-*")):
        useless.unlink(missing_ok=True)
    _make_room(folder, sum(each.nbytes for each in matrices))
    try:
        with partial.open("wb") as file:
            torch.save(matrices, file)
            file.flush()
            os.fsync(file.fileno())
            if hasattr(os, "posix_fadvise"):  # so that it is read back into huge pages
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        partial.rename(folder / f"{key}-{_checksum(partial)}")
    finally:
        partial.unlink(missing_ok=True)
    return _read(folder, key)


def _make_room(folder: Path, size: int) -> None:
    """The cache takes at most half of the disk's room. What was used longest ago goes first."""
    files = sorted(folder.glob("*-*"), key=lambda path: path.stat().st_mtime_ns)
    held = sum(path.stat().st_size for path in files)
    limit = min(_MOST_BYTES, (shutil.disk_usage(folder).free + held) // 2)
    if size > limit:
        raise OSError(f"{folder} has too little room for {size >> 20} MiB")
    for path in files:
        if held + size > limit:
            held -= path.stat().st_size
            path.unlink()


def _checksum(path: Path) -> str:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        # It also brings the file into memory, where small pages would slow every step.
        with suppress(AttributeError, OSError):
            content.madvise(mmap.MADV_HUGEPAGE)
        return _hash(content)


@cache
def code_digest() -> str:
    """Of all that arranges weights or computes with them, so there is no version to forget."""
    package = Path(__file__).parents[2]
    paths = [*package.glob("kernels/cpu/*.so"), *package.glob("kernels/**/*.py")]
    paths += [*package.glob("models/**/*.py"), *package.glob("engine/**/*.py")]
    return _hash(torch.__version__.encode() + b"".join(map(Path.read_bytes, sorted(paths))))


def _hash(content: bytes | mmap.mmap) -> str:
    import xxhash  # a GPU's bare install lacks it

    return xxhash.xxh3_128_hexdigest(content)
