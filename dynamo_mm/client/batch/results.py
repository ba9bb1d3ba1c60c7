"""The output file. It is also the only record of progress, so the two cannot disagree."""

import fcntl
import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from dynamo_mm.client.batch.source import ID_PREFIX, CustomId, Request
from dynamo_mm.client.connection import Reply
from dynamo_mm.errors import StartupError

_LINE_START = f'{{"id": "{ID_PREFIX}'.encode()


class Results:
    """`kept` has the custom_id of each line that an earlier run answered, by the line's id."""

    def __init__(self, path: Path, file: BinaryIO, kept: dict[str, CustomId]) -> None:
        self.kept = kept
        self.answered = len(kept)
        self.failed = 0
        self._path = path
        self._file = file
        self._places: dict[str, tuple[int, int]] = {}  # of each id's line: its length and start
        self._size = file.seek(0)
        for line in file:
            self._note(line, _row(line)["id"])

    def add(self, request: Request, reply: Reply | None, error: tuple[str, str] | None) -> None:
        """`error` is a code and a message."""
        row = {
            "id": request.id,
            "custom_id": request.custom_id,
            "response": reply
            and {"status_code": reply.status, "request_id": reply.request_id, "body": reply.body},
            "error": error and {"code": error[0], "message": error[1], "line": request.number},
        }
        # A lone surrogate becomes the escape that JSON has for it.
        line = (json.dumps(row, ensure_ascii=False) + "\n").encode(errors="backslashreplace")
        self._note(line, request.id)
        with writing(self._path):
            while line:
                line = line[os.write(self._file.fileno(), line) :]
        self.answered += error is None
        self.failed += error is not None

    def row(self, request_id: str) -> Any:
        """As it was written, or None."""
        place = self._places.get(request_id)
        return place and _row(os.pread(self._file.fileno(), *place))

    def _note(self, line: bytes, request_id: str) -> None:
        self._places[request_id] = len(line), self._size
        self._size += len(line)


@contextmanager
def open_results(path: Path, ids: Collection[str], *, shared: bool = False) -> Iterator[Results]:
    """Keeps the answers to `ids`. Drops failures, to be tried again, and a half-written line.

    Answers to other ids are refused, unless the file is `shared`: then they are left in it.
    """
    if path.exists() and not path.is_file():
        raise StartupError(f"the output must be a regular file: {path}")
    with ExitStack() as stack:
        with writing(path):
            file = _lock(stack, path)
            kept, numbers, is_clean = _scan(file, path, ids, shared)
            if not is_clean:
                file = _rewrite(stack, file, path.resolve(), numbers)
        yield Results(path, file, kept)
        with writing(path):
            os.fsync(file.fileno())


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except BlockingIOError:
        raise StartupError(f"another batch is writing {path}") from None
    except OSError as error:
        raise StartupError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def whole_file(path: Path, encoding: str) -> Iterator[TextIO]:
    """A kill leaves the old file or the new one."""
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        with partial.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def _lock(stack: ExitStack, path: Path) -> BinaryIO:
    file = stack.enter_context(path.open("a+b"))
    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return file


def _scan(
    file: BinaryIO, path: Path, ids: Collection[str], shared: bool
) -> tuple[dict[str, CustomId], set[int], bool]:
    """The answers, the numbers of their lines, and whether the file is nothing but those."""
    kept: dict[str, CustomId] = {}
    numbers: set[int] = set()
    number, line = 0, b"\n"
    file.seek(0)
    for number, line in enumerate(file, 1):
        match _row(line):
            case {"id": str(key), "custom_id": custom_id, "error": None} if key in ids:
                if key not in kept:
                    kept[key] = custom_id
                    numbers.add(number)
            case {"id": str(), "error": None} if shared:
                numbers.add(number)
            case {"id": str(), "error": {"line": int()}}:
                pass
            case None if not line.strip() or _is_torn(line):
                pass
            case _:
                raise StartupError(
                    f"{path}, line {number}, is not the result of a line in this input: "
                    "choose another --output, or remove that file"
                )
    return kept, numbers, number == len(numbers) and line.endswith(b"\n")


def _row(line: bytes) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        return None


def _is_torn(line: bytes) -> bool:
    """After a loss of power, a file may end in zeros."""
    start = line[: len(_LINE_START)].rstrip(b"\0")
    return not line.endswith(b"\n") and _LINE_START.startswith(start)


def _rewrite(stack: ExitStack, old: BinaryIO, path: Path, numbers: set[int]) -> BinaryIO:
    """A kill leaves the old file or the new one. Both stay locked."""
    partial = path.with_name(f".{path.name}.partial")
    new = _lock(stack, partial)
    new.truncate(0)
    shutil.copymode(path, partial)
    old.seek(0)
    new.writelines(line.rstrip() + b"\n" for n, line in enumerate(old, 1) if n in numbers)
    new.flush()
    os.fsync(new.fileno())
    partial.replace(path)
    return new
