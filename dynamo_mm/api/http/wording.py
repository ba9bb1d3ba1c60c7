"""Writes JSON in slices, so that a large reply takes turns with everything else on the loop.

A thread would not do, because the encoder keeps the interpreter's lock until it has finished.
"""

import json
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from dynamo_mm.offload import take_turn

# Its parts may be made only as they are written.
Text: TypeAlias = str | Iterable["Text"]

_SLICE_CHARACTERS = 64 * 1024
_SLICE_SECONDS = 0.005
_NUMBERS_AT_ONCE = 4096


def _listed(values: Any) -> list[Any]:
    return values.tolist() if isinstance(values, np.ndarray) else list(values)


dumps = json.JSONEncoder(separators=(",", ":"), check_circular=False, default=_listed).encode


def json_text(value: Any) -> Iterator[str]:
    """The same as `dumps`, in short pieces.

    A long list of small values is best given as an iterator. It is then never in memory whole,
    where collecting and freeing it would hold the loop too.
    """
    if isinstance(value, str) and len(value) > _SLICE_CHARACTERS:
        yield '"'
        yield from (dumps(part)[1:-1] for part in _cut(value, _SLICE_CHARACTERS))
        yield '"'
    elif isinstance(value, str | int | float | None):
        yield dumps(value)
    elif isinstance(value, dict):
        yield "{"
        for number, (name, item) in enumerate(value.items()):
            yield f"{',' if number else ''}{dumps(str(name))}:"
            yield from json_text(item)
        yield "}"
    else:
        yield "["
        for number, pieces in enumerate(_items(value)):
            yield "," if number else ""
            yield from pieces
        yield "]"


def _items(values: Any) -> Iterator[Iterable[str]]:
    if isinstance(values, np.ndarray):
        return ([dumps(part)[1:-1]] for part in _cut(values, _NUMBERS_AT_ONCE))
    if isinstance(values, list | tuple):
        return map(json_text, values)
    return ([dumps(value)] for value in values)


def _cut(whole: Any, size: int) -> Iterator[Any]:
    return (whole[start : start + size] for start in range(0, len(whole), size))


def named_event(fields: Mapping[str, Any]) -> str:
    return f"event: {fields['type']}\ndata: {dumps(fields)}\n\n"


def long_event(fields: dict[str, Any], name: str = "") -> Text:
    """The fields must not change until it has been written."""
    return f"event: {name}\ndata: " if name else "data: ", json_text(fields), "\n\n"


def _pieces(text: Text | bytes) -> Iterator[str]:
    """Bytes must be ASCII, as `dumps` writes."""
    if isinstance(text, bytes):
        yield from (part.decode() for part in _cut(text, _SLICE_CHARACTERS))
    elif isinstance(text, str):
        yield from _cut(text, _SLICE_CHARACTERS)
    else:
        for part in text:
            if isinstance(part, str) and len(part) <= _SLICE_CHARACTERS:
                yield part
            else:
                yield from _pieces(part)


async def in_slices(text: Text | bytes, write: Callable[[bytes], Awaitable[None]]) -> bytes:
    """Writes every slice but the last, which it returns. A short text is only one."""
    pieces = _pieces(text)
    while True:
        data, is_last = _next_slice(pieces)
        if is_last:
            return data
        await write(data)
        await take_turn()


async def joined(text: Text) -> bytes:
    whole = bytearray()

    async def keep(data: bytes) -> None:
        whole.extend(data)

    await keep(await in_slices(text, keep))
    return bytes(whole)


async def each_joined(texts: Iterable[Text]) -> list[str]:
    return [text if isinstance(text, str) else (await joined(text)).decode() for text in texts]


def _next_slice(pieces: Iterator[str]) -> tuple[bytes, bool]:
    taken, size, until = [], 0, time.perf_counter() + _SLICE_SECONDS
    for piece in pieces:
        taken.append(piece)
        size += len(piece)
        if size >= _SLICE_CHARACTERS or time.perf_counter() > until:
            return "".join(taken).encode(), False
    return "".join(taken).encode(), True
