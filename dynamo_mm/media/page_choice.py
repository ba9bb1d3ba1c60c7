"""Which pages a request wants, and how finely drawn."""

import re
from dataclasses import dataclass
from typing import Any, Self

from dynamo_mm.errors import RequestError

_RANGE = re.compile(r"\s*(\d{1,9})\s*(?:([-\u2013])\s*(\d{1,9})?\s*)?")
_LEAST_DPI, _MOST_DPI = 10, 1200
_MOST_CHARACTERS = 65_536


@dataclass(frozen=True)
class PageChoice:
    ranges: tuple[tuple[int, int | None], ...] = ()  # first and last, from 1; empty for all
    dpi: float | None = None

    @classmethod
    def read(cls, pages: Any, dpi: Any, prefix: str) -> Self:
        """`prefix` goes before the two names in a message."""
        if dpi is not None and not (type(dpi) in (int, float) and _LEAST_DPI <= dpi <= _MOST_DPI):
            name = f"{prefix}dpi"
            raise RequestError(f"{name} must be from {_LEAST_DPI} to {_MOST_DPI}.", param=name)
        return cls(() if pages is None else _ranges(pages, f"{prefix}pages"), dpi)

    def indexes(self, count: int) -> list[int]:
        """In the order given. As on a printer, a range may run past the end."""
        chosen: dict[int, None] = {}
        for first, last in self.ranges or [(1, None)]:
            if first > count:
                raise RequestError(f"There is no page {first}: the document has {count}.")
            if len(chosen) < count:
                chosen |= dict.fromkeys(range(first - 1, min(last or count, count)))
        return list(chosen)


def _ranges(pages: Any, name: str) -> tuple[tuple[int, int | None], ...]:
    text = ",".join(map(str, pages)) if isinstance(pages, list | tuple | range) else str(pages)
    ranges = []
    for piece in text.split(",") if len(text) <= _MOST_CHARACTERS else [""]:
        found = _RANGE.fullmatch(piece)
        first = int(found[1]) if found else 0
        last = first if not (found and found[2]) else int(found[3]) if found[3] else None
        if first < 1 or (last is not None and last < first):
            raise RequestError(
                f"{name} must be numbers from 1 and ranges, as in 1-3,7,10-.", param=name
            )
        ranges.append((first, last))
    return tuple(ranges)
