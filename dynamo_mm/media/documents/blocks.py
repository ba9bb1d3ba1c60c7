"""What a document says, as blocks in reading order. Every reader makes them, for every format."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Kind = Literal[
    "heading",
    "paragraph",
    "list_item",
    "table",
    "formula",
    "code",
    "figure",
    "caption",
    "footnote",
    "page_header",
    "page_footer",
    "markdown",  # a whole page, as written by a model that gives no places
]
# "fallback" is the text layer, in the place of what the model failed on or was not allowed to read.
ReadBy = Literal["text", "model", "fallback"]
Ocr = Literal["auto", "always", "never"]
# Left, top, right and bottom, from 0 to 1, from the top left of the page as a viewer shows it.
Box = tuple[float, float, float, float]


@dataclass(frozen=True)
class Block:
    kind: Kind
    page: int  # from 1
    box: Box | None  # None where the file or the model gives no places
    read_by: ReadBy
    # Plain and not escaped, with `$...$` around inline formulas. A formula's is bare LaTeX.
    text: str = ""
    level: int = 0  # a heading's, from 1, or how many lists lie around a list item's own
    marker: str = ""  # a list item's, as Markdown has it: "-", "3.", "3)" or "- [x]"
    rows: tuple[tuple[str, ...], ...] = ()  # a table's, head first. A span's text is repeated
    language: str = ""  # of code
    markup: str = ""  # the text as Markdown, where a file gives it links or emphasis
    image: bytes = b""  # a figure's picture, as a file's content. Drawn from its box if empty


class ReadPage(NamedTuple):
    blocks: list[Block]
    fault: str | None = None  # something is missing, and the blocks are what could be had
    note: str | None = None  # why it fell back to the text layer


def turned(box: Box, degrees: int) -> Box:
    """Where a box comes to lie when its page is turned anticlockwise."""
    for _ in range(degrees // 90 % 4):
        left, top, right, bottom = box
        box = top, round(1 - right, 4), bottom, round(1 - left, 4)
    return box
