"""Finds pictures and drawings, with the labels that lie in them."""

from collections.abc import Sequence

from dynamo_mm.media.documents.layout.paragraphs import CAPTION
from dynamo_mm.media.documents.layout.sheet import Rect, Sheet, TextLine, Zone, around, clusters

_LEAST_SIDE = 28  # points. Less is an icon or an ornament
_REACH = 8
_LOGO_REACH = 0.11  # of the page's height, from its top or its foot
_MOST_WORDS = 80  # of a figure. More make a form or a poster


def find_figures(
    sheet: Sheet, lines: Sequence[TextLine], tables: Sequence[Zone], size: float
) -> list[Zone]:
    """`size` is that of the body's text."""

    def is_ground(box: Rect) -> bool:
        """Text is set on it."""
        own = [each for each in lines if box.holds(each.box)]
        inked = sum(each.box.area for each in own if each.words > 1)
        words = sum(each.words for each in own if each.size > 0.85 * size)
        return inked > 0.12 * box.area or words > _MOST_WORDS or box.area > 0.85 * sheet.box.area

    def is_free(box: Rect) -> bool:
        return not any(table.box.grown(3).holds(box) for table in tables)

    rules, pictures = list(filter(is_free, sheet.rules)), set(sheet.pictures)
    axes = {box for box, own in clusters(rules, 1) if _are_axes(box, own, lines)}
    drawn = {*pictures, *axes, *sheet.shapes, *_bars(sheet.panels, lines)}
    art = {each for each in drawn if is_free(each) and (each.area < 900 or not is_ground(each))}
    # Frames join the parts of a drawing, but a page's own rules must not.
    ties = [each for each in rules if art and each.width < 0.8 * sheet.box.width]
    zones, free = [], [each for each in lines if not CAPTION.match(each.text)]
    for box, parts in clusters([*sorted(art), *ties], _REACH):
        own = [each for each in parts if each in art]
        for whole, members in clusters(own, _REACH) if is_ground(box) else [(box, own)]:
            # One shape alone is a frame or an ornament.
            is_framed = len(parts) > 4 and any(each in sheet.shapes for each in members[:1])
            is_drawing = len(members) > 2 or is_framed or (pictures | axes).intersection(members)
            if not is_drawing or min(whole.width, whole.height) < _LEAST_SIDE or is_ground(whole):
                continue
            if min(whole.bottom, sheet.box.bottom - whole.top) < _LOGO_REACH * sheet.box.height:
                continue
            labels = [] if pictures.issuperset(members) else _labels(whole, free, size)
            free = [each for each in free if each not in labels]
            zones.append(Zone("figure", around([whole, *(each.box for each in labels)]), labels))
    return _merged(zones)


def _bars(panels: list[Rect], lines: Sequence[TextLine]) -> list[Rect]:
    """A chart's hold no text. Nor may a shaded cell, but then another in its row does."""
    large = {e: (round(e.top), round(e.bottom)) for e in panels if min(e.width, e.height) > 4}
    shaded = {row for box, row in large.items() if any(box.holds(each.box) for each in lines)}
    return [box for box, row in large.items() if row not in shaded]


def _are_axes(box: Rect, rules: list[Rect], lines: Sequence[TextLine]) -> bool:
    """Of a chart that has only level and upright lines."""
    ticks = sum(2 < max(each.width, each.height) < 9 for each in rules)
    is_large = min(box.width, box.height) > 2 * _LEAST_SIDE
    return is_large and ticks > 5 and sum(e.words for e in lines if box.holds(e.box)) < 12


def _labels(box: Rect, lines: list[TextLine], size: float) -> list[TextLine]:
    labels = [e for e in lines if box.holds(e.box) and not (e.is_prose and e.size > 0.95 * size)]
    turns = [each.first for each in labels] or [0]
    first, last = min(turns), max(turns)
    for _ in range(2):  # an axis has its numbers, and then its name
        labels += [
            each
            for each in lines
            if each not in labels
            and not each.is_prose
            and each.box.near(box, (1.3 + 1.5 * each.is_turned) * each.size, 1.6 * each.size)
            and (each.is_turned or not each.words or abs(each.size - size) > 0.1 * size)
            and (each.size < (1.1 if each.words else 1.3) * size or first <= each.first <= last)
        ]
        box = around([box, *(each.box for each in labels)])
    return labels


def _merged(zones: list[Zone]) -> list[Zone]:
    """Panels that touch are one figure."""
    return [
        Zone("figure", box, [line for zone in zones if zone.box in parts for line in zone.lines])
        for box, parts in clusters((zone.box for zone in zones), 0)
    ]
