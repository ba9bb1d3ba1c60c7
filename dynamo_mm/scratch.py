"""Temporary folders. Each new one removes those of its kind whose owners were killed."""

import fcntl
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_LOCK = "dynamo-mm.lock"  # held by a living owner


@contextmanager
def scratch_folder(prefix: str, parent: str | None = None) -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    try:
        for other in folder.parent.glob(f"{prefix}*/"):
            # Anyone may have put a folder or a link there.
            with suppress(OSError):
                if other.lstat().st_uid == folder.stat().st_uid:
                    _remove_if_abandoned(other)
        with (folder / "unlocked").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            Path(lock.name).rename(folder / _LOCK)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_if_abandoned(folder: Path) -> None:
    with (folder / _LOCK).open("r+") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        shutil.rmtree(folder)
