"""Writes a conversion's files, and never over anything that it did not write itself."""

import fcntl
import hashlib
import json
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Self, get_args

from tqdm import tqdm

from dynamo_mm.client.batch.results import whole_file, writing
from dynamo_mm.errors import StartupError
from dynamo_mm.media.documents.blocks import Ocr
from dynamo_mm.media.documents.chunks import CHUNK_CHARACTERS, LEAST_CHUNK_CHARACTERS, to_chunks
from dynamo_mm.media.documents.outputs import Format, Pages, Rendering, page_records
from dynamo_mm.media.page_choice import PageChoice
from dynamo_mm.serving.documents.conversion import chosen_ocr

SUFFIXES: dict[Format, str] = {"markdown": ".md", "json": ".json", "chunks": ".jsonl"}
FIGURES = ".figures"  # the suffix of their folder


@dataclass(frozen=True)
class ConvertOptions:
    format: Format
    ocr: Ocr
    chunk_size: int
    prompt: str | None
    choice: PageChoice

    @classmethod
    def read(
        cls,
        output: Path,
        format: Format | None,
        ocr: Ocr | None,
        chunk_size: int | None,
        prompt: str | None,
        choice: PageChoice,
    ) -> Self:
        for name, value, kind in (("format", format, Format), ("ocr", ocr, Ocr)):
            if value not in (None, *get_args(kind)):
                raise StartupError(f"{name} must be one of {', '.join(get_args(kind))}")
        if (
            size := CHUNK_CHARACTERS if chunk_size is None else chunk_size
        ) < LEAST_CHUNK_CHARACTERS:
            raise StartupError(f"a chunk's size must be at least {LEAST_CHUNK_CHARACTERS}")
        suffix = "" if output.is_dir() else output.suffix.lower()
        implied = (name for name, own in SUFFIXES.items() if own == suffix)
        format = format or next(implied, None) or "markdown"
        return cls(format, chosen_ocr(ocr, prompt), size, prompt, choice)


class Outputs:
    """A hidden file records what was written. By that, a user's edits can be told from ours."""

    def __init__(self, record: Path, options: ConvertOptions) -> None:
        self._path, self._options = record, options
        self._written: dict[str, dict[str, Any]] = {}  # by the output's name
        with writing(record):
            record.parent.mkdir(parents=True, exist_ok=True)
            self._file = record.open("a+b", buffering=0)
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                self._file.close()
                raise
            for line in record.read_bytes().splitlines():
                with suppress(ValueError, KeyError, TypeError):  # a kill may have torn it
                    entry = json.loads(line)
                    self._written[entry["name"]] = entry

    def close(self) -> None:
        if not self._written:
            self._path.unlink(missing_ok=True)
        self._file.close()

    def name(self, output: Path) -> str:
        return str(output.relative_to(self._path.parent))

    def finished_pages(self, output: Path, question: str) -> int | None:
        """If that same question was answered in full, and its files are still there."""
        entry = self._written.get(self.name(output), {})
        files = [output.parent / name for name in entry.get("figures", ())]
        if entry.get("question") != question or not all(map(Path.exists, files)):
            return None
        if (found := file_digest(output)) and found != entry["digest"]:
            _say_edited(output)
        return entry["pages"] if found else None

    def write(self, source: Path, output: Path, pages: Pages, question: str | None) -> None:
        """Slow. With a `question`, there is no need to ask that again."""
        rendering = Rendering(output.stem + FIGURES)
        text = self._text(source, pages, rendering)
        figures = {} if self._options.format == "chunks" else rendering.figures(pages.values())
        digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
        name = self.name(output)
        ours = self._written.get(name, {}).get("digest")
        with writing(output):
            output.parent.mkdir(parents=True, exist_ok=True)
            for figure, content in figures.items():
                _write_new(output.parent / figure, content)
            found = file_digest(output)
            if found not in (None, digest) and ours == digest:
                _say_edited(output)
            elif found != digest:
                if found not in (None, ours):
                    _set_aside(output)
                with whole_file(output, "utf-8") as file:
                    file.write(text)
            entry = {"name": name, "digest": digest, "question": question, "pages": len(pages)}
            if (whole := {**entry, "figures": list(figures)}) != self._written.get(name):
                self._written[name] = whole
                self._file.write(f"\n{json.dumps(whole)}".encode())

    def _text(self, source: Path, pages: Pages, rendering: Rendering) -> str:
        dumps = partial(json.dumps, ensure_ascii=False)
        if self._options.format == "markdown":
            return rendering.markdown(pages)
        if self._options.format == "chunks":
            chunks = to_chunks((page.blocks for page in pages.values()), self._options.chunk_size)
            return "".join(f"{dumps({'file': str(source), **each})}\n" for each in chunks)
        lists = page_records(pages), rendering.blocks(pages)
        about, blocks = (",\n".join(map(dumps, each)) for each in lists)  # one on each line
        name = dumps(str(source))
        return f'{{"file": {name}, "pages": [\n{about}\n], "blocks": [\n{blocks}\n]}}\n'


def file_digest(path: Path) -> str | None:
    """None if it is missing or empty."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() if file.peek(1) else None
    return None


def _write_new(path: Path, content: bytes) -> None:
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        unfinished = path.with_name(f".{path.name}.partial")
        unfinished.write_bytes(content)
        unfinished.replace(path)


def _set_aside(output: Path) -> None:
    names = (output.with_name(f"{output.name}.bak{n if n > 1 else ''}") for n in count(1))
    aside = output.rename(next(name for name in names if not os.path.lexists(name)))
    say(f"{output} was edited or written by something else, and is now {aside}.")


def _say_edited(output: Path) -> None:
    say(f"Keeping the edits in {output}. Remove it to have it written again.")


def say(text: str) -> None:
    tqdm.write(text if text.isprintable() else ascii(text), file=sys.stderr)
