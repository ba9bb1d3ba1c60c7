"""A file of requests on this machine."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from dynamo_mm.client.batch.source import Source
from dynamo_mm.errors import StartupError
from dynamo_mm.serving.batch.item import BatchRequest, CustomId
from dynamo_mm.serving.batch.lines import REPEATED, Line, line_from, lines_of, parse, placed
from dynamo_mm.serving.batch.order import in_order


class RequestFile(Source):
    unit = "line"

    def __init__(self, path: Path) -> None:
        self._path = path
        self.ids = survey(path)

    def requests(self) -> Iterator[BatchRequest]:
        return map(parse, read_lines(self._path))

    def remaining(self, kept: Mapping[str, CustomId]) -> Iterator[BatchRequest]:
        unseen, places, repeated = dict(kept), [], set()
        left = (line for line in read_lines(self._path) if unseen.pop(line.id, None) is None)
        for place, request in placed(left, kept.values()):
            places.append(place)
            if request.fault == REPEATED:
                repeated.add(place.number)
        with _opened(self._path) as file:
            for place in in_order(places):
                file.seek(place.start)
                request = parse(line_from(place.number, file.read(place.size)))
                yield replace(request, fault=REPEATED) if place.number in repeated else request

    def name(self, request: BatchRequest) -> str:
        return f"line {request.number}"


def read_lines(path: Path) -> Iterator[Line]:
    with _opened(path) as file:
        yield from lines_of(file)


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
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
