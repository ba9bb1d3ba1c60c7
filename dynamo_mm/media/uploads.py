"""The files that a tenant has uploaded, which a part names by their ids."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

from dynamo_mm.config.frontend import MB
from dynamo_mm.media.blob import Blob, BlobWriter, check_file_size
from dynamo_mm.media.requester import requester

# A run of questions about a clip shares one copy of it, which soon follows a deleted file.
_MOST_COPIES, _COPY_SECONDS = 8, 30


def is_file_id(source: str) -> bool:
    return re.fullmatch("file-[0-9a-f]{32}", source) is not None


async def pieces_of(
    order: Callable[..., Awaitable[Any]], tenant: str, about: Mapping[str, Any]
) -> AsyncIterator[bytes]:
    for start in range(0, about["bytes"], MB):
        yield await order("files.read", tenant, about["id"], start, MB)


class Uploads:
    order: Callable[..., Awaitable[Any]]  # to the supervisor, from when there is a frontend

    def __init__(self) -> None:
        self._copies: dict[str, asyncio.Task[Blob]] = {}

    async def read(self, key: str, limit_mb: float) -> Blob:
        """The store is asked every time, since the file may be another's, or gone."""
        tenant = requester().standing.tenant
        about = await self.order("files.get", tenant, key)
        check_file_size(about["bytes"], limit_mb)
        if key not in self._copies:
            for oldest in list(self._copies)[: 1 - _MOST_COPIES]:
                del self._copies[oldest]
            copying = self._copies[key] = asyncio.create_task(self._copy(tenant, about, limit_mb))
            copying.add_done_callback(lambda done: self._let_go(key, done))
        return await asyncio.shield(self._copies[key])

    async def _copy(self, tenant: str, about: Mapping[str, Any], limit_mb: float) -> Blob:
        writer = BlobWriter(limit_mb)
        async for piece in pieces_of(self.order, tenant, about):
            writer.write(piece)
        return writer.finish()

    def _let_go(self, key: str, copying: asyncio.Task[Blob]) -> None:
        if copying.cancelled() or copying.exception():
            self._copies.pop(key, None)
        else:
            copying.get_loop().call_later(_COPY_SECONDS, self._copies.pop, key, None)
