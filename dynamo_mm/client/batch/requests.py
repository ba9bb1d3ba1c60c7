"""The input file: one request on each line."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dynamo_mm.client.batch.item import CHAT, ID_PREFIX, BatchRequest, CustomId
from dynamo_mm.client.batch.source import Source
from dynamo_mm.errors import StartupError

# With the tasks of the models that a server takes for each, the best first.
ROUTES = {
    CHAT: ("generate",),
    "/v1/completions": ("generate",),
    "/v1/responses": ("generate",),
    "/v1/embeddings": ("embed",),
    "/v1/rerank": ("rerank", "embed"),
    "/score": ("rerank", "embed"),
}
_MEDIA_FIELDS = ("image_url", "video_url", "audio_url", "file_url", "file_data", "image")
_NOT_WHOLE = ("stream", "stream_options", "background")  # the reply would not be the answer
_LONGEST_LINK = 8192
_FIELDS = ("custom_id", "method", "url", "body")


@dataclass(frozen=True)
class Line:
    number: int
    id: str
    text: str


class RequestFile(Source):
    unit = "line"

    def __init__(self, path: Path) -> None:
        self._path = path
        self.ids = survey(path)

    def requests(self) -> Iterator[BatchRequest]:
        return map(parse, read_lines(self._path))

    def remaining(self, kept: Mapping[str, CustomId]) -> Iterator[BatchRequest]:
        unseen = dict(kept)
        taken: set[object] = set(kept.values())
        for line in read_lines(self._path):
            if unseen.pop(line.id, None) is not None:
                continue
            request = parse(line)
            if request.fault is None:
                if request.custom_id in taken:
                    request = replace(request, fault="another line has the same custom_id")
                taken.add(request.custom_id)
            yield request

    def name(self, request: BatchRequest) -> str:
        return f"line {request.number}"


def read_lines(path: Path) -> Iterator[Line]:
    try:
        with path.open(encoding="utf-8", errors="surrogateescape") as file:
            for number, raw in enumerate(file, 1):
                # Files that were joined have byte-order marks in the middle too.
                if text := raw.strip().removeprefix("\ufeff").lstrip():
                    digest = hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()
                    yield Line(number, ID_PREFIX + digest[:32], text)
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None


def survey(path: Path) -> list[str]:
    """Every line's id. A file with no request at all is refused before a model is loaded."""
    if path.exists() and not path.is_file():
        raise StartupError(f"{path} must be a regular file, since it is read twice")
    if all(parse(line).fault for line in read_lines(path)):
        first = next(map(parse, read_lines(path)), None)
        cause = f"; line {first.number}: {first.fault}" if first else ""
        raise StartupError(f"{path} holds no request{cause}")
    return [line.id for line in read_lines(path)]


def parse(line: Line) -> BatchRequest:
    custom_id = None
    try:
        fields = _load(line.text)
        if type(fields.get("custom_id")) not in (str, int) or fields["custom_id"] == "":
            raise ValueError("custom_id must be given, as a string")
        custom_id = fields["custom_id"]
        route, body = _call(fields)
        model, media = str(fields["body"].get("model") or ""), tuple(_links(fields["body"]))
        return BatchRequest(
            line.number, line.id, custom_id, route, body, None, model or None, media
        )
    except ValueError as error:
        return BatchRequest(line.number, line.id, custom_id, fault=str(error))


def _links(body: dict[str, Any]) -> Iterator[str]:
    """What it names and does not hold, which can change while the line stays the same."""
    waiting: list[Any] = [body]
    while waiting:
        fields = waiting.pop()
        for name, value in fields.items() if isinstance(fields, dict) else enumerate(fields):
            link = value.get("url") if isinstance(value, dict) else value
            if name in _MEDIA_FIELDS and isinstance(link, str):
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
    except RecursionError:
        raise ValueError("nested too deeply") from None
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


def _call(fields: dict[str, Any]) -> tuple[str, bytes]:
    for name in fields:
        if name not in _FIELDS:
            raise ValueError(f"{name[:80]!r} is none of {', '.join(_FIELDS)}; options go in body")
    if str(fields.get("method", "POST")).upper() != "POST":
        raise ValueError("method must be POST")
    if (route := str(fields.get("url", CHAT))) not in ROUTES:
        raise ValueError(f"url must be one of {', '.join(ROUTES)}")
    if not isinstance(body := fields.get("body"), dict):
        raise ValueError("body must be given, as a JSON object")
    whole = {name: value for name, value in body.items() if name not in _NOT_WHOLE}
    return route, json.dumps(whole).encode()
