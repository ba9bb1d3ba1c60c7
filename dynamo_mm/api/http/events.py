"""A streamed reply. It begins with the first write, so a refusal is still a status."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from aiohttp import web

from dynamo_mm.api.http.faults import as_request_error, error_body, shutting_down
from dynamo_mm.api.http.wire import IS_CUT
from dynamo_mm.api.http.wording import Text, dumps, in_slices
from dynamo_mm.errors import RequestError

SERVER_SENT = "text/event-stream"
_HEADERS = {
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx holds the tokens back
}


def failure_event(error: RequestError) -> str:
    return f"data: {dumps(error_body(error))}\n\ndata: [DONE]\n\n"


class EventStream:
    """An error that leaves the block is also told to the client, in the words of `failure`."""

    def __init__(
        self,
        request: web.Request,
        response: web.StreamResponse,
        failure: Callable[[RequestError], Text] = failure_event,
        content_type: str = SERVER_SENT,
    ) -> None:
        self._headers = {"Content-Type": content_type, **_HEADERS}
        self._request = request
        self._response = response
        self._failure = failure
        self.has_begun = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _kind: object, caught: BaseException | None, _trace: object) -> None:
        if isinstance(caught, asyncio.CancelledError) and self._request.get(IS_CUT):
            caught = shutting_down()
        if isinstance(caught, Exception) and not isinstance(caught, ConnectionError):
            error = as_request_error(caught)
            if self.has_begun:
                with suppress(ConnectionError):
                    await self.end(self._failure(error))
            raise error from None

    async def write(self, text: Text) -> None:
        if data := await self._all_but_last(text):
            await self._response.write(data)

    async def end(self, text: Text) -> None:
        await self._response.write_eof(await self._all_but_last(text))

    async def _all_but_last(self, text: Text) -> bytes:
        """A single string is short, as nearly every token's is."""
        if not self.has_begun:
            await self._begin()
        if isinstance(text, str):
            return text.encode()
        return await in_slices(text, self._response.write)

    async def _begin(self) -> None:
        self.has_begun = True
        self._response.headers.update(self._headers)
        await self._response.prepare(self._request)
