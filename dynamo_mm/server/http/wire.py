"""Reading bodies, and writing JSON and errors."""

import asyncio
import codecs
import json
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from dynamo_mm.config.frontend import MB
from dynamo_mm.errors import RequestError
from dynamo_mm.offload import offload
from dynamo_mm.server.http.faults import anthropic_error_body, error_body
from dynamo_mm.server.schema.base import Body, parse

_BodyT = TypeVar("_BodyT", bound=Body)

CLIENT_TIMEOUT_SECONDS = 60
ANTHROPIC_PATH = "/v1/messages"
_INLINE_BYTES = 128 * 1024
# Media is one long string. A body of that size made of small values would take gigabytes.
_MAX_JSON_VALUES = 2_000_000
_NOT_PUNCTUATION = bytes(set(range(256)) - set(b",[{"))

dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


async def read_body(request: web.Request, kind: type[_BodyT]) -> _BodyT:
    check_body_size(request, request.content_length or 0)
    body = bytearray()
    values = 0
    try:
        while not request.content.at_eof():
            async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
                chunk = await request.content.readany()
            body += chunk
            values += len(chunk.translate(None, _NOT_PUNCTUATION))
            check_body_size(request, len(body))
            if values > _MAX_JSON_VALUES:
                raise RequestError(
                    f"The request body has over {_MAX_JSON_VALUES} commas and brackets, which is "
                    "beyond any context length.",
                    413,
                )
    except TimeoutError:
        raise body_stopped() from None
    except (web.RequestPayloadError, HttpProcessingError):
        raise RequestError("The request body's encoding is damaged.") from None
    if body.startswith(codecs.BOM_UTF8):
        del body[: len(codecs.BOM_UTF8)]
    return await offload(len(body) > _INLINE_BYTES, lambda: parse(kind, body))


def check_body_size(request: web.Request, size: int) -> None:
    if size > (limit := request.client_max_size):
        raise RequestError(
            f"The request body is over the limit of {limit / MB:g} MB (--max-body-size-mb).", 413
        )


def body_stopped() -> RequestError:
    return RequestError("The request body stopped arriving.", 408)


def client_id_of(request: web.Request) -> str:
    given = request.headers.get("X-Request-Id", "")[:200]
    return given if given.isascii() and given.isprintable() else ""


def tenant_of(request: web.Request) -> str:
    # A header may hold bytes that are no text.
    return request.headers.get("X-Tenant-Id", "").encode(errors="backslashreplace").decode()


def json_response(value: Any, status: int = 200) -> web.Response:
    return web.Response(body=dumps(value).encode(), status=status, content_type="application/json")


def error_response(request: web.Request, error: RequestError) -> web.Response:
    word = anthropic_error_body if request.path.startswith(ANTHROPIC_PATH) else error_body
    response = json_response(word(error), error.status)
    if error.status in (429, 503):
        response.headers["Retry-After"] = "1"
    elif error.status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    return response
