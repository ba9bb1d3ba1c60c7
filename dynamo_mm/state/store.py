"""The store of one server. Work on it runs in order, on a thread of its own."""

import asyncio
import errno
import logging
import shutil
import sqlite3
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self, TypeVar

from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.errors import RequestError
from dynamo_mm.scratch import scratch_folder
from dynamo_mm.state.opening import FILES, opened
from dynamo_mm.state.spool import SpoolFile
from dynamo_mm.state.transaction import SPARE_DISK_BYTES, Transaction, disk_is_full

logger = logging.getLogger(__name__)

# The kinds of entry whose oldest make room for new ones.
RESPONSE, UUID = "response", "uuid"

_T = TypeVar("_T")
_TIDY_SECONDS = 1.0
_EXPIRED_AT_ONCE, _PAGES_AT_ONCE = 64, 256  # other work runs in between
_BALLAST_BYTES = 4 << 20


class Store:
    """Entering raises `StartupError`. Without a folder, it has a temporary one."""

    def __init__(self, folder: Path | None, config: FrontendConfig) -> None:
        self.folder = folder
        self._capacity = config.state_bytes
        self.rooms = {RESPONSE: config.response_room, UUID: self._capacity // 16}
        self._spooled: set[Spool] = set()
        self._closing = threading.Event()
        self._tidied_at = -1  # SQLite's count of changes

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            folder = self.folder or stack.enter_context(scratch_folder("dmm-state")) / "store"
            self._connection = stack.enter_context(opened(folder))
            self._files, self._ballast = folder / FILES, folder / "ballast"
            self._db = Transaction(self._connection, self._files, self._capacity, self.rooms)
            self._thread = stack.enter_context(ThreadPoolExecutor(1, "store"))
            tidying = threading.Thread(target=self._keep_tidy, name="tidying", daemon=True)
            tidying.start()
            stack.callback(tidying.join)
            stack.callback(self._closing.set)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def run(self, work: Callable[[Transaction], _T]) -> Awaitable[_T]:
        """One transaction, which takes its turn now, and ends even if nobody waits for it."""
        return asyncio.shield(asyncio.wrap_future(self._thread.submit(self._transact, work)))

    def run_now(self, work: Callable[[Transaction], _T]) -> _T:
        """As `run`, for code that may block."""
        return self._thread.submit(self._transact, work).result()

    def spool(self) -> "Spool":
        self._spooled.add(spool := Spool(self))
        return spool

    def _transact(self, work: Callable[[Transaction], _T]) -> _T:
        with self._naming_a_full_disk():
            try:
                with self._connection:
                    self._connection.execute("BEGIN")
                    return work(self._db)
            finally:
                self._db.remove_unnamed_files()

    @contextmanager
    def _naming_a_full_disk(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.OperationalError) as error:
            codes = getattr(error, "errno", None), getattr(error, "sqlite_errorname", None)
            if not {*codes} & {errno.ENOSPC, errno.EDQUOT, "SQLITE_FULL", "SQLITE_IOERR_WRITE"}:
                raise
            self._ballast.unlink(missing_ok=True)
            raise disk_is_full() from None

    def _keep_tidy(self) -> None:
        fault = ""
        while not self._closing.wait(_TIDY_SECONDS):
            try:
                while not self._closing.is_set() and self.run_now(_remove_expired):
                    pass
                while not self._closing.is_set() and self._thread.submit(self._tidy).result():
                    pass
                self._keep_ballast()
                fault = ""
            except RuntimeError:  # the program is ending, and its threads take no more work
                return
            except (RequestError, OSError, sqlite3.Error) as error:
                if fault != (fault := str(error)):
                    logger.error("The store cannot be tidied: %s", fault)

    def _tidy(self) -> bool:
        """Gives back the room of what was removed, and syncs. True if there is more to do."""
        if self._tidied_at == self._connection.total_changes:
            return False
        with self._naming_a_full_disk():
            self._connection.executescript(f"PRAGMA incremental_vacuum({_PAGES_AT_ONCE})")
            if self._db.value("PRAGMA freelist_count"):
                return True
            self._db.value("PRAGMA wal_checkpoint(TRUNCATE)")
        self._tidied_at = self._connection.total_changes
        return False

    def _keep_ballast(self) -> None:
        """Deleting has to write too, so some room is set aside until the disk is full."""
        free = shutil.disk_usage(self._files).free
        if free < _BALLAST_BYTES:
            self._ballast.unlink(missing_ok=True)
        elif free > SPARE_DISK_BYTES and self.folder and not self._ballast.exists():
            self._ballast.write_bytes(bytes(_BALLAST_BYTES))


def _remove_expired(db: Transaction) -> int:
    expired = "SELECT rowid FROM entries WHERE expires_at <= ? LIMIT ?"
    query = f"DELETE FROM entries WHERE rowid IN ({expired})"
    return db.execute(query, time.time(), _EXPIRED_AT_ONCE).rowcount


class Spool(SpoolFile):
    """Attach it to an entry once it is whole, and in any case discard it."""

    def __init__(self, store: Store) -> None:
        super().__init__(store._files)
        self._store = store

    async def write(self, data: bytes, *, is_owed: bool = False) -> None:
        """Refused when there is no room, unless it `is_owed` to work that was accepted."""
        if not is_owed:
            size = len(data) + sum(each.size for each in self._store._spooled)
            await self._store.run(lambda db: db.require_room(size))
        with self._store._naming_a_full_disk():
            await asyncio.to_thread(self.append, data)

    def discard(self) -> None:
        """It takes its turn after a transaction that is attaching it."""
        self._store._spooled.discard(self)
        if not self._store._closing.is_set():
            self._store._thread.submit(super().discard)
