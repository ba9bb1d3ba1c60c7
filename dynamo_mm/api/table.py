"""What the table of routes says of each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from aiohttp.typedefs import Handler
from pydantic import BaseModel

from dynamo_mm.api.common.replies import Error
from dynamo_mm.api.http.endpoint import Endpoint
from dynamo_mm.api.http.faults import error_body
from dynamo_mm.errors import RequestError


class ErrorShape(NamedTuple):
    schema: type[BaseModel]
    word: Callable[[RequestError], Any]


_OPENAI = ErrorShape(Error, error_body)


@dataclass(frozen=True)
class HttpRoute:
    method: str
    path: str
    summary: str
    handler: Handler
    reply: type[BaseModel] | None = None
    body: type[BaseModel] | None = None
    body_type: str = "application/json"
    text_type: str = ""  # of a reply that is not JSON
    stream_type: str = ""  # of a reply that may be streamed
    query: tuple[tuple[str, str], ...] = ()  # each parameter's name and JSON type
    errors: ErrorShape = _OPENAI
    is_open: bool = False  # it needs no API key


def served(path: str, summary: str, endpoint: Endpoint, reply: Any, **more: Any) -> HttpRoute:
    if "stream" in endpoint.body.model_fields:
        more["stream_type"] = endpoint.writer.stream_type
    return HttpRoute("POST", path, summary, endpoint.serve, reply, endpoint.body, **more)
