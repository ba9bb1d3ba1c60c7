"""What lies on a page. Lengths are points from the top left, with the text upright."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from dynamo_mm.media.documents.blocks import Kind

UNKNOWN = "\ufffd"  # stands for a glyph whose meaning the file does not give
RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc]")
UNSPACED = re.compile("[\u0e00-\u0eff\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")
_WORD = re.compile(r"[^\W\d_]{2,}")


class Rect(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @property
    def width(self) -> float:
        return self.right - self.left

    @property
    def height(self) -> float:
        return self.bottom - self.top

    @property
    def area(self) -> float:
        return self.width * self.height

    @property
    def x(self) -> float:
        return (self.left + self.right) / 2

    @property
    def y(self) -> float:
        return (self.top + self.bottom) / 2

    def across(self, other: "Rect") -> float:
        """The width that they share, or less than 0 by the gap between them."""
        return min(self.right, other.right) - max(self.left, other.left)

    def down(self, other: "Rect") -> float:
        """The same for heights."""
        return min(self.bottom, other.bottom) - max(self.top, other.top)

    def near(self, other: "Rect", across: float, down: float) -> bool:
        return self.down(other) >= -down and self.across(other) >= -across

    def holds(self, other: "Rect") -> bool:
        """Its middle, that is."""
        return self.top <= other.y <= self.bottom and self.left <= other.x <= self.right

    def grown(self, by: float) -> "Rect":
        return Rect(self.left - by, self.top - by, self.right + by, self.bottom + by)


def around(boxes: Iterable[Rect]) -> Rect:
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return Rect(min(lefts), min(tops), max(rights), max(bottoms))


def clusters(boxes: Iterable[Rect], reach: float) -> list[tuple[Rect, list[Rect]]]:
    """Boxes that lie within reach of each other, with the box around them."""
    found: list[tuple[Rect, list[Rect]]] = []
    for box in boxes:
        whole, members = box, [box]
        while near := [n for n, (other, _) in enumerate(found) if other.near(whole, reach, reach)]:
            for other, more in map(found.pop, reversed(near)):
                more += members
                whole, members = around((whole, other)), more
        found.append((whole, members))
    return found


class Font(NamedTuple):
    name: str
    is_bold: bool
    is_italic: bool
    is_fixed: bool
    is_math: bool
    is_tall: bool  # TeX's large operators and brackets


@dataclass(slots=True)
class Glyph:
    text: str
    box: Rect
    base: float
    size: float
    font: Font
    is_spaced: bool  # from the one before
    is_turned: bool = False  # unlike most of its page


class TextLine:
    """Glyphs with no wide gap between them: a line of a column, or of a table's cell."""

    def __init__(self, glyphs: list[Glyph], first: int, last: int) -> None:
        self.glyphs = glyphs
        self.first, self.last = first, last  # its turns in the order in which the file draws
        self.box = around(each.box for each in glyphs)
        self.text = "".join(" " * each.is_spaced + each.text for each in glyphs).strip()
        sizes = Counter(round(each.size, 1) for each in glyphs)
        self.size = max(size for size, n in sizes.items() if 3 * n >= max(sizes.values()))
        self.base = next(each.base for each in glyphs if round(each.size, 1) == self.size)
        lead = glyphs[0]
        if 1.1 < lead.size / self.size < 1.7 and lead.base != self.base and not lead.font.is_tall:
            self.size, self.base = round(lead.size, 1), lead.base  # the rest is its script
        own = [e for e in glyphs if e.text.isalnum() and e.size > 0.85 * self.size]
        fonts = [each.font for each in own if not each.font.is_math]
        self.is_bold = sum(font.is_bold for font in fonts) > 0.9 * len(fonts)
        fonts = fonts or [each.font for each in glyphs]
        self.is_fixed = sum(font.is_fixed for font in fonts) > 0.9 * len(fonts)
        self.is_turned = glyphs[0].is_turned
        self.words = len(_WORD.findall(self.text)) + len(UNSPACED.findall(self.text)) // 2

    @property
    def is_prose(self) -> bool:
        return self.words >= 6


@dataclass
class Sheet:
    box: Rect
    turn: int  # that set it upright, in degrees anticlockwise
    glyphs: list[Glyph] = field(default_factory=list)
    hidden: list[Glyph] = field(default_factory=list)
    rules: list[Rect] = field(default_factory=list)  # level and upright lines
    panels: list[Rect] = field(default_factory=list)  # filled rectangles
    shapes: list[Rect] = field(default_factory=list)  # any other drawing
    pictures: list[Rect] = field(default_factory=list)


@dataclass(eq=False)
class Zone:
    """A block in the making."""

    kind: Kind
    box: Rect
    lines: list[TextLine]
    text: str = ""
    level: int = 0
    marker: str = ""
    rows: tuple[tuple[str, ...], ...] = ()
    is_doubtful: bool = False  # so a model should read it
