"""The input file: one request on each line."""

import hashlib
import io
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

from dynamo_mm.serving.batch.item import CHAT, ID_PREFIX, MEDIA_FIELDS, BatchRequest, CustomId
from dynamo_mm.serving.batch.order import Place, affinity

# With the tasks of the models that a server takes for each, the best first.
ROUTES = {
    CHAT: ("generate",),
    "/v1/completions": ("generate",),
    "/v1/responses": ("generate",),
    "/v1/embeddings": ("embed",),
    "/v1/rerank": ("rerank", "embed"),
    "/score": ("rerank", "embed"),
}
REPEATED = "another line has the same custom_id"
_NOT_WHOLE = ("stream", "stream_options", "background")  # the reply would not be the answer
_LONGEST_LINK = 8192
_FIELDS = ("custom_id", "method", "url", "body")


@dataclass(frozen=True)
class Line:
    number: int
    id: str
    text: str
    start: int = 0  # in bytes, as is the size
    size: int = 0


def lines_of(file: BinaryIO, longest: int = -1) -> Iterator[Line]:
    """Closes the file. A line of over `longest` characters comes in pieces."""
    start = 0
    with io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="") as texts:
        for number, text in enumerate(iter(lambda: texts.readline(longest), ""), 1):
            size = len(text) if text.isascii() else len(text.encode(errors="surrogateescape"))
            if (line := _line(number, text, start, size)).text:
                yield line
            start += size


def line_from(number: int, raw: bytes) -> Line:
    """From the bytes at its place."""
    return _line(number, raw.decode(errors="surrogateescape"), 0, len(raw))


def _line(number: int, raw: str, start: int, size: int) -> Line:
    # Files that were joined have byte-order marks in the middle too.
    text = raw.strip().removeprefix("\ufeff").lstrip()
    digest = hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()
    return Line(number, ID_PREFIX + digest[:32], text, start, size)


def placed(
    lines: Iterable[Line], taken: Iterable[CustomId] = (), route: str = CHAT
) -> Iterator[tuple[Place, BatchRequest]]:
    """Of lines with one custom_id, the first has it, unless it is `taken`."""
    names: set[object] = set(taken)
    for line in lines:
        request = parse(line, route)
        if request.fault is None:
            if request.custom_id in names:
                request = replace(request, fault=REPEATED)
            names.add(request.custom_id)
        where = line.number, line.id, line.start, line.size
        yield Place(*where, request.custom_id, request.affinity), request


def parse(line: Line, route: str = CHAT) -> BatchRequest:
    """`route` is for a line that names none."""
    custom_id = None
    try:
        fields = _load(line.text)
        if type(fields.get("custom_id")) not in (str, int) or fields["custom_id"] == "":
            raise ValueError("custom_id must be given, as a string")
        custom_id = fields["custom_id"]
        route, body = _call(fields, route)
        model, media = str(fields["body"].get("model") or ""), tuple(_links(fields["body"]))
        known = line.number, line.id, custom_id, route, body, None, model or None, media
        return BatchRequest(*known, affinity=affinity(fields["body"]))
    except RecursionError:
        return BatchRequest(line.number, line.id, custom_id, fault="nested too deeply")
    except ValueError as error:
        return BatchRequest(line.number, line.id, custom_id, fault=str(error))


def _links(body: dict[str, Any]) -> Iterator[str]:
    """What it names and does not hold, which can change while the line stays the same."""
    waiting: list[Any] = [body]
    while waiting:
        fields = waiting.pop()
        for name, value in fields.items() if isinstance(fields, dict) else enumerate(fields):
            link = value.get("url") if isinstance(value, dict) else value
            if name in MEDIA_FIELDS and isinstance(link, str):
                if 0 < len(link) <= _LONGEST_LINK and not link.lower().startswith("data:"):
                    yield link
            elif isinstance(value, dict | list):
                waiting.append(value)


def _load(text: str) -> dict[str, Any]:
    try:
        text.encode()
        fields = json.loads(text, object_pairs_hook=_without_repeats)
    except UnicodeError:
        raise ValueError("not UTF-8 text; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not valid JSON at column {error.colno} ({error.msg}); "
            "each line must be one whole request"
        ) from None
    if not isinstance(fields, dict):
        raise ValueError("not a JSON object; each line must be one whole request")
    return fields


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields and fields[name] != value:
            raise ValueError(f"the key {name[:80]!r} is given twice")
        fields[name] = value
    return fields


def _call(fields: dict[str, Any], route: str) -> tuple[str, bytes]:
    for name in fields:
        if name not in _FIELDS:
            raise ValueError(f"{name[:80]!r} is none of {', '.join(_FIELDS)}; options go in body")
    if str(fields.get("method", "POST")).upper() != "POST":
        raise ValueError("method must be POST")
    if (route := str(fields.get("url", route))) not in ROUTES:
        raise ValueError(f"url must be one of {', '.join(ROUTES)}")
    if not isinstance(body := fields.get("body"), dict):
        raise ValueError("body must be given, as a JSON object")
    whole = {name: value for name, value in body.items() if name not in _NOT_WHOLE}
    return route, json.dumps(whole).encode()
