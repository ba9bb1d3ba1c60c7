"""The HTTP client under the Python API and the commands."""

import errno
import io
import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

import aiohttp
from yarl import URL

from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.protocol.origin import ORIGIN_HEADER

UNREACHABLE, TIMED_OUT = 502, 504
# Set in a task whose requests nobody waits for, so that a server lets others go first.
IS_BATCH = ContextVar("is_batch", default=False)
STATED_ORIGIN = ContextVar("stated_origin", default="{}")  # of the task's last reply
_CONNECT_SECONDS = 30
_LONGEST_EVENT = 2**24
_JSON = "application/json"


@dataclass(frozen=True)
class HttpReply:
    status: int
    request_id: str | None
    body: Any  # None where it was not JSON

    @property
    def error(self) -> RequestError | None:
        if self.status == 200 and isinstance(self.body, dict):
            return None
        return _error(self.body, self.status)

    def checked(self) -> Any:
        if error := self.error:
            raise error
        return self.body


def base_url(url: str) -> str:
    """Takes host:port too, with or without /v1."""
    with suppress(ValueError):
        parsed = URL(url if "://" in url else f"http://{url}")
        if parsed.scheme in ("http", "https") and parsed.host and not parsed.user:
            return str(parsed).rstrip("/").removesuffix("/v1")
    raise StartupError("the server's URL must be http or https, as in http://127.0.0.1:8000")


class Connection:
    """Belongs to the loop that made it. A call with no answer raises a 502 or 504 RequestError."""

    def __init__(self, url: str, api_key: str | None, timeout: float = _CONNECT_SECONDS) -> None:
        self.url = base_url(url)
        self.timeout = timeout
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), headers=headers, read_bufsize=_LONGEST_EVENT
        )

    async def close(self) -> None:
        await self._http.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def call(
        self, path: str, body: bytes | None = None, method: str = "", kind: str = _JSON
    ) -> HttpReply:
        """Unless told otherwise, a GET without a body and a POST with one."""
        async with self._open(path, body, method, kind) as response:
            return await _reply(response)

    async def events(self, path: str, body: bytes) -> AsyncGenerator[Any]:
        async with self._open(path, body) as response:
            if response.status != 200:
                raise _error((await _reply(response)).body, response.status)
            async for line in response.content:
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data:"):
                    event = json.loads(line.removeprefix(b"data:"))
                    if "error" in event:
                        raise _error(event, 500)
                    yield event
        raise RequestError(f"The answer from {self.url} was cut off.", UNREACHABLE)

    @asynccontextmanager
    async def _open(
        self, path: str, body: bytes | None, method: str = "", kind: str = _JSON
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        seconds = self.timeout if body or method else _CONNECT_SECONDS
        try:
            async with self._http.request(
                method or ("POST" if body else "GET"),
                self.url + path,
                data=body and io.BytesIO(body),  # sent in pieces, so that the loop stays free
                headers={"Content-Type": kind}
                | ({"X-Priority": "batch"} if IS_BATCH.get() else {}),
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=_CONNECT_SECONDS),
            ) as response:
                STATED_ORIGIN.set(response.headers.get(ORIGIN_HEADER, "{}"))
                yield response
        except aiohttp.ClientError as error:
            if getattr(error, "errno", None) == errno.ECONNREFUSED:
                cause = "Connection refused. Is `dynamo-mm serve` running there?"
            else:
                cause = " ".join(str(error).split()) or type(error).__name__
            raise RequestError(f"Cannot reach {self.url}: {cause}", UNREACHABLE) from None
        except TimeoutError:
            raise RequestError(f"No whole answer came in {seconds:g} s.", TIMED_OUT) from None


async def _reply(response: aiohttp.ClientResponse) -> HttpReply:
    content = await response.read()
    try:
        body = json.loads(content)
    except ValueError:
        body = None
    return HttpReply(response.status, response.headers.get("X-Request-Id"), body)


def _error(body: Any, status: int) -> RequestError:
    match body:
        case {"error": {"message": str(message)} as error}:
            return RequestError(message, status, param=error.get("param"))
    return RequestError(f"The server's reply, with status {status}, is not OpenAI's JSON.", status)
