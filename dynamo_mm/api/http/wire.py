"""Reading bodies, and writing JSON and errors."""

import asyncio
import codecs
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from dynamo_mm.api.http.faults import error_body, shutting_down
from dynamo_mm.api.http.wording import dumps, in_slices, json_text
from dynamo_mm.config.frontend import MB
from dynamo_mm.errors import RequestError
from dynamo_mm.media.requester import requester
from dynamo_mm.offload import offload
from dynamo_mm.serving.allowance import OverLimitError
from dynamo_mm.serving.body import Body, parse
from dynamo_mm.serving.caller import Caller

_BodyT = TypeVar("_BodyT", bound=Body)

CLIENT_TIMEOUT_SECONDS = 60
CALLER = web.RequestKey("caller", Caller)
IS_CUT = web.RequestKey("is_cut", bool)  # its handler was cancelled, because the server stops
ERROR_BODY = web.RequestKey[Callable[[RequestError], Any]]("error_body")  # where it is not OpenAI's
INLINE_BYTES = 128 * 1024
_LEAST_BYTES_PER_SECOND = 16 * 1024
BODY_COPIES = 3  # its bytes, its parsed text and the decoded file


class Upload:
    """One body's memory and time. Waiting for memory does not count against its time."""

    def __init__(self, request: web.Request) -> None:
        check_body_size(request, request.content_length or 0)
        self._content = request.content
        self._started = time.monotonic()
        self._room = INLINE_BYTES
        self._is_sized = request.content_length is not None and not request.headers.get(
            "Content-Encoding"
        )

    async def make_room(self, size: int) -> None:
        if size > self._room:
            self._room, before = size if self._is_sized else 2 * size, time.monotonic()
            await requester().claim.hold_body(BODY_COPIES * self._room)
            self._started += time.monotonic() - before

    def deadline(self) -> asyncio.Timeout:
        """For the next piece. A body may neither pause nor trickle."""
        earned = self._content.total_bytes / _LEAST_BYTES_PER_SECOND
        late = time.monotonic() - self._started - earned
        return asyncio.timeout(CLIENT_TIMEOUT_SECONDS - max(0.0, late))


async def read_body(request: web.Request, kind: type[_BodyT]) -> _BodyT:
    upload, body = Upload(request), bytearray()
    try:
        while not request.content.at_eof():
            await upload.make_room(max(request.content_length or 0, len(body)))
            async with upload.deadline():
                chunk = await request.content.readany()
            body += chunk
            check_body_size(request, len(body))
    except TimeoutError:
        raise body_stopped() from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise RequestError("The request body's encoding is damaged.") from None
    if body.startswith(codecs.BOM_UTF8):
        del body[: len(codecs.BOM_UTF8)]
    return await offload(is_large(request), lambda: parse(kind, body))


def is_large(request: web.Request) -> bool:
    return request.content.total_bytes > INLINE_BYTES


def check_body_size(request: web.Request, size: int) -> None:
    if size > (limit := request.client_max_size):
        raise RequestError(
            f"The request body is over the limit of {limit / MB:g} MB (--max-body-size-mb).", 413
        )


def body_stopped() -> RequestError:
    return RequestError("The request body stopped arriving, or came at under 16 KB/s.", 408)


def client_id_of(request: web.Request) -> str:
    given = request.headers.get("X-Request-Id", "")[:200]
    return given if given.isascii() and given.isprintable() else ""


@contextmanager
def refused_if_cut(request: web.Request) -> Iterator[None]:
    try:
        yield
    except asyncio.CancelledError:
        if request.get(IS_CUT):
            raise shutting_down() from None
        raise


async def send_json(
    request: web.Request, value: Any, stream: web.StreamResponse | None = None
) -> web.StreamResponse:
    """For a reply of any size. A large one goes through `stream`. Bytes are JSON already."""
    response = web.StreamResponse() if stream is None else stream

    async def write(data: bytes) -> None:
        if not response.prepared:
            response.content_type = "application/json"
            await response.prepare(request)
        await response.write(data)

    try:
        if request.method == "HEAD":
            return web.Response(content_type="application/json")
        last = await in_slices(value if isinstance(value, bytes) else json_text(value), write)
        if not response.prepared:
            return web.Response(body=last, content_type="application/json")
        await write(last)
    except BaseException:
        if response.prepared and request.transport:
            request.transport.abort()  # or a part of the reply would look whole
        raise
    return response


def json_response(value: Any, status: int = 200) -> web.Response:
    """For a small reply."""
    return web.Response(body=dumps(value).encode(), status=status, content_type="application/json")


def error_response(request: web.Request, error: RequestError) -> web.Response:
    response = json_response(request.get(ERROR_BODY, error_body)(error), error.status)
    if error.status in (429, 503):
        response.headers["Retry-After"] = str(
            error.retry_after if isinstance(error, OverLimitError) else 1
        )
    elif error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
