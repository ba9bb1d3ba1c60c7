"""What work can do with the store: its own SQL, and entries with their parts."""

import hashlib
import io
import json
import shutil
import sqlite3
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from dynamo_mm.errors import RequestError
from dynamo_mm.protocol.fairness import Standing
from dynamo_mm.state.opening import DATABASE
from dynamo_mm.state.spool import SpoolFile, sync_path

SPARE_DISK_BYTES = 64 << 20  # left for the work that was accepted, and for deleting
_INLINE_BYTES = 512 << 10  # up to here a row is quicker than a file, which has to be synced
_PARTS = "FROM parts JOIN blobs ON blobs.rowid = blob WHERE id = ?"


class StoredPart(NamedTuple):
    digest: str
    size: int


def disk_is_full() -> RequestError:
    return RequestError(
        "The server's disk is full, so nothing more can be stored. What was stored is unharmed.",
        507,
    )


class Transaction:
    def __init__(
        self, connection: sqlite3.Connection, files: Path, capacity: int, rooms: Mapping[str, int]
    ) -> None:
        """A kind in `rooms` has so much of the capacity to itself, and is trimmed to fit."""
        self._connection, self._files = connection, files
        self._capacity, self._rooms = capacity, rooms
        self._touched: set[str] = set()  # files that may have no row once this has ended
        connection.create_function("touch_file", 1, self._touched.add)
        connection.execute(
            "CREATE TEMP TRIGGER file_removed AFTER DELETE ON blobs WHEN old.content IS NULL"
            " BEGIN SELECT touch_file(old.digest); END"
        )

    def execute(self, sql: str, *values: Any) -> sqlite3.Cursor:
        return self._connection.execute(sql, values)

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        self._connection.executemany(sql, rows)

    def value(self, sql: str, *values: Any) -> Any:
        rows = self.execute(sql, *values).fetchall()
        return rows[0][0] if rows else None

    def note(self, name: str) -> Any:
        return json.loads(self.value("SELECT value FROM notes WHERE name = ?", name) or "null")

    def set_note(self, name: str, value: Any) -> None:
        self.execute("REPLACE INTO notes VALUES (?, ?)", name, json.dumps(value))

    def add(
        self,
        key: str,
        kind: str,
        standing: Standing,
        seconds: float | None = None,
        *,
        is_owed: bool = False,
    ) -> None:
        """Refused when there is no room, unless it `is_owed` to work that was accepted."""
        if not is_owed:
            self.require_room(0 if kind in self._rooms else 1)
        self.execute(
            "INSERT INTO shares (kind, tenant, weight) VALUES (?, ?, ?)"
            " ON CONFLICT (kind, tenant) DO UPDATE SET weight = excluded.weight",
            *(kind, standing.tenant, standing.weight),
        )
        now = time.time()
        self.execute(
            "INSERT INTO entries (id, kind, tenant, created_at, expires_at) VALUES (?, ?, ?, ?, ?)",
            *(key, kind, standing.tenant, now, None if seconds is None else now + seconds),
        )

    def has(self, tenant: str, kind: str, key: str) -> bool:
        query = "SELECT 1 FROM entries WHERE (id, kind, tenant) = (?, ?, ?)"
        query += " AND (expires_at IS NULL OR expires_at > ?)"
        # A path may hold bytes that are no text, and no id does.
        return key.isascii() and bool(self.value(query, key, kind, tenant, time.time()))

    def expire_in(self, key: str, seconds: float | None) -> None:
        self.execute(
            "UPDATE entries SET expires_at = ? + ? WHERE id = ?", time.time(), seconds, key
        )

    def remove(self, key: str) -> None:
        self.execute("DELETE FROM entries WHERE id = ?", key)

    def trim(self, kind: str) -> None:
        """Until the kind fits its room, who has most for their weight loses their oldest."""
        while (
            self.value("SELECT total(bytes) FROM shares WHERE kind = ?", kind) > self._rooms[kind]
        ):
            self.execute(
                "DELETE FROM entries WHERE rowid = (SELECT min(rowid) FROM entries WHERE kind = ?"
                " AND tenant = (SELECT tenant FROM shares WHERE kind = ?"
                " ORDER BY bytes / weight DESC LIMIT 1))",
                *(kind, kind),
            )

    def require_room(self, size: int) -> None:
        """For so many more bytes of the kinds that have no room of their own."""
        if shutil.disk_usage(self._files).free < SPARE_DISK_BYTES:
            raise disk_is_full()
        if not size:
            return
        used = self.value(
            "SELECT (page_count - freelist_count) * page_size"
            " FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
        )
        query = "SELECT kind, sum(bytes), sum(file_bytes) FROM shares GROUP BY kind"
        for kind, held, in_files in self.execute(query):
            used += in_files - held * (kind in self._rooms)
        if used + size > self._capacity - sum(self._rooms.values()):
            raise RequestError(
                "The server's store is full (--state-size-gb). Delete files to make room.", 507
            )

    def attach(self, key: str, name: str, data: bytes | SpoolFile) -> None:
        """Gives an entry a part that it does not have yet."""
        if isinstance(data, SpoolFile):
            digest, size = data.digest, data.size
        else:
            digest, size = hashlib.sha256(data).hexdigest(), len(data)
        if self._link(key, name, digest):
            return
        content = None
        if size <= _INLINE_BYTES:
            content = data.content() if isinstance(data, SpoolFile) else data
        elif not (self._files / digest).exists():
            self._write_file(digest, data)
        self.execute(
            "INSERT INTO blobs (digest, kind, tenant, size, content)"
            " SELECT ?, kind, tenant, ?, ? FROM entries WHERE id = ?",
            *(digest, size, content, key),
        )
        self._link(key, name, digest)

    def share(self, key: str, name: str, from_key: str, from_name: str) -> None:
        """As `attach`, with another entry's part. A file is not copied."""
        part = self.part(from_key, from_name)
        assert part
        self.execute(
            "INSERT OR IGNORE INTO blobs (digest, kind, tenant, size, content)"
            " SELECT digest, entries.kind, entries.tenant, size, content FROM blobs, entries"
            " WHERE digest = ? AND id = ? LIMIT 1",
            *(part.digest, key),
        )
        self._link(key, name, part.digest)

    def detach(self, key: str, name: str) -> None:
        self.execute("DELETE FROM parts WHERE id = ? AND name = ?", key, name)

    def names(self, key: str, prefix: str = "") -> list[str]:
        """Of its parts, in the order in which they were attached."""
        query = "SELECT name FROM parts WHERE id = ? AND name GLOB ? ORDER BY rowid"
        return [name for (name,) in self.execute(query, key, f"{prefix}*")]

    def part(self, key: str, name: str) -> StoredPart | None:
        row = self.execute(f"SELECT digest, size {_PARTS} AND name = ?", key, name).fetchone()
        return StoredPart(*row) if row else None

    def open(self, key: str, name: str) -> BinaryIO:
        """It can still be read after the transaction, and after a removal. Raises `KeyError`."""
        row = self.execute(f"SELECT digest, content {_PARTS} AND name = ?", key, name).fetchone()
        if row is None:
            raise KeyError(name)
        return (self._files / row[0]).open("rb") if row[1] is None else io.BytesIO(row[1])

    def read(self, key: str, name: str, start: int = 0, size: int | None = None) -> bytes:
        """Raises `KeyError`."""
        with self.open(key, name) as file:
            file.seek(start)
            return file.read(size)  # type: ignore[arg-type]

    def remove_unnamed_files(self) -> None:
        """For the store, after a commit or a rollback."""
        query = "SELECT 1 FROM blobs WHERE digest = ? LIMIT 1"
        unnamed = [digest for digest in self._touched if not self.value(query, digest)]
        self._touched.clear()
        if unnamed:  # or a power cut could bring back a row without its file
            sync_path(self._files.with_name(f"{DATABASE}-wal"))
        for digest in unnamed:
            (self._files / digest).unlink(missing_ok=True)

    def _link(self, key: str, name: str, digest: str) -> bool:
        return (
            self.execute(
                "INSERT INTO parts (id, name, blob) SELECT id, ?, blobs.rowid"
                " FROM entries JOIN blobs USING (kind, tenant) WHERE id = ? AND digest = ?",
                *(name, key, digest),
            ).rowcount
            > 0
        )

    def _write_file(self, digest: str, data: bytes | SpoolFile) -> None:
        self._touched.add(digest)
        spool = data if isinstance(data, SpoolFile) else SpoolFile(self._files)
        try:
            if not isinstance(data, SpoolFile):
                spool.append(data)
            spool.settle()
        finally:
            SpoolFile.discard(spool)
