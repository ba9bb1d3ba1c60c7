"""Clients' own names for media that they have sent before. The server's store keeps the files."""

import asyncio
import hashlib
import json
import sys
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any

from dynamo_mm.errors import RequestError
from dynamo_mm.media.blob import Blob, BlobWriter
from dynamo_mm.media.parts import Kind
from dynamo_mm.media.requester import requester
from dynamo_mm.media.sources import Content

_RETRY_SECONDS = 1.0


class Uuids:
    """A uuid only points at a content hash. It is never a cache key itself.

    Without the store, a request that has its data is still served, and its uuid is unknown.
    """

    def __init__(self, order: Callable[..., Awaitable[Any]] | None = None) -> None:
        self.order = order
        self._void: set[str] = set()  # names whose stored meaning is out of date
        self._voiding: asyncio.Task[None] | None = None

    async def find(self, uuid: str, salt: str) -> tuple[bytes, Kind] | None:
        name = _name(uuid, salt)
        return None if name in self._void else await self._ask("find", name)

    async def read(self, uuid: str, salt: str, digest: bytes) -> Content | None:
        files: dict[str, bytes] | None = await self._ask("read", _name(uuid, salt), digest)
        return await asyncio.to_thread(_content_of, files) if files else None

    async def bind(self, uuid: str, salt: str, content: Content, kind: Kind) -> bool:
        name, blobs = _name(uuid, salt), _blobs_of(content)
        size = sum(blob.size for blob in blobs.values())
        self._void.discard(name)
        is_wanted = await self._ask("bind", name, content.digest, kind, size)
        if is_wanted:
            files = await asyncio.to_thread(lambda: {n: b.open().read() for n, b in blobs.items()})
            await self._ask("fill", name, content.digest, files)
        return is_wanted is not None

    def forget(self, uuids: Iterable[str], salt: str) -> None:
        self._void.update(_name(uuid, salt) for uuid in uuids if self.order)
        if self._void and not self._voiding:
            self._voiding = asyncio.create_task(self._keep_voiding())

    async def _keep_voiding(self) -> None:
        while names := {*self._void}:
            if await self._ask("forget", names):
                self._void -= names
            else:
                await asyncio.sleep(_RETRY_SECONDS)
        self._voiding = None

    async def _ask(self, question: str, *arguments: Any) -> Any:
        with suppress(RequestError):
            if self.order:
                return await self.order(f"uuids.{question}", requester().standing, *arguments)
        return None


def _name(uuid: str, salt: str) -> str:
    return "uuid/" + hashlib.sha256(json.dumps([salt, uuid]).encode()).hexdigest()


def _blobs_of(content: Content) -> dict[str, Blob]:
    blobs = {f"frame-{place}": frame for place, frame in enumerate(content.frames)}
    return (blobs or {"file": content.blob}) | ({"grid": content.grid} if content.grid else {})


def _content_of(files: dict[str, bytes]) -> Content:
    blobs = {}
    for name, data in files.items():
        writer = BlobWriter(sys.maxsize)
        writer.write(data)
        blobs[name] = writer.finish()
    grid, file = blobs.pop("grid", None), blobs.pop("file", None)
    frames = tuple(blobs.values())
    return Content(file or frames[0], grid, frames)
