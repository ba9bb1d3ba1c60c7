"""The files of a server, kept by its supervisor. Their bytes come and go in pieces."""

import asyncio
import json
import time
from typing import Any, NamedTuple

from dynamo_mm.api.files.listing import Listing, PageChosen
from dynamo_mm.errors import RequestError
from dynamo_mm.protocol.fairness import Standing
from dynamo_mm.state.store import Spool, Store
from dynamo_mm.state.transaction import Transaction

FILES = Listing("file", "files", "file-")
CONTENT = "content"
BATCH_SECONDS = 30 * 24 * 3600  # for which a batch and its files are kept
_ABANDONED_SECONDS = 300  # with no piece of an upload, after which its frontend is taken for lost


class FileLabel(NamedTuple):
    filename: str
    purpose: str
    seconds: int | None  # until it expires


def require_share(db: Transaction, standing: Standing, size: int, counted: int = 0) -> None:
    """For `size` more bytes. No tenant takes more for its weight than it leaves to the others.

    `counted` bytes are the tenant's too, and already in the store.
    """
    query = "SELECT total(bytes) FROM shares WHERE tenant = ? AND kind IN ('file', 'batch')"
    db.require_room(size)
    if standing.tenant:
        own = db.value(query, standing.tenant) + counted + size
        try:
            db.require_room(size + int(own / standing.weight))
        except RequestError:
            reason = "The tenant's files fill its share of the store. Delete some to make room."
            raise RequestError(reason, 507) from None


def add_file(
    db: Transaction, standing: Standing, label: FileLabel, content: Spool
) -> dict[str, Any]:
    """Its bytes have been given their room already."""
    now = int(time.time())
    reply = {
        "id": (key := FILES.new_id()),
        "object": "file",
        "bytes": content.size,
        "created_at": now,
        "expires_at": label.seconds and now + label.seconds,
        "filename": label.filename,
        "purpose": label.purpose,
        "status": "processed",
    }
    db.add(key, FILES.kind, standing, label.seconds, is_owed=True)
    db.execute("INSERT INTO files VALUES (?, ?)", key, json.dumps(reply))
    db.attach(key, CONTENT, content)
    return reply


class FileDesk:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._uploads: dict[str, tuple[Spool, asyncio.TimerHandle]] = {}

    async def append(self, upload: str, start: int, piece: bytes) -> None:
        spool = self._take(upload) if start else self._store.spool()
        timer = asyncio.get_running_loop().call_later(_ABANDONED_SECONDS, self._discard, upload)
        self._uploads[upload] = spool, timer
        await spool.write(piece)

    async def create(self, upload: str, standing: Standing, label: FileLabel) -> dict[str, Any]:
        def add(db: Transaction) -> dict[str, Any]:
            require_share(db, standing, spool.size)
            return add_file(db, standing, label, spool)

        spool = self._take(upload)
        try:
            return await self._store.run(add)
        finally:
            spool.discard()

    async def abandon(self, upload: str) -> None:
        self._discard(upload)

    async def get(self, tenant: str, key: str) -> Any:
        return await self._store.run(lambda db: FILES.find(db, tenant, key))

    async def page(self, tenant: str, chosen: PageChosen, purpose: str | None) -> dict[str, Any]:
        return await self._store.run(lambda db: FILES.page(db, tenant, chosen, purpose))

    async def read(self, tenant: str, key: str, start: int, size: int) -> bytes:
        def read(db: Transaction) -> bytes:
            FILES.find(db, tenant, key)
            return db.read(key, CONTENT, start, size)

        return await self._store.run(read)

    async def delete(self, tenant: str, key: str) -> None:
        await self._store.run(lambda db: db.remove(FILES.find(db, tenant, key)["id"]))

    def _take(self, upload: str) -> Spool:
        if upload not in self._uploads:
            raise RequestError("The server was restarted during the upload. Send it again.", 503)
        spool, timer = self._uploads.pop(upload)
        timer.cancel()
        return spool

    def _discard(self, upload: str) -> None:
        if upload in self._uploads:
            self._take(upload).discard()
