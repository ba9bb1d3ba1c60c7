"""Finds pictures and drawings, with the labels that lie in them."""

from collections.abc import Sequence

from dynamo_mm.media.documents.layout.paragraphs import CAPTION
from dynamo_mm.media.documents.layout.sheet import Line, Rect, Sheet, Zone, around, clusters

_LEAST_SIDE = 28  # points. Less is an icon or an ornament
_REACH = 8


def find_figures(
    sheet: Sheet, lines: Sequence[Line], tables: Sequence[Zone], size: float
) -> list[Zone]:
    """`size` is that of the body's text."""

    def is_ground(box: Rect) -> bool:
        """Text is set on it."""
        inked = sum(each.box.area for each in lines if box.holds(each.box) and each.words > 1)
        return inked > 0.12 * box.area or box.area > 0.85 * sheet.box.area

    def is_free(box: Rect) -> bool:
        return not any(table.box.grown(3).holds(box) for table in tables)

    bars = [
        e
        for e in sheet.panels
        if min(e.width, e.height) > 4 and not any(e.holds(n.box) for n in lines)
    ]
    art = {
        e
        for e in sheet.pictures + sheet.shapes + bars
        if is_free(e) and (e.area < 900 or not is_ground(e))
    }
    # Axes and frames join the parts of a drawing, but a page's own rules must not.
    ties = [e for e in sheet.rules if is_free(e) and e.width < 0.8 * sheet.box.width] * bool(art)
    zones = []
    free = [each for each in lines if not CAPTION.match(each.text)]
    for box, parts in clusters([*sorted(art), *ties], _REACH):
        own = [each for each in parts if each in art]
        for whole, members in clusters(own, _REACH) if is_ground(box) else [(box, own)]:
            is_drawing = len(members) > 2 or any(e in sheet.pictures for e in members)
            is_drawing |= any(e in sheet.shapes for e in members) and len(parts) > 4
            if (
                is_drawing
                and min(whole.width, whole.height) >= _LEAST_SIDE
                and not is_ground(whole)
            ):
                is_photo = all(each in sheet.pictures for each in members)
                labels = [] if is_photo else _labels(whole, free, size)
                free = [each for each in free if each not in labels]
                zones.append(
                    Zone("figure", around([whole, *(each.box for each in labels)]), labels)
                )
    return _merged(zones)


def _labels(box: Rect, lines: list[Line], size: float) -> list[Line]:
    labels = [e for e in lines if box.holds(e.box) and not (e.is_prose and e.size > 0.95 * size)]
    first, last = (
        min((e.first for e in labels), default=0),
        max((e.last for e in labels), default=0),
    )
    for _ in range(2):  # an axis has its numbers, and then its name
        labels += [
            each
            for each in lines
            if each not in labels
            and not each.is_prose
            and each.box.near(box, 1.3 * each.size, 1.6 * each.size)
            and (each.is_turned or not each.words or abs(each.size - size) > 0.1 * size)
            and (each.size < 1.1 * size or first <= each.first <= last)
        ]
        box = around([box, *(each.box for each in labels)])
    return labels


def _merged(zones: list[Zone]) -> list[Zone]:
    """Panels that touch are one figure."""
    return [
        Zone("figure", box, [line for zone in zones if zone.box in parts for line in zone.lines])
        for box, parts in clusters((zone.box for zone in zones), 0)
    ]
