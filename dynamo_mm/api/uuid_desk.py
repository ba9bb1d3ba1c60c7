"""The supervisor's end of `media/uuids.py`. A uuid's name already holds its tenant."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from dynamo_mm.config.frontend import MB, FrontendConfig
from dynamo_mm.protocol.fairness import Standing
from dynamo_mm.state.store import UUID, Store
from dynamo_mm.state.transaction import Transaction

# A file travels in one piece. A larger one's uuid works where a frontend has it decoded.
_LARGEST_BYTES = 128 * MB
_MEANING, _MEDIA = "meaning", "media/"


class UuidDesk:
    def __init__(self, config: FrontendConfig, store: Store) -> None:
        self._store, self._seconds = store, config.response_store_seconds

    async def find(self, standing: Standing, name: str) -> tuple[bytes, str] | None:
        return await self._store.run(lambda db: _meaning(db, standing, name))

    async def read(self, standing: Standing, name: str, digest: bytes) -> dict[str, bytes]:
        def read(db: Transaction) -> dict[str, bytes]:
            parts = db.names(name, _MEDIA) if _means(db, standing, name, digest) else ()
            return {part.removeprefix(_MEDIA): db.read(name, part) for part in parts}

        return await self._store.run(read)

    async def bind(
        self, standing: Standing, name: str, digest: bytes, kind: str, size: int
    ) -> bool:
        """Returns whether it wants the files."""

        def bind(db: Transaction) -> bool:
            if _meaning(db, standing, name) == (digest, kind):
                db.expire_in(name, self._seconds)
            else:
                db.remove(name)
                db.add(name, UUID, standing, self._seconds)
                db.attach(name, _MEANING, json.dumps([digest.hex(), kind]).encode())
                db.trim(UUID)
            fits = size <= min(_LARGEST_BYTES, self._store.rooms[UUID] // 2)
            return fits and not db.names(name, _MEDIA)

        return await self._store.run(bind)

    async def fill(
        self, standing: Standing, name: str, digest: bytes, files: Mapping[str, bytes]
    ) -> None:
        def fill(db: Transaction) -> None:
            if _means(db, standing, name, digest) and not db.names(name, _MEDIA):
                for part, data in files.items():
                    db.attach(name, _MEDIA + part, data)
                db.trim(UUID)

        await self._store.run(fill)

    async def forget(self, _: Standing, names: Collection[str]) -> bool:
        def forget(db: Transaction) -> bool:
            for name in names:
                db.remove(name)
            return True

        return await self._store.run(forget)


def _meaning(db: Transaction, standing: Standing, name: str) -> tuple[bytes, str] | None:
    if not db.has(standing.tenant, UUID, name):
        return None
    digest, kind = json.loads(db.read(name, _MEANING))
    return bytes.fromhex(digest), kind


def _means(db: Transaction, standing: Standing, name: str, digest: bytes) -> bool:
    meaning: Any = _meaning(db, standing, name)
    return bool(meaning) and meaning[0] == digest
