"""Server-sent events. The reply begins with the first write, so a refusal is still a status."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

from aiohttp import web

from dynamo_mm.errors import RequestError
from dynamo_mm.server.http.faults import as_request_error, error_body
from dynamo_mm.server.http.wire import dumps

_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx holds the tokens back
}


def named_event(fields: dict[str, Any]) -> str:
    return f"event: {fields['type']}\ndata: {dumps(fields)}\n\n"


def failure_event(error: RequestError) -> str:
    return f"data: {dumps(error_body(error))}\n\ndata: [DONE]\n\n"


class EventStream:
    """An error that leaves the block is also told to the client, in the words of `failure`."""

    def __init__(
        self,
        request: web.Request,
        response: web.StreamResponse,
        failure: Callable[[RequestError], str] = failure_event,
    ) -> None:
        self._request = request
        self._response = response
        self._failure = failure
        self.has_begun = False

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _kind: object, caught: BaseException | None, _trace: object) -> None:
        if isinstance(caught, Exception) and not isinstance(caught, ConnectionError):
            error = as_request_error(caught)
            if self.has_begun:
                with suppress(ConnectionError):
                    await self.end(self._failure(error))
            raise error from None

    async def write(self, text: str) -> None:
        if not self.has_begun:
            await self._begin()
        if text:
            await self._response.write(text.encode())

    async def end(self, text: str) -> None:
        if not self.has_begun:
            await self._begin()
        await self._response.write_eof(text.encode())

    async def _begin(self) -> None:
        self.has_begun = True
        self._response.headers.update(_HEADERS)
        await self._response.prepare(self._request)
