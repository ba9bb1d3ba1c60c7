"""A folder of pictures or clips, and one question about each."""

import hashlib
import json
import mimetypes
import os
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from dynamo_mm.client.batch.source import Source
from dynamo_mm.client.connection import HttpReply
from dynamo_mm.client.media import Image
from dynamo_mm.client.options import Options, request_body
from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.serving.batch.item import ID_PREFIX, BatchRequest, CustomId

# Not every system's table of types has these. A file with no suffix may be anything.
_SUFFIXES = {
    "image": ("", "avif", "heic", "heif", "jfif", "pdf", "webp"),
    "video": ("m2ts", "mkv", "mts", "ts"),
    "audio": ("flac", "m4a", "ogg"),
}


@dataclass(frozen=True)
class Question:
    """A whole answer does not depend on the token limit, so raising that keeps the others.

    Stored ids are hashes of its `repr`, so its name and its fields stay.
    """

    prompt: str
    schema: dict[str, Any] | None
    detail: Any
    temperature: float
    model: str  # empty for a running server's first


def read_schema(path: Path) -> dict[str, Any]:
    try:
        schema = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None
    if not (isinstance(schema, dict) and schema.keys() & {"type", "properties", "enum", "$ref"}):
        raise StartupError(
            f'{path} is no JSON schema, such as {{"type": "object", "properties": '
            '{"total": {"type": "number"}}}'
        )
    return schema


def media_kind(path: Path) -> str | None:
    """Image, video or audio, by its name. A document counts as an image."""
    kind = str(mimetypes.guess_type(path.name)[0]).partition("/")[0]
    known = (name for name, suffixes in _SUFFIXES.items() if path.suffix[1:].lower() in suffixes)
    return next(known, kind if kind in _SUFFIXES else None)


def find_files(folder: Path, kinds: Collection[str]) -> tuple[list[Path], list[Path]]:
    """Its media of those kinds at any depth, and the other visible things, each in order."""

    def refuse(error: OSError) -> NoReturn:
        raise StartupError(f"cannot read {error.filename}: {error.strerror}")

    found, others = [], list[Path]()
    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(".")]
        others += filter(Path.is_symlink, (Path(parent, name) for name in folders))
        for path in (Path(parent, name) for name in names if not name.startswith(".")):
            # A broken link gets a row with its error. Reading a pipe would never end.
            if media_kind(path) in kinds and (path.is_file() or not path.exists()):
                found.append(path)
            else:
                others.append(path)
    return sorted(found), sorted(others)


def report_skipped(paths: Collection[Path], wanted: str) -> None:
    for path in paths:
        cause = "a link to a folder" if path.is_dir() else f"not {wanted}, by its name"
        text = f"Passing over {path}: it is {cause}"
        print(text if text.isprintable() else ascii(text), file=sys.stderr)


class Folder(Source):
    unit = "file"

    def __init__(
        self, folder: Path, table: Path, question: Question, max_tokens: int, model: str | None
    ) -> None:
        self._files, others = find_files(folder, _SUFFIXES)
        others = [path for path in others if path.resolve() != table.resolve()]
        report_skipped(others, "an image, a PDF, a clip or a recording")
        if not self._files:
            raise StartupError(f"{folder} holds no image, clip or recording")
        self.names = [path.relative_to(folder).as_posix() for path in self._files]
        self.ids = [
            content_id(*pair, question) for pair in zip(self._files, self.names, strict=True)
        ]
        self._question = question
        self._options = Options(max_tokens=max_tokens, temperature=question.temperature)
        if model:
            self._options["model"] = model
        if question.schema:
            self._options["guided_json"] = question.schema

    def requests(self) -> Iterator[BatchRequest]:
        model = self._options.get("model")
        for number, (path, name, key) in enumerate(
            zip(self._files, self.names, self.ids, strict=True)
        ):
            gist = gist_of(name, replace(self._question, model=""))
            yield BatchRequest(number + 1, key, name, model=model, media=(path,), gist=gist)

    def remaining(self, kept: Mapping[str, CustomId]) -> Iterator[BatchRequest]:
        question = self._question
        for request in (each for each in self.requests() if each.id not in kept):
            # The server tells a clip from a picture by its content.
            prompt: list[Any] = [Image(request.media[0], question.detail), question.prompt]
            try:
                yield replace(request, body=request_body(prompt, self._options))
            except RequestError as error:
                yield replace(request, fault=str(error))

    def name(self, request: BatchRequest) -> str:
        return str(request.custom_id)

    def fault_of(self, reply: HttpReply) -> str | None:
        if error := reply.error:
            if error.param == "guided_json":
                raise StartupError(f"--schema: {error}")
            return str(error)
        is_cut = reply.body["choices"][0]["finish_reason"] == "length"
        return "The answer was cut off. Raise --max-tokens." if is_cut else None


def content_id(path: Path, name: str, question: object) -> str:
    try:
        stamp = path.stat().st_size, path.stat().st_mtime_ns
    except OSError:
        stamp = 0, 0
    return ID_PREFIX + gist_of(name, stamp, question)


def gist_of(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]
