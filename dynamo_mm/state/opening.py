"""Takes a folder for one server, and opens the database there only if it is sound."""

import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from dynamo_mm.errors import StartupError
from dynamo_mm.state.schema import MIGRATIONS

DATABASE, FILES = "state.db", "files"
_APPLICATION = int.from_bytes(b"dymm")
_OF_A_NEW_STORE = {DATABASE, f"{DATABASE}-wal", f"{DATABASE}-journal", "lock", "lost+found"}
_WAY_OUT = "Nothing in it was changed. Move it away, or give another --state-dir"


@contextmanager
def opened(folder: Path) -> Iterator[sqlite3.Connection]:
    """Raises `StartupError`."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        names = {each.name for each in folder.iterdir()}
        if "lock" not in names and DATABASE not in names and names - _OF_A_NEW_STORE:
            raise StartupError(f"{folder} holds other files. Give --state-dir a folder of its own")
        lock = (folder / "lock").open("a")
    except OSError as error:
        raise _unusable(folder, error.strerror) from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            connection = _open(folder, is_used=bool(names - _OF_A_NEW_STORE))
        except BlockingIOError:
            raise StartupError(
                f"another server keeps its state in {folder}. Give this one its own --state-dir"
            ) from None
        except (OSError, sqlite3.Error) as error:
            raise _unusable(folder, getattr(error, "strerror", error)) from None
        with closing(connection):
            yield connection


def _unusable(folder: Path, cause: object) -> StartupError:
    return StartupError(
        f"cannot keep the server's state in {folder}: {cause}. Give another --state-dir"
    )


def _connect(folder: Path, mode: str) -> sqlite3.Connection:
    # We hold the lock, so SQLite needs neither its own nor shared memory, which NFS would lack.
    address = f"{(folder / DATABASE).absolute().as_uri()}?mode={mode}&vfs=unix-none"
    connection = sqlite3.connect(address, uri=True, isolation_level=None, check_same_thread=False)
    connection.execute("PRAGMA locking_mode = EXCLUSIVE")
    return connection


def _open(folder: Path, *, is_used: bool) -> sqlite3.Connection:
    is_begun = (folder / DATABASE).exists() and (folder / DATABASE).stat().st_size > 0
    files = _inspect(folder, is_used=is_used) if is_used or is_begun else set()
    folder.chmod(0o700)
    (folder / DATABASE).touch(0o600)
    connection = _connect(folder, "rw")
    try:
        if not is_begun:
            connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
        # A commit reaches the system at once, and the disk with `Store`'s next tidying.
        connection.executescript(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = FAST;"
            "PRAGMA foreign_keys = ON; PRAGMA temp_store = MEMORY"
        )
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        for number, script in enumerate(MIGRATIONS[version:], version + 1):
            stamp = f"PRAGMA user_version = {number}; PRAGMA application_id = {_APPLICATION}"
            connection.executescript(f"BEGIN; {script}; {stamp}; COMMIT")
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        (folder / FILES).mkdir(0o700, exist_ok=True)
        for name in {*os.listdir(folder / FILES)} - files:  # noqa: PTH208
            (folder / FILES / name).unlink()  # a crash came before its commit, or after its removal
    except BaseException:
        connection.close()
        raise
    return connection


def _inspect(folder: Path, *, is_used: bool) -> set[str]:
    """Returns its files. It only reads, since even closing a database may write to it."""

    def damaged(cause: object) -> StartupError:
        return StartupError(f"the state in {folder} is damaged: {cause}. {_WAY_OUT}")

    try:
        # SQLite would take an empty file for a new database, and delete the log beside it.
        if not (folder / DATABASE).stat().st_size:
            raise damaged(f"{DATABASE} is empty")
        with closing(_connect(folder, "ro")) as connection:
            version, application, tables = connection.execute(
                "SELECT *, (SELECT count(*) FROM sqlite_schema)"
                " FROM pragma_user_version, pragma_application_id"
            ).fetchone()
            if not (tables or is_used):  # its first start was cut short
                return set()
            if application != _APPLICATION:
                raise damaged(f"{DATABASE} is another program's")
            if version > len(MIGRATIONS):
                raise StartupError(f"a newer dynamo-mm wrote the state in {folder}. {_WAY_OUT}")
            (verdict,) = connection.execute("PRAGMA quick_check(1)").fetchone()
            if verdict != "ok":
                raise damaged(verdict.splitlines()[-1])
            sizes = dict(connection.execute("SELECT digest, size FROM blobs WHERE content IS NULL"))
        for name, size in sizes.items():
            if (folder / FILES / name).stat().st_size != size:
                raise damaged(f"{FILES}/{name} has the wrong size")
    except FileNotFoundError as error:
        raise damaged(f"{Path(error.filename).relative_to(folder)} is missing") from None
    except sqlite3.Error as error:
        raise damaged(error) from None
    return set(sizes)
