"""Text for a terminal."""

import re
from collections.abc import Sequence

# A terminal would obey these, and a picture can make a model write them.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_LONGEST_LINE = 200


def printable(text: str) -> str:
    return _CONTROLS.sub("", text)


def one_line(text: object) -> str:
    """A server's words, cut short."""
    shown = "".join(c if c.isprintable() else " " for c in str(text)[:_LONGEST_LINE])
    return " ".join(shown.split())


def columns(rows: Sequence[Sequence[str]], names: int) -> str:
    """That many columns hold names, and the rest numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < names else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    )
