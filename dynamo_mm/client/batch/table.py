"""A folder's answers as CSV: a row for each file, and a column for each field."""

import csv
import hashlib
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dynamo_mm.client.batch.folder import Folder
from dynamo_mm.client.batch.results import ResultFile, whole_file, writing
from dynamo_mm.errors import StartupError

# With the wide forms of the four signs, which some spreadsheets take for them.
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?")
_UNANSWERED = "Not answered yet. The same command goes on."


def journal_of(table: Path) -> Path:
    """The hidden file of results from which the table is written, and a run goes on."""
    journal = table.with_name(f".{table.name}.answers")
    if table.suffix.lower() != ".csv":
        raise StartupError("a folder's answers are a table, so --output must end in .csv")
    if table.exists() and not journal.exists():
        raise StartupError(f"{table} is not from a batch: choose another --output, or remove it")
    return journal


def write_table(
    path: Path, folder: Folder, results: ResultFile, schema: dict[str, Any] | None
) -> None:
    stamp = path.with_name(f".{path.name}.digest")
    with writing(path):
        if path.exists() and stamp.exists() and stamp.read_bytes() != _digest(path):
            aside = path.replace(path.with_name(f".{path.name}.replaced"))
            print(f"{path} was edited. That version is now {aside}.", file=sys.stderr)
    # Excel needs the byte-order mark to read UTF-8.
    with whole_file(path, "utf-8-sig") as file:
        csv.writer(file).writerows(map(_cell, row) for row in _rows(folder, results, schema))
    with writing(stamp):
        stamp.write_bytes(_digest(path))


def _digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def _rows(
    folder: Folder, results: ResultFile, schema: dict[str, Any] | None
) -> Iterator[list[Any]]:
    outcomes = [_outcome(results.row(key), schema is not None) for key in folder.ids]
    declared = (schema or {}).get("properties")
    columns = dict.fromkeys(declared if isinstance(declared, dict) else ())
    for fields, _ in outcomes:
        columns |= dict.fromkeys(fields)
    names = list(columns) or ["answer"]
    yield [_apart("file", names), *names, _apart("error", names)]
    for name, (fields, error) in zip(folder.names, outcomes, strict=True):
        yield [name, *map(fields.get, names), error]


def _outcome(result: Any, is_json: bool) -> tuple[dict[str, Any], str]:
    if result is None:
        return {}, _UNANSWERED
    error = result["error"]["message"] if result["error"] else ""
    match result["response"]:
        case {"body": {"choices": [{"message": {"content": str(text)}}]}} if not (
            error and is_json
        ):
            value = json.loads(text) if is_json else text.strip()
            return value if isinstance(value, dict) else {"answer": value}, error
    return {}, error


def _apart(name: str, taken: list[str]) -> str:
    return _apart(f"_{name}", taken) if name in taken else name


def _cell(value: Any) -> str:
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    is_formula = _FORMULA.match(value) and not _NEGATIVE_NUMBER.fullmatch(value)
    return f"'{value}" if is_formula else value
