"""Finds tables: within a grid, between level rules, or by their rows alone."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from statistics import fmean
from typing import Literal

from dynamo_mm.media.documents.layout.cells import NUMERIC, Cell, Grid
from dynamo_mm.media.documents.layout.formulas import NUMBER, is_mathematical
from dynamo_mm.media.documents.layout.lexicon import Lexicon
from dynamo_mm.media.documents.layout.lines import BULLET, LABEL, rows_of
from dynamo_mm.media.documents.layout.paragraphs import CAPTION, LEADER
from dynamo_mm.media.documents.layout.sheet import Rect, Sheet, TextLine, Zone, around, clusters

_MARKER = re.compile(rf"{BULLET}|{LABEL}|o|")
_SECTION = re.compile(r"[A-Z]?[\d.]{1,9}")
_MOST_CLASHES = 0.1  # of a table's lines


class TableFinder:
    def __init__(self, sheet: Sheet, lexicon: Lexicon) -> None:
        self._sheet, self._lexicon = sheet, lexicon
        self._bars = [each for each in sheet.rules if each.width > each.height]

    def in_grids(self, lines: Sequence[TextLine]) -> list[Zone]:
        zones: list[Zone] = []
        for box, rules in clusters(self._sheet.rules, 3):
            if _is_grid(box, rules):
                zones += self._table(_within(box, lines, zones), box, "grid")
        return zones

    def in_the_open(self, lines: Sequence[TextLine]) -> list[Zone]:
        zones: list[Zone] = []
        stepped = list(_stepping(lines))
        for box in self._between_bars(lines):
            # Its head may lie above the first rule, and its total below the last.
            whole = around([box, *(e for e in stepped if box.holds(e) and e.width < box.width + 9)])
            whole = self._with_head_and_tail(whole, lines)
            zones += self._table(_within(whole, lines, zones), whole, "bars")
        for box in stepped:
            box = self._with_head_and_tail(box, lines)
            zones += self._table(_within(box, lines, zones), box, "none")
        return zones

    def _between_bars(self, lines: Sequence[TextLine]) -> Iterator[Rect]:
        alike: dict[tuple[float, float], list[Rect]] = defaultdict(list)
        for bar in sorted(self._bars, key=lambda each: each.y):
            same = (e for e in alike if abs(e[0] - bar.left) + abs(e[1] - bar.right) < 6)
            alike[next(same, (bar.left, bar.right))].append(bar)
        for bars in sorted(alike.values(), key=lambda each: -each[0].width):
            bands: list[Rect] = []
            for band in map(around, pairwise(bars)):
                if _is_tabular(band, _within(band, lines)):
                    bands.append(band)
                    continue
                yield from [around(bands)] if bands[1:] else []
                bands = []
            yield from [around(bands)] if bands[1:] else []

    def _with_head_and_tail(self, box: Rect, lines: Sequence[TextLine]) -> Rect:
        """Headings that span columns, and the last lines of the last cells."""
        for _ in range(4):
            near = [
                each.box
                for each in lines
                if not box.holds(each.box)
                and each.box.near(box, 0, (0.8 if each.box.y < box.y else 0.45) * each.size)
                and box.left + 2 * each.size < each.box.left
                and each.box.right < box.right + 2 * each.size
                and not CAPTION.match(each.text)
                and not (each.is_prose and each.box.y < box.y)
            ]
            box = around([box, *near])
        return box

    def _table(
        self, lines: list[TextLine], box: Rect, ruling: Literal["grid", "bars", "none"]
    ) -> list[Zone]:
        if ruling != "grid" and (lines := _without_notes(lines, box)):
            box = around(each.box for each in lines).grown(2)
        drawn = sum(box.holds(each) for each in self._sheet.shapes)
        if len(lines) < 4 or (drawn > 2 and sum(each.words for each in lines) < 2 * drawn):
            return []
        grid = Grid(lines, self._sheet.rules)
        rows = [row for row in grid.rows if len({id(cell) for cell in row if cell}) > 1]
        cells = [cell for row in grid.rows for cell in row]
        if len(rows) < (3 if ruling == "none" else 2) or sum(map(bool, cells)) < 0.3 * len(cells):
            return []
        texts = tuple(tuple(map(self._text, row)) for row in grid.rows)
        is_doubtful = grid.clashes > max(2, _MOST_CLASHES * len(lines))
        is_other = ruling != "grid" and _is_other(lines, texts, is_doubtful, ruling == "none")
        if is_other or (ruling == "grid" and not grid.has_walls):
            return []
        return [Zone("table", around([box, grid.box]), lines, rows=texts, is_doubtful=is_doubtful)]

    def _text(self, cell: Cell) -> str:
        return LEADER.sub(" ", self._lexicon.of(chain(*rows_of(cell)), self._bars)).strip()


def _is_other(
    lines: list[TextLine], rows: Sequence[Sequence[str]], has_clashes: bool, is_bare: bool
) -> bool:
    """Lists, contents, code, formulas and columns of prose also lie in rows and columns."""
    columns = list(zip(*rows, strict=True))
    if all(
        fmean(len(cell.split()) for cell in column if cell) > 6 for column in columns if any(column)
    ):
        return True
    if any(sum(map(_runs_on, column, column[1:])) > len(rows) / 3 for column in columns):
        return True  # a paragraph, with notes beside it
    if sum(bool(re.match(r"\$?\d+:(?!\d)", cell)) for cell in columns[0]) > len(rows) / 2:
        return True  # the steps of an algorithm
    if not is_bare:
        return False
    numbers = sum(bool(NUMERIC.fullmatch(each.text)) for each in lines)
    worded = [each for each in lines if each.words] or lines
    formulas = sum(is_mathematical(each) or bool(NUMBER.fullmatch(each.text)) for each in lines)
    is_narrow = len(columns) < 4
    return (
        (has_clashes and (is_narrow or numbers < len(lines) / 2))
        or (is_narrow and all(_MARKER.fullmatch(cell) for cell in columns[0]))
        or (is_narrow and sum(bool(LEADER.search(each.text)) for each in lines) > len(rows) / 3)
        or sum(each.is_fixed for each in worded) > 0.7 * len(worded)
        or formulas > 0.4 * (len(lines) - numbers / 2)
    )


def _runs_on(cell: str, below: str) -> bool:
    """Whether one sentence fills both, unlike phrases of which each starts in lower case."""
    is_open = len(cell.split()) > 4 and cell[-1] not in ".;" and below[:1].islower()
    return is_open and 0.8 < len(below) / len(cell) < 1.25 and len(cell) < 130


def _without_notes(lines: list[TextLine], box: Rect) -> list[TextLine]:
    """A sentence above or below may have been taken for a row."""
    rows = rows_of(lines)
    for end in (0, -1):
        while rows and any(e.is_prose and e.box.width > 0.9 * box.width for e in rows[end]):
            del rows[end]
    return list(chain(*rows))


def _within(box: Rect, lines: Sequence[TextLine], taken: Sequence[Zone] = ()) -> list[TextLine]:
    return [e for e in lines if box.holds(e.box) and not any(z.box.holds(e.box) for z in taken)]


def _is_grid(box: Rect, rules: list[Rect]) -> bool:
    inner = box.grown(-6)
    has_wall = any(e.height > max(e.width, 6) and inner.left < e.x < inner.right for e in rules)
    return has_wall and any(e.width > e.height and inner.top < e.y < inner.bottom for e in rules)


def _is_tabular(band: Rect, lines: list[TextLine]) -> bool:
    if not lines:
        return band.height < 12
    if any(CAPTION.match(e.text) or band.across(e.box) < e.box.width - 9 for e in lines):
        return False
    rows = rows_of(lines)
    long = sum(each.is_prose and each.box.width > 0.8 * band.width for each in lines)
    parted = sum(bool(row[1:]) for row in rows)
    return not long and (len(rows) == 1 or parted >= len(rows) / 6) and band.height < 36 * len(rows)


def _stepping(lines: Sequence[TextLine]) -> Iterator[Rect]:
    """Files draw a table row by row, but a page's columns one after the other."""
    box = None
    between: list[TextLine] = []  # since the last step to the right
    drawn = sorted(lines, key=lambda each: each.first)
    for (before, line), after in zip(pairwise(drawn), drawn[2:] + drawn[:1], strict=False):
        is_numbered = line.is_bold and line.words and _SECTION.fullmatch(before.text)
        is_heading = is_numbered and after.box.left < line.box.right
        rise = (before.base - line.base) / line.size
        if is_heading or before.box.right > line.box.left or not -1.2 < rise < 6:
            between.append(line)
            continue
        if box and not _bridges(box, between[:-1], line):
            yield box
            box = None
        box = around([before.box, line.box, *([box, *(e.box for e in between)] if box else [])])
        between = []
    yield from [box] if box else []


def _bridges(box: Rect, between: list[TextLine], line: TextLine) -> bool:
    """Whether the lines between two rows are a table's own, and no sentence or heading."""
    for each in (*between, line):
        is_wide = each.box.left < box.left + 2 * each.size and each.box.width > 0.7 * box.width
        is_heading = each.size > 1.12 * line.size or CAPTION.match(each.text)
        if (
            (is_wide and each.is_prose)
            or is_heading
            or not box.near(each.box, 9 * each.size, 1.8 * each.size)
        ):
            return False
        box = around((box, each.box))
    return len(between) < 20
