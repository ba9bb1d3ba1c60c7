"""From glyphs to lines."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, groupby, pairwise

from dynamo_mm.media.documents.layout.sheet import RIGHT_TO_LEFT, Glyph, Rect, Sheet, TextLine

BULLET = r"[·•●○◦▪▫■□◆◇❖‣▸►▶➢➤✓✔・\u2043\u2219\ufffd]|[-*\u2013\u2014\u2217](?=\s|$)"
LABEL = r"\d{1,3}[.)]|\(\w{1,3}\)|\[[\w+]{1,8}\]|[a-z][.)]|[A-Z]\)|[ivx]{1,4}[.)]"
_OPENER = re.compile(rf"{BULLET}|{LABEL}|[A-Z]?[\d.]{{1,8}}|[A-Z]\.?|[IVX]+\.")
_MOST_DOTS = 200
# In font sizes.
_SPACE, _GAP, _WIDE_GAP = 0.17, 0.8, 3
# TeX draws a letter's accent as a glyph of its own, before the letter.
_ACCENTS = {
    accent: unicodedata.normalize("NFKD", accent)[1]
    for accent in "\xb4\u02dc\xaf\u02d8\u02d9\xa8\u02da\u02dd\xb8"
} | {"`": "\u0300", "\u02c6": "\u0302", "\u02c7": "\u030c", "\u20d7": "\u20d7"}


def find_lines(glyphs: Sequence[Glyph], sheet: Sheet) -> list[TextLine]:
    """In the order in which the file draws them. Each wide gap and upright rule ends one."""
    walls = sorted((each for each in sheet.rules if each.height > max(each.width, 5)), key=_middle)
    groups: list[list[Glyph]] = []
    lead, left, right = None, 0.0, 0.0  # the glyph that sets the base line, and the line's ends
    for glyph in glyphs:
        box = glyph.box
        if lead and _goes_on(groups[-1], lead, glyph, max(box.left - right, left - box.right)):
            last = groups[-1][-1]
            start, end = (bisect_left(walls, x, key=_middle) for x in (last.box.x, box.x))
            is_in_word = not glyph.is_spaced and abs(box.left - last.box.right) < 0.05 * glyph.size
            if is_in_word or not any(wall.top < box.y < wall.bottom for wall in walls[start:end]):
                glyph.is_spaced |= not glyph.is_turned and box.left - right > _SPACE * lead.size
                _append(groups[-1], glyph)
                left, right = min(left, box.left), max(right, box.right)
                lead = glyph if glyph.size > 1.1 * lead.size or lead.font.is_tall else lead
                continue
        groups.append([glyph])
        lead, left, right = glyph, box.left, box.right
    lines = (TextLine(group, number, number) for number, group in enumerate(groups))
    # A shadow, or boldness made by drawing twice.
    once = {(each.text, round(each.box.x / 3), round(each.base / 3)): each for each in lines}
    dots = [
        e for e in sheet.shapes + sheet.panels if 2 < e.width < 8 and abs(e.width - e.height) < 0.5
    ]
    whole = _raise_capitals(_unstretched(list(once.values())))
    return [_with_bullet(each, dots[:_MOST_DOTS]) for each in whole]


def _unstretched(lines: list[TextLine]) -> list[TextLine]:
    """A justified line may have any gaps, but it ends where its neighbour does."""
    rows = [list(row) for _, row in groupby(lines, lambda each: round(each.base))]
    for number, row in enumerate(rows):
        left, right = row[0].box.left, row[-1].box.right
        if all(each.words for each in row) and any(
            not other[1:]
            and other[0].words > 3
            and other[0].size == row[0].size
            and abs(other[0].box.right - right) < 0.5
            and abs(other[0].box.left - left) < 0.5
            and abs(other[0].base - row[0].base) < 1.6 * row[0].size
            for other in rows[max(number - 1, 0) : number + 2]
        ):
            row[:] = [joined(row)]
    return list(chain(*rows))


def _with_bullet(line: TextLine, dots: list[Rect]) -> TextLine:
    """Browsers draw theirs as shapes."""
    box = line.box
    for dot in dots:
        if (
            box.top < dot.top < dot.bottom < box.bottom
            and 0 < box.left - dot.right < 1.3 * line.size
            and dot.width < line.size / 2
        ):
            first = line.glyphs[0]
            bullet, first.is_spaced = replace(first, text="•", box=dot), True
            return TextLine([bullet, *line.glyphs], line.first, line.last)
    return line


def _middle(box: Rect) -> float:
    return box.x


def _goes_on(group: list[Glyph], lead: Glyph, glyph: Glyph, gap: float) -> bool:
    last, size = group[-1], max(lead.size, glyph.size)
    if glyph.is_turned or last.is_turned:
        return glyph.is_turned == last.is_turned and glyph.box.near(last.box, size, size)
    if len(group) == 1 and lead.size > 1.9 * glyph.size and glyph.base < lead.base - glyph.size:
        return False  # a dropped capital
    is_math = glyph.font.is_math or last.font.is_math or glyph.size < 0.85 * size
    rise = (0.85 if is_math and gap > -2 * size else 0.5) * size
    return abs(glyph.base - lead.base) < rise and gap < (_GAP + 0.3 * last.font.is_fixed) * size


def _append(group: list[Glyph], glyph: Glyph) -> None:
    last = group[-1]
    if last.box.across(glyph.box) > 0.5 * min(last.box.width, glyph.box.width):
        accent, letter = (last, glyph) if last.text in _ACCENTS else (glyph, last)
        if accent.text in _ACCENTS and letter.text.isalpha():
            marked = letter.text.replace("\u0131", "i") + _ACCENTS[accent.text]
            letter.text = marked if letter.font.is_math else unicodedata.normalize("NFC", marked)
            letter.is_spaced, group[-1] = last.is_spaced, letter
            return
    group.append(glyph)


def rows_of(lines: Iterable[TextLine]) -> list[list[TextLine]]:
    """Those that lie side by side, from the top and from the left."""
    rows: list[list[TextLine]] = []
    for line in sorted(lines, key=lambda each: each.base):
        if rows and line.base - rows[-1][0].base < 0.45 * min(line.size, rows[-1][0].size):
            rows[-1].append(line)
        else:
            rows.append([line])
    return [sorted(row, key=lambda each: each.box.left) for row in rows]


def joined(lines: Sequence[TextLine]) -> TextLine:
    """`lines` run from the left."""
    if len(lines) == 1:
        return lines[0]
    is_reversed = sum(bool(RIGHT_TO_LEFT.search(each.text)) for each in lines) > len(lines) / 2
    lines = lines[::-1] if is_reversed else lines
    for before, line in pairwise(lines):
        line.glyphs[0].is_spaced = -before.box.across(line.box) > _SPACE * before.size
    glyphs = [glyph for line in lines for glyph in line.glyphs]
    return TextLine(glyphs, min(each.first for each in lines), max(each.last for each in lines))


def close_gaps(lines: Sequence[TextLine]) -> list[TextLine]:
    """Joins what stretched spaces and tabs have parted, but nothing across a column's edge."""
    rows = rows_of(each for each in lines if not each.is_turned)
    gaps = [pair for row in rows for pair in pairwise(row) if pair[0].words > 2 < pair[1].words]
    gaps.sort(key=lambda pair: pair[1].base)

    def is_gutter(one: TextLine, other: TextLine) -> bool:
        start = bisect_left(gaps, other.base - 5 * other.size, key=lambda pair: pair[1].base)
        end = bisect_right(gaps, other.base + 5 * other.size, key=lambda pair: pair[1].base)
        return sum(abs(b.box.left - other.box.left) < 1 for _, b in gaps[start:end]) > 2

    def belong(one: TextLine, other: TextLine, is_first: bool) -> bool:
        gap = -one.box.across(other.box) / max(one.size, other.size)
        if one.last + 1 != other.first and other.last + 1 != one.first:
            return gap < 0.5 or (gap < 2 and bool(re.fullmatch(BULLET, one.text)))
        if one.words and other.text.isdecimal() and len(other.text) < 5 and other.size == one.size:
            return True  # a page's number, in a table of contents
        if is_first and _OPENER.fullmatch(one.text):
            is_equation = one.text[0] == "(" and any(each.font.is_math for each in other.glyphs)
            return gap < (1.5 if is_equation else 2 * _WIDE_GAP)
        return (one.is_fixed and other.is_fixed) or (gap < _WIDE_GAP and not is_gutter(one, other))

    def close(row: list[TextLine]) -> Iterator[TextLine]:
        group = row[:1]
        for line in row[1:]:
            if not belong(group[-1], line, len(group) == 1):
                yield joined(group)
                group = []
            group.append(line)
        yield joined(group)

    return [*chain(*map(close, rows)), *(each for each in lines if each.is_turned)]


def _raise_capitals(lines: list[TextLine]) -> list[TextLine]:
    """Gives each dropped capital to the line that it begins."""
    for capital in [each for each in lines if len(each.text) == 1 and each.text.isupper()]:
        beside = [
            each
            for each in lines
            if capital.size > 1.9 * each.size
            and capital.box.top < each.base < capital.base + each.size / 2
            and abs(each.box.left - capital.box.right) < 1.5 * each.size
        ]
        if beside[1:]:
            line, glyph = beside[0], capital.glyphs[0]
            glyph.box = line.box._replace(left=capital.box.left, right=capital.box.right)
            glyph.base, glyph.size, line.glyphs[0].is_spaced = line.base, line.size, False
            lines[lines.index(line)] = TextLine([glyph, *line.glyphs], line.first, line.last)
            lines.remove(capital)
    return lines
