"""Checks a batch's whole input before any of it runs, and finds the order of its lines."""

from collections.abc import Iterator
from typing import Any, BinaryIO

from dynamo_mm.config.frontend import MB
from dynamo_mm.errors import RequestError
from dynamo_mm.serving.batch.lines import REPEATED, Line, lines_of, placed
from dynamo_mm.serving.batch.order import Place, in_order
from dynamo_mm.serving.body import check_values

MOST_LINES = 250_000
LONGEST_LINE_MB = 128
_MOST_FAULTS = 100

BatchFault = dict[str, Any]


def fault(code: str, message: str, line: int | None = None) -> BatchFault:
    return {"code": code, "message": message, "line": line, "param": None}


def survey(file: BinaryIO, endpoint: str) -> tuple[list[Place], list[BatchFault]]:
    """Slow. With any fault, nothing may run."""
    places, faults = list[Place](), list[BatchFault]()
    for place, request in placed(_within_limits(file, faults), route=endpoint):
        places.append(place)
        if request.fault:
            code = "duplicate_custom_id" if request.fault == REPEATED else "invalid_json_line"
            faults.append(fault(code, request.fault, place.number))
        elif request.route != endpoint:
            faults.append(fault("invalid_url", f"url must be {endpoint}", place.number))
    if not (places or faults):
        faults.append(fault("empty_file", "the file holds no request"))
    return list(in_order(places)), faults


def _within_limits(file: BinaryIO, faults: list[BatchFault]) -> Iterator[Line]:
    """The supervisor parses these, so none may take much of its memory."""
    for count, line in enumerate(lines_of(file, LONGEST_LINE_MB * MB)):
        try:
            if count == MOST_LINES:
                raise RequestError(f"a batch has at most {MOST_LINES:,} requests")
            if line.size >= LONGEST_LINE_MB * MB:
                raise RequestError(f"the line is over {LONGEST_LINE_MB} MB; give media by file_id")
            check_values(line.text.encode(errors="surrogateescape"))
        except RequestError as error:
            faults.append(fault("limit_exceeded", str(error), line.number))
            return
        yield line
        if len(faults) >= _MOST_FAULTS:
            return
