"""The output file. It is also the only record of progress, so the two cannot disagree."""

import fcntl
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from dynamo_mm.client.connection import HttpReply
from dynamo_mm.errors import StartupError
from dynamo_mm.serving.batch.item import ID_PREFIX, BatchRequest, CustomId, result_row

_LINE_START = f'{{"id": "{ID_PREFIX}'.encode()


class ResultFile:
    """`kept` has the custom_id of each line that an earlier run answered, by the line's id.

    `others` has the same for answers whose lines have since changed, or are another question's.
    """

    def __init__(
        self,
        path: Path,
        stack: ExitStack,
        ids: Collection[str],
        names: Collection[object] | None,
    ) -> None:
        """`names` are the custom_ids that other answers may have. A shared file's have any."""
        self.path = path
        self._stack = stack
        self._is_shared = names is None
        self._places: dict[str, tuple[int, int]] = {}  # of each id's last line: length and start
        self._file = _lock(stack, path)
        answers, numbers, is_clean = _scan(self._file, path, ids, names)
        if is_clean:
            self._index()
        else:
            self._rewrite(lambda number, _: number in numbers)
        self.kept = {key: name for key, name in answers.items() if key in ids}
        self.others = {key: name for key, name in answers.items() if key not in ids}
        self.answered = len(self.kept)
        self.failed = 0

    def forget(self, ids: Collection[str]) -> Path | None:
        """A shared file's rows give way to later ones. An output's go to the file that is given."""
        for key in ids:
            del self.kept[key]
        self.answered = len(self.kept)
        self._places = {key: self._places[key] for key in self.kept}
        if self._is_shared or not (ids or self.others):
            return None
        aside = self.path.with_name(f".{self.path.name}.replaced")
        self._file.seek(0)
        with writing(aside), aside.open("ab") as file:
            shutil.copymode(self.path, aside)
            file.writelines(line for line in self._file if _row(line)["id"] not in self.kept)
            file.flush()
            os.fsync(file.fileno())
        with writing(self.path):
            self._rewrite(lambda _, line: _row(line)["id"] in self.kept)
        return aside

    def add(
        self,
        request: BatchRequest,
        reply: HttpReply | None,
        error: tuple[str, str] | None,
        origin: Mapping[str, Any] | None = None,
    ) -> None:
        """As `result_row`."""
        stated = {"origin": origin} if origin and not error else {}
        self._append(result_row(request, reply, error) | stated)
        self.answered += error is None
        self.failed += error is not None

    def reuse(self, other_id: str, request_id: str) -> None:
        """Keeps one of `others` as the answer to that request."""
        self._append(self.row(other_id) | {"id": request_id})
        self.kept[request_id] = self.others[other_id]

    def row(self, request_id: str) -> Any:
        """As it was written, or None."""
        place = self._places.get(request_id)
        return place and _row(os.pread(self._file.fileno(), *place))

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def _append(self, row: Mapping[str, Any]) -> None:
        # A lone surrogate becomes the escape that JSON has for it.
        line = (json.dumps(row, ensure_ascii=False) + "\n").encode(errors="backslashreplace")
        self._note(line, row["id"])
        with writing(self.path):
            while line:
                line = line[os.write(self._file.fileno(), line) :]

    def _index(self) -> None:
        self._places = {}
        self._size = self._file.seek(0)
        for line in self._file:
            self._note(line, _row(line)["id"])

    def _note(self, line: bytes, request_id: str) -> None:
        self._places[request_id] = len(line), self._size
        self._size += len(line)

    def _rewrite(self, stays: Callable[[int, bytes], bool]) -> None:
        """By each line's number and content. A kill leaves the old file or the new one."""
        old, path = self._file, self.path.resolve()
        partial = path.with_name(f".{path.name}.partial")
        self._file = new = _lock(self._stack, partial)
        new.truncate(0)
        shutil.copymode(path, partial)
        old.seek(0)
        new.writelines(line.rstrip() + b"\n" for n, line in enumerate(old, 1) if stays(n, line))
        new.flush()
        self.sync()
        partial.replace(path)
        self._index()


@contextmanager
def open_results(
    path: Path, ids: Collection[str], names: Collection[object] = (), *, shared: bool = False
) -> Iterator[ResultFile]:
    """Keeps the answers to `ids`. Drops failures, to be tried again, and a half-written line.

    An answer to another id is refused, unless its custom_id is in `names` or the file is `shared`.
    """
    if path.exists() and not path.is_file():
        raise StartupError(f"the output must be a regular file: {path}")
    with ExitStack() as stack:
        with writing(path):
            results = ResultFile(path, stack, ids, None if shared else names)
        yield results
        with writing(path):
            results.sync()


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
    file: BinaryIO, path: Path, ids: Collection[str], names: Collection[object] | None
) -> tuple[dict[str, CustomId], set[int], bool]:
    """The answers, the numbers of their lines, and whether the file is nothing but those."""
    kept: dict[str, CustomId] = {}
    numbers: set[int] = set()
    number, line = 0, b"\n"
    file.seek(0)
    for number, line in enumerate(file, 1):
        match _row(line):
            case {"id": str(key), "custom_id": str() | int() as name, "error": None} if (
                names is None or key in ids or name in names
            ):
                if names is None or key not in kept:
                    kept[key] = name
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
