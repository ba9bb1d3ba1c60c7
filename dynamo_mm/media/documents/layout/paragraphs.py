"""Gathers lines into paragraphs, and tells headings, items, captions, notes and code."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise

from dynamo_mm.media.documents.layout.lexicon import Lexicon
from dynamo_mm.media.documents.layout.lines import BULLET, LABEL
from dynamo_mm.media.documents.layout.sheet import (
    RIGHT_TO_LEFT,
    UNSPACED,
    Rect,
    TextLine,
    Zone,
    around,
)

CAPTION = re.compile(
    r"(?i:fig(?:ure|ura)?|tab(?:le|la|elle|leau|ela)?|chart|exhibit|listing|algorithm|scheme|abb(?:ildung)?"
    r"|рис(?:унок)?|таблица|图|図|表)\.? ?(?:[A-Z]?[.-]?\d+(?:[.-]\d+)*[a-z]?|[IVX]+)"
    r"(?: ?[:|\u2013\u2014]|\.(?!\d)|$| (?=[A-Z\u3400-\u9fff-]))"
)
LEADER = re.compile(r"(?: ?[.·…]){5,} ?")
_ITEM = re.compile(rf"(?:({BULLET})\s*|({LABEL})\s+)(?=\S)")
_SECTION = re.compile(r"(?:\d{1,2}|[A-Z](?=\.\d))((?:\.\d{1,2})*)\.?\s+\w")
_STOP = ".:!?。"
# By how much larger than the body a heading of each level is. The next level is only bold.
_HEADING_SIZES = (1.6, 1.3, 1.12)


class Paragraphs:
    """`lines` are all that are known of the document, and give its usual type and spacing."""

    def __init__(self, lines: Sequence[TextLine], lexicon: Lexicon) -> None:
        self._lexicon = lexicon
        sizes: Counter[float] = Counter()
        for line in lines:
            sizes[line.size] += len(line.text) * (1 + 9 * (line.is_prose and not line.is_fixed))
        self.size = max(sizes, key=sizes.__getitem__, default=10)
        self._is_typed = sum(each.is_fixed for each in lines) > 0.9 * len(lines)
        self._is_bold = sum(each.is_bold for each in lines) > 0.7 * len(lines)
        pitches: dict[float, Counter[float]] = defaultdict(Counter)
        for one, other in pairwise(lines):
            pitch = round((other.base - one.base) / one.size, 1)
            if (
                round(one.size) == round(other.size)
                and one.is_prose
                and one.text[-1] not in _STOP
                and 0.8 < pitch < 2.7
            ):
                pitches[round(one.size)][pitch] += 1
        self._pitches = {size: each.most_common(1)[0][0] for size, each in pitches.items()}

    def find(self, lines: Sequence[TextLine], bars: Sequence[Rect], page: Rect) -> list[Zone]:
        groups: list[list[TextLine]] = []
        for line in sorted(lines, key=lambda each: each.base):
            if len(LEADER.sub("", line.text)) == 0:
                continue
            above = [group for group in groups if self._is_below(group, line)]
            group = max(
                above,
                key=lambda each: (each[-1].last + 1 == line.first, each[-1].base),
                default=None,
            )
            if group and self._goes_on(group, line):
                group.append(line)
            else:
                groups.append([line])
        return [self._zone(group, bars, page) for group in groups]

    def _is_code(self, line: TextLine) -> bool:
        return line.is_fixed and not (self._is_typed or line.text[0] == "•")

    def _is_below(self, group: list[TextLine], line: TextLine) -> bool:
        last = group[-1]
        if not 0.4 * line.size < line.base - last.base < 4 * line.size:
            return False
        slack = 30 * line.size * (self._is_code(line) and last.last + 1 == line.first)
        return last.box.across(line.box) > -slack and not (line.is_turned or last.is_turned)

    def _goes_on(self, group: list[TextLine], line: TextLine) -> bool:
        last, size = group[-1], line.size
        pitch = (line.base - last.base) / size
        if self._is_code(line) and all(map(self._is_code, group)):
            return pitch < 2.8
        is_ended = last.text[-1] in _STOP
        may_go_on = line.text[0].islower() or (
            UNSPACED.match(line.text) and last.box.right >= line.box.right - size
        )
        is_mid_sentence = not is_ended and may_go_on and last.words > 2
        usual = self._pitches.get(round(last.size), 1.25)
        if group[1:]:
            usual = min(usual + 0.4, max((last.base - group[-2].base) / size, usual - 0.2))
        if pitch > usual + (0.7 if is_mid_sentence else 0.25) or abs(last.size / size - 1) > 0.09:
            return False

        box = around(each.box for each in (*group, line))
        room, indent = box.right - last.box.right, line.box.left - last.box.left
        if RIGHT_TO_LEFT.search(line.text):
            room, indent = last.box.left - box.left, last.box.right - line.box.right
        is_centred = abs(last.box.x - line.box.x) < 0.2 * size and abs(indent) > 0.3 * size
        # The next word would have fitted.
        is_short = room > (len(line.text.split()[0]) * 0.6 + 1) * size and not is_centred
        is_apart = is_ended or is_short or abs(indent) > size
        if _opens(line, group[0], is_apart) or LEADER.search(last.text):
            return False
        if is_mid_sentence:
            return True
        is_restyled = last.is_bold != line.is_bold and (line.is_bold or not last.is_prose)
        if is_short or is_restyled or (self._is_code(line) and is_ended and indent > size):
            return False
        if is_centred or abs(indent) < 0.6 * size:
            return True
        # A first line is set in or out. Elsewhere, a change of margin starts a paragraph.
        is_full = room < size
        return not is_ended and is_full and indent < 0 if group[1:] else is_full or not is_ended

    def _zone(self, lines: list[TextLine], bars: Sequence[Rect], page: Rect) -> Zone:
        zone = Zone("paragraph", around(each.box for each in lines), lines)
        first = lines[0]
        if self._is_code(first) and sum(map(self._is_code, lines)) > len(lines) / 2:
            zone.kind, zone.text = "code", _as_typed(lines, zone.box.left)
            return zone
        zone.text = text = LEADER.sub(" … ", self._lexicon.of(lines, bars)).strip()
        if CAPTION.match(text):
            zone.kind = "caption"
        elif level := self._heading_level(lines, text):
            zone.kind, zone.level = "heading", level
        elif (
            first.size < 0.95 * self.size and zone.box.top > 0.7 * page.bottom and _is_noted(first)
        ):
            zone.kind = "footnote"
        elif item := _ITEM.match(text):
            is_counted = re.fullmatch(r"\d+[.)]", item[2] or "")
            zone.kind, zone.marker = "list_item", item[2] if is_counted else "-"
            zone.text = text[item.end() :] if is_counted or item[1] else text
        return zone

    def _heading_level(self, lines: list[TextLine], text: str) -> int:
        first = lines[0]
        is_wordy = sum(map(str.isalpha, text)) > max(1, len(text) / 3) and not first.is_turned
        if not is_wordy or "…" in text or re.match(BULLET, text) or text[-1] in ",;":
            return 0
        level = 1 + sum(first.size < ratio * self.size for ratio in _HEADING_SIZES)
        if level > 1 and text[-1] == "." and first.is_prose:
            return 0
        if level <= len(_HEADING_SIZES):
            return level if len(text) <= 200 and len(lines) <= 4 else 0
        section = _SECTION.match(text)
        is_italic = all(each.font.is_italic for each in first.glyphs if each.text.isalpha())
        is_marked = (
            (all(each.is_bold for each in lines) and not self._is_bold)
            or (section and section[1] and (is_italic or first.size > 1.04 * self.size))
            or (text.isupper() and first.words and len(text) > 7)
        )
        is_short = len(text) <= 120 and len(lines) <= 2
        return level if is_marked and is_short and first.size >= 0.85 * self.size else 0


def _opens(line: TextLine, first: TextLine, is_apart: bool) -> bool:
    """Whether it begins an item, a note or a caption, after a paragraph that `first` began."""
    if item := _ITEM.match(line.text):
        is_in_list = _ITEM.match(first.text) and line.box.left < first.box.left + line.size
        return is_apart or bool(is_in_list) or (item[1] or "\u2013") not in "\u2013\u2014"
    return is_apart and bool(CAPTION.match(line.text) or (_is_noted(line) and _is_noted(first)))


def _is_noted(line: TextLine) -> bool:
    mark = line.glyphs[0]
    return mark.text in "*†‡\u2217" or (mark.size < 0.9 * line.size and mark.base < line.base)


def _as_typed(lines: list[TextLine], left: float) -> str:
    """With its indents, its columns and its empty lines."""
    widths = sorted(glyph.box.width / len(glyph.text) for line in lines for glyph in line.glyphs)
    step, text = max(widths[len(widths) // 2], 1), ""
    for before, line in zip([lines[0], *lines], lines, strict=False):
        text += "\n" * (1 + (line.base - before.base > 1.9 * line.size))
        text += " " * round((line.box.left - left) / step) + line.glyphs[0].text
        for one, glyph in pairwise(line.glyphs):
            spaces = round((glyph.box.left - one.box.right) / step)
            text += " " * max(spaces, glyph.is_spaced) + glyph.text
    return text[1:]


def rank_headings(zones: Sequence[Zone]) -> None:
    """Numbers tell the levels better than sizes do, also of other headings in the same type."""
    headings = {e: _SECTION.match(e.text) for e in zones if e.kind == "heading"}
    levels: dict[tuple[float, bool], int] = {}
    for zone, section in headings.items():
        if section and (section[1] or zone.level > 1):
            zone.level = min(section[1].count(".") + 2, 6)
            levels.setdefault((zone.lines[0].size, zone.lines[0].is_bold), zone.level)
    for zone, section in headings.items():
        if not section and zone.level <= len(_HEADING_SIZES):
            zone.level = levels.get((zone.lines[0].size, zone.lines[0].is_bold), zone.level)


def nest_items(zones: Sequence[Zone]) -> None:
    """`zones` are in reading order."""
    lefts: list[float] = []
    for before, zone in pairwise([None, *zones]):
        assert zone
        if zone.kind != "list_item":
            continue
        if not before or before.kind != "list_item" or zone.box.top < before.box.top:
            lefts = []
        first = zone.lines[0]
        lefts = [
            *(left for left in lefts if left < first.box.left - 0.8 * first.size),
            first.box.left,
        ]
        zone.level = len(lefts) - 1
