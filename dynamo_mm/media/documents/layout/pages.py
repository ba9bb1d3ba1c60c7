"""Lays out a run of pages. Together they show the usual type, the words and the running lines."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from dynamo_mm.media.documents.blocks import turned
from dynamo_mm.media.documents.layout.figures import find_figures
from dynamo_mm.media.documents.layout.formulas import find_formulas
from dynamo_mm.media.documents.layout.lexicon import Lexicon
from dynamo_mm.media.documents.layout.lines import close_gaps, find_lines, rows_of
from dynamo_mm.media.documents.layout.margins import find_margins
from dynamo_mm.media.documents.layout.order import in_reading_order
from dynamo_mm.media.documents.layout.paragraphs import Paragraphs, nest_items, rank_headings
from dynamo_mm.media.documents.layout.sheet import UNKNOWN, Sheet, TextLine, Zone
from dynamo_mm.media.documents.layout.tables import TableFinder
from dynamo_mm.media.documents.layout.trust import doubt_about, is_garbled


def lay_out(sheets: Sequence[Sheet], indexes: Sequence[int]) -> Iterator[dict[str, Any]]:
    """The fields of each page's `Layer`."""
    doubts = [doubt_about(sheet) for sheet in sheets]
    pages = []
    for sheet, doubt in zip(sheets, doubts, strict=True):
        glyphs = sheet.glyphs
        if doubt:  # what to fall back to
            glyphs = [] if is_garbled(glyphs + sheet.hidden) else glyphs + sheet.hidden
        pages.append((sheet, find_lines(glyphs, sheet)))
    everything = [line for _, lines in pages for line in lines]
    lexicon = Lexicon(everything)
    paragraphs = Paragraphs(everything, lexicon)
    margins = list(find_margins(pages, paragraphs.size))
    bodies = [
        _body(sheet, [each for each in lines if each not in running], lexicon, paragraphs)
        for (sheet, lines), running in zip(pages, margins, strict=True)
    ]
    rank_headings([zone for body in bodies for zone in body])
    for index, doubt, sheet, body, running in zip(
        indexes, doubts, sheets, bodies, margins, strict=True
    ):
        edge = [
            Zone(
                "page_header" if each.box.y < sheet.box.y else "page_footer",
                each.box,
                [each],
                lexicon.of([each]),
            )
            for each in close_gaps(running)
        ]
        zones = sorted(
            edge + body, key=lambda e: (e.kind != "page_header") + (e.kind == "page_footer")
        )
        yield {
            "blocks": [_block(zone, sheet, index) for zone in zones],
            "hard": [number for number, zone in enumerate(zones) if zone.is_doubtful],
            "doubt": doubt,
            "turn": sheet.turn,
            "is_partial": bool(doubt) and not (body and sheet.hidden),
        }


def _body(
    sheet: Sheet, lines: list[TextLine], lexicon: Lexicon, paragraphs: Paragraphs
) -> list[Zone]:
    zones: list[Zone] = []

    def take(found: list[Zone]) -> None:
        zones.extend(found)
        taken = {line for zone in found for line in zone.lines}
        lines[:] = [each for each in lines if each not in taken]

    bars = [each for each in sheet.rules if each.height < each.width]
    tables = TableFinder(sheet, lexicon)
    take(tables.in_grids(lines))
    take(find_figures(sheet, lines, zones, paragraphs.size))
    take(tables.in_the_open(lines))
    lines = close_gaps(lines)
    take(find_formulas(lines, bars))
    take(paragraphs.find(lines, bars, sheet.box))
    for zone in zones:
        if zone.kind == "figure":
            zone.text = " ".join(lexicon.of([e]) for row in rows_of(zone.lines) for e in row)
        elif zone.kind != "formula":
            text = zone.text or "".join(map("".join, zone.rows))
            zone.is_doubtful |= text.count(UNKNOWN) > max(2, len(text) / 100)
    zones = in_reading_order(zones)
    nest_items(zones)
    _mend_broken_words(zones, lexicon)
    return zones


def _mend_broken_words(zones: list[Zone], lexicon: Lexicon) -> None:
    """A word that goes on in the next column stays whole."""
    for one, other in pairwise(e for e in zones if e.kind in ("paragraph", "list_item")):
        if re.search(r"\w-$", one.text[-2:]) and other.text[:1].islower() and " " in other.text:
            rest, other.text = other.text.split(" ", 1)
            one.text = lexicon.join(one.text, rest)


def _block(zone: Zone, sheet: Sheet, index: int) -> dict[str, Any]:
    sides = 2 * (sheet.box.width, sheet.box.height)
    left, top, right, bottom = (
        round(min(max(at / side, 0), 1), 4) for at, side in zip(zone.box, sides, strict=True)
    )
    box = turned((left, top, right, bottom), -sheet.turn)
    fields = {name: vars(zone)[name] for name in ("kind", "text", "level", "marker", "rows")}
    return fields | {"page": index + 1, "box": box, "read_by": "text"}
