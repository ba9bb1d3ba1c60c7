"""Finds running headers and footers, by their places and by what the other pages have there."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from dynamo_mm.media.documents.layout.lines import rows_of
from dynamo_mm.media.documents.layout.paragraphs import CAPTION
from dynamo_mm.media.documents.layout.sheet import Rect, Sheet, TextLine, around

_FOLIO = re.compile(r"\W*(?:page )?(?:\d{1,4}|[ivx]{1,6})(?: ?(?:of|/) ?\d+)?\W*", re.I)
_BESIDE_FOLIO = re.compile(r"^\d{1,4} [|•·]|[|•·] \d{1,4}$|\bpage \d+ of \d+", re.I)
_IMPRINT = re.compile(r"©|copyright|https?:|www\.|\bdoi\b|\bissn\b|downloaded|\bvol\b|\w@\w", re.I)
# Shares of a page's height: where the body seldom reaches, and where a running line still may.
_OUTER, _INNER = 0.088, 0.2
_MOST_ROWS = 4


def find_margins(
    pages: Sequence[tuple[Sheet, list[TextLine]]], size: float
) -> Iterator[list[TextLine]]:
    """Each page's. `size` is that of the body's text."""
    edges = [
        [_outermost(sheet, lines, is_top) for is_top in (True, False)] for sheet, lines in pages
    ]
    for number, (sheet, lines) in enumerate(pages):
        found = _at_the_sides(sheet, lines) + _line_numbers(sheet, lines, size)
        for side, groups in enumerate(edges[number]):
            others = [
                line
                for n, page in enumerate(edges)
                if n != number
                for group in page[side]
                for line in group
            ]
            for depth, group in enumerate(groups):
                box = around(each.box for each in group)
                reach = (sheet.box.bottom - box.top if side else box.bottom) / sheet.box.height
                is_near = reach < 1.5 * _OUTER or not (depth or rows_of(group)[2:])
                is_running = is_near and _recurs(group, others, len(pages))
                is_usual = len(pages) < 4 or not number or any(e.box.down(box) > 0 for e in others)
                if max(each.size for each in group) > max(1.25 * size, 12):
                    is_running &= reach < _OUTER and len(pages) > 3
                elif not is_running:
                    is_running = _looks_running(group, reach, size, is_usual) and not (
                        _is_in_body(box, pages, edges) or (depth and reach > 1.3 * _OUTER)
                    )
                if not is_running:
                    break
                found += group
        yield found


def _at_the_sides(sheet: Sheet, lines: list[TextLine]) -> list[TextLine]:
    """Stamps along an edge, and watermarks."""
    page = sheet.box
    return [
        each
        for each in lines
        if each.is_turned
        and (
            min(each.box.right, page.right - each.box.left) < _OUTER * page.width
            or min(each.box.width, each.box.height) > page.width / 4
        )
    ]


def _line_numbers(sheet: Sheet, lines: list[TextLine], size: float) -> list[TextLine]:
    """As drafts and laws have them. A table's are as large as its text, and drawn with its rows."""
    words = [each.box.left for each in lines if each.words and not each.is_turned]
    edge = min([*words, 0.2 * sheet.box.width])
    numbers = [e for e in lines if e.text.isdecimal() and len(e.text) < 5 and e.box.right < edge]
    steps = [(a, b) for a, b in pairwise(numbers) if int(b.text) - int(a.text) in (1, 5)]
    if len(steps) < max(6, 0.8 * len(numbers)):
        return []
    is_tall = around(each.box for each in numbers).height > sheet.box.height / 2
    is_apart = is_tall and all(a.last + 1 == b.first for a, b in steps)
    return numbers if is_apart or all(each.size < 0.8 * size for each in numbers) else []


def _outermost(sheet: Sheet, lines: list[TextLine], is_top: bool) -> list[list[TextLine]]:
    """The groups of rows near that edge that space sets apart, from the outside in."""
    rows = rows_of(each for each in lines if not each.is_turned)[:: 1 if is_top else -1]
    groups: list[list[TextLine]] = []
    group: list[TextLine] = []
    for number, row in enumerate(rows[:_MOST_ROWS]):
        box = around(each.box for each in row)
        is_last = number + 1 == len(rows)
        walls = sum(
            e.top < box.top < box.bottom < e.bottom and box.left < e.x < box.right
            for e in sheet.rules
        )
        if is_last or CAPTION.match(row[0].text) or (walls and not _FOLIO.fullmatch(row[-1].text)):
            break
        gap = -box.down(around(each.box for each in rows[number + 1]))
        reach = (box.bottom if is_top else sheet.box.bottom - box.top) / sheet.box.height
        is_folio = not (is_top or number) and len(row) == 1 and _FOLIO.fullmatch(row[0].text)
        if reach > _INNER and not (is_folio and gap > row[0].size):
            break
        group += row
        if gap > (0.6 * min(each.size for each in row) if reach > _OUTER / 2 else 0):
            groups.append(group)
            group = []
    return groups


def _recurs(group: list[TextLine], others: list[TextLine], pages: int) -> bool:
    def is_repeated(line: TextLine) -> bool:
        form = re.sub(r"\d+", "0", line.text)
        same = (e for e in others if abs(e.base - line.base) < 2)
        count = sum(re.sub(r"\d+", "0", each.text) == form for each in same)
        return count >= min(2, max(pages - 2, 1)) and not form.startswith("0.0")  # a section's

    def is_mostly_repeated(row: list[TextLine]) -> bool:
        return 2 * sum(len(e.text) for e in row if is_repeated(e)) > sum(len(e.text) for e in row)

    # A table's head recurs too, but with more cells.
    return all(len(row) < 5 and is_mostly_repeated(row) for row in rows_of(group))


def _looks_running(group: list[TextLine], reach: float, size: float, is_usual: bool) -> bool:
    """`is_usual` is whether the other pages allow a running line in that place."""
    rows = rows_of(group)
    if any(len(row) > 4 for row in rows):
        return False
    if len(rows) == 1:
        ends = {group[0].text, group[-1].text}
        is_apart = (
            len(group) == 1 or max(-a.box.across(b.box) for a, b in pairwise(group)) > 3 * size
        )
        if (is_apart and any(map(_FOLIO.fullmatch, ends))) or any(map(_BESIDE_FOLIO.search, ends)):
            return True
    is_small = all(each.size < 0.97 * size for each in group)
    if len(rows) < 3 and reach < _INNER and any(_IMPRINT.search(each.text) for each in group):
        is_note = group[0].text[0].isdigit() and group[0].glyphs[0].size < 0.9 * group[0].size
        if is_small and not is_note and (len(rows) == 1 or reach < 1.3 * _OUTER):
            return True
    is_sentence = any(each.is_prose and each.text[-1] in ".:" for each in group)
    is_heading = any(each.is_bold and each.size > 1.05 * size for each in group)
    return (
        is_usual
        and reach < _OUTER
        and not is_heading
        and (is_small or not (is_sentence or rows[1:]))
    )


def _is_in_body(
    box: Rect,
    pages: Sequence[tuple[Sheet, list[TextLine]]],
    edges: list[list[list[list[TextLine]]]],
) -> bool:
    """Whether other pages have their running text at that height."""
    count = 0
    for (_, lines), (top, bottom) in zip(pages, edges, strict=True):
        apart = [line for group in top + bottom for line in group]
        count += any(
            e.box.down(box) > 0 and e.is_prose and not e.is_turned and e not in apart for e in lines
        )
    return count > len(pages) / 5
