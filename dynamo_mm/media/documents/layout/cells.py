"""A table's rows and columns, from its rules and from the space between its lines."""

import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise, product

from dynamo_mm.media.documents.layout.lines import BULLET, joined, rows_of
from dynamo_mm.media.documents.layout.sheet import Rect, TextLine, around

Cell = list[TextLine]  # one list stands in every place that the cell spans

NUMERIC = re.compile(r"[^\w]*\d[\d\W]*\w{0,2}\W*|[-\u2013\u2014]")
_CURRENCY = re.compile("[$€£¥]")
_BULLET = re.compile(rf"(?![-\u2013\u2014✓✔]){BULLET}")
_SIGN_AFTER = re.compile(r"[%)]+|±.*")
_CLOSE = 3  # points, within which two rules are one


class Grid:
    def __init__(self, lines: Sequence[TextLine], rules: Sequence[Rect]) -> None:
        self.box = box = around(each.box for each in lines)
        self._bars = [r for r in rules if r.width > r.height and box.top < r.y < box.bottom]
        self._walls = [r for r in rules if r.width < r.height and box.left < r.x < box.right]
        self._walls = [r for r in self._walls if r.down(box) > _CLOSE]
        # The shading of a few rows may be drawn in slivers, which part nothing.
        if 2 * sum(self._wall(box.left, box.right, each.box.y) for each in lines) <= len(lines):
            self._walls = []
        self.has_walls = bool(self._walls)
        self._bars = [r for r in self._bars if r.across(box) > 0 and not _underlines(r, lines)]
        self._text_rows = [self._with_signs(row) for row in rows_of(lines)]
        self._edges = self._column_edges()
        drawn = sorted(lines, key=lambda each: each.first)
        steps = sum(one.box.right < other.box.left for one, other in pairwise(drawn))
        self._is_drawn_by_cells = steps > 2 * len(self._edges)  # and not column by column
        self.clashes = 0  # lines that fit no cell of their own
        self.rows = self._cells(self._rows())

    def _with_signs(self, row: list[TextLine]) -> list[TextLine]:
        """A currency's sign is often set at the far side of its cell."""
        lines = row[:1]
        for line in row[1:]:
            before = lines[-1]
            is_one = (
                _SIGN_AFTER.fullmatch(line.text)
                or (_CURRENCY.fullmatch(before.text) and NUMERIC.fullmatch(line.text))
                or (
                    _BULLET.fullmatch(before.text)
                    and before.box.near(line.box, 2 * line.size, 0)
                    and line.words
                )
            )
            if is_one and not self._wall(lines[-1].box.x, line.box.left, line.box.y):
                line = joined([lines.pop(), line])
            lines.append(line)
        return lines

    def _wall(self, left: float, right: float, y: float) -> bool:
        return any(left <= r.x <= right and r.top < y < r.bottom for r in self._walls)

    def _column_edges(self) -> list[float]:
        """An edge is where the most rows have a gap, and where few have text."""
        edges = _distinct([each.x for each in self._walls])
        gaps = [
            (one.box.right, other.box.left)
            for row in self._text_rows
            for one, other in pairwise(row)
            if not any(one.box.right - 1 <= x <= other.box.left + 1 for x in edges)
        ]
        least = max(2, 0.3 * len(self._text_rows)) if edges[1:] else 1
        boxes = [line.box for row in self._text_rows for line in row]
        while gaps:
            places = {x for left, right in gaps for x in (left + 0.1, right - 0.1)}
            scores = {
                x: (sum(a < x < b for a, b in gaps), sum(e.left < x < e.right for e in boxes))
                for x in places
            }
            best = max(sorted(places), key=lambda x: scores[x][0] - scores[x][1])
            parted, crossed = scores[best]
            if parted < max(least, crossed + (crossed > 1)):
                break
            edges.append(best)
            gaps = [(left, right) for left, right in gaps if not left < best < right]
        edges.sort()
        used = {bisect(edges, each.x) for each in boxes}
        return [x for number, x in enumerate(edges) if number in used and number < max(used)]

    def _columns(self, box: Rect) -> range:
        inset = min(box.width / 2, max(2, box.height / 2))
        return range(
            bisect(self._edges, box.left + inset), bisect(self._edges, box.right - inset) + 1
        )

    def _spanned(self, line: TextLine, below: list[TextLine]) -> range:
        """Its columns. A heading may also stand over the gap between two."""
        for one, other in pairwise(below[1:]):
            is_midway = abs(line.box.x - (one.box.x + other.box.x) / 2) < line.size
            if is_midway and one.box.right < line.box.x < other.box.left:
                return self._columns(around((one.box, line.box, other.box)))
        return self._columns(line.box)

    def _rows(self) -> list[list[TextLine]]:
        levels = _distinct([each.y for each in self._bars])
        bands = [bisect(levels, row[0].box.y) for row in self._text_rows]
        is_ruled = len(set(bands)) > 3 and max(map(bands.count, bands)) < len(bands) / 2
        is_ruled |= bool(self._walls) and len(set(bands)) > 2
        head = bands.count(bands[0]) if len(set(bands)) > 1 else 0
        rows = [list(self._text_rows[0])]
        for number, row in enumerate(self._text_rows[1:], 1):
            is_head = number < head <= min(4, len(bands) / 2)
            if bands[number] == bands[number - 1] and self._wraps(rows[-1], row, is_ruled, is_head):
                rows[-1] += row
            else:
                rows.append(list(row))
        return rows

    def _wraps(
        self, above: list[TextLine], row: list[TextLine], is_ruled: bool, is_head: bool
    ) -> bool:
        """Whether a row of lines goes on with the cells above it."""
        over = {self._columns(line.box)[0]: line for line in above}
        own = {self._columns(line.box)[0]: line for line in row}
        pairs = [(over[column], own[column]) for column in own if column in over]
        if not is_head and any(all(NUMERIC.fullmatch(e.text) for e in pair) for pair in pairs):
            return False
        if any(self._spanned(line, row)[1:] for line in above) and len(own) > len(over):
            return False
        gap = row[0].box.top - max(line.box.bottom for line in above)
        if is_ruled or is_head or (gap < -0.2 * row[0].size and not pairs):
            return True
        if gap > 0.7 * row[0].size:
            return False
        if (
            self._is_drawn_by_cells
            and pairs
            and list(over) != [0]
            and all(one.last + 1 == other.first for one, other in pairs)
        ):
            return True
        goes_on = [
            not NUMERIC.fullmatch(line.text)
            and (before.words > 1 or before.text[-1] in "-,")
            and (
                line.text[0].islower()
                or line.text[0] == "("
                or before.text[-1] in "-,"
                or before.words > 3
            )
            for before, line in pairs
        ]
        if list(over) == [0] and 0 in own:
            return all(goes_on) and own[0].text[0].islower() and over[0].text[-1] != ":"
        is_part = len(pairs) == len(own) < len(over)
        return is_part and all(goes_on) and (0 not in own or not own[0].text[0].isupper())

    def _cells(self, rows: list[list[TextLine]]) -> list[list[Cell]]:
        width = len(self._edges) + 1
        owner = {place: place for place in product(range(len(rows)), range(width))}

        def root(place: tuple[int, int]) -> tuple[int, int]:
            while owner[place] != place:
                place = owner[place]
            return place

        filled: dict[tuple[int, int], list[TextLine]] = defaultdict(list)
        for number, row in enumerate(rows):
            for line in row:
                filled[number, self._columns(line.box)[0]].append(line)
        boxes = [around(line.box for line in row) for row in rows]
        sides = [self.box.left, *self._edges, self.box.right]
        for number, row in enumerate(rows):
            for line in row:
                own = self._columns(line.box)
                below = rows[1] if not number and rows[1:] else []
                span = self._span(line, number, boxes) or self._spanned(line, below)
                if any((number, column) in filled for column in span if column != own[0]):
                    self.clashes += len(own) > 1
                    continue
                for column in span:
                    owner[root((number, column))] = root((number, own[0]))
            for column in range(width * bool(self._walls and number)):
                x = (sides[column] + sides[column + 1]) / 2
                bars = [bar for bar in self._bars if boxes[number - 1].y < bar.y < boxes[number].y]
                if bars and not any(bar.left < x < bar.right for bar in bars):
                    owner[root((number, column))] = root((number - 1, column))
        cells: dict[tuple[int, int], Cell] = defaultdict(list)
        for place, lines in filled.items():
            cells[root(place)] += lines
            beside = (pair for row in rows_of(lines) for pair in pairwise(row))
            self.clashes += sum(not (one.words and other.words) for one, other in beside)
        return [[cells[root((n, column))] for column in range(width)] for n in range(len(rows))]

    def _span(self, line: TextLine, number: int, rows: list[Rect]) -> range | None:
        """The columns that rules give to a cell."""
        box = line.box
        if walls := [each.x for each in self._walls if each.top < box.y < each.bottom]:
            left = max((x for x in walls if x < box.x), default=self.box.left)
            right = min((x for x in walls if x > box.x), default=self.box.right)
            return self._columns(box._replace(left=left, right=right))
        if number > 1 or number + 1 == len(rows) or not self._columns(box)[0]:
            return None
        below = [bar for bar in self._bars if box.y < bar.y < rows[number + 1].y]
        for whole in _joined_bars(below):
            if whole.left < box.x < whole.right and abs(whole.x - box.x) < whole.width / 6:
                return self._columns(whole) if self._columns(whole)[0] else None
        return None


def _underlines(bar: Rect, lines: Sequence[TextLine]) -> bool:
    """Or is a fraction's."""
    return any(line.box.grown(1.5).holds(bar) and bar.width < line.box.width + 1 for line in lines)


def _joined_bars(bars: list[Rect]) -> list[Rect]:
    wholes: list[Rect] = []
    for bar in sorted(bars):
        is_one = wholes and bar.left < wholes[-1].right + 4.5
        wholes.append(around((wholes.pop(), bar)) if is_one else bar)
    return wholes


def _distinct(places: list[float]) -> list[float]:
    places = sorted(places)
    return places[:1] + [b for a, b in pairwise(places) if b - a > _CLOSE]
