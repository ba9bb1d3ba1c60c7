"""Puts a page's zones in reading order."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from dynamo_mm.media.documents.layout.sheet import RIGHT_TO_LEFT, Rect, Zone, around


def in_reading_order(zones: Sequence[Zone]) -> list[Zone]:
    """A zone comes after those above it and those beside it on the left.

    That leaves open whether a grid is read across or down. There the file's own order decides,
    if it leads on from the last zone, and otherwise a column is read to its end.
    """
    text = "".join(line.text for zone in zones for line in zone.lines)
    is_reversed = 2 * len(RIGHT_TO_LEFT.findall(text)) > sum(map(str.isalpha, text))
    boxes = {
        zone: zone.box._replace(left=-zone.box.right, right=-zone.box.left)
        if is_reversed
        else zone.box
        for zone in zones
    }
    drawn = sorted((e for e in zones if e.lines), key=lambda e: min(line.first for line in e.lines))
    drawn_next = dict(pairwise(drawn))
    waits = {
        zone: {other for other in zones if other is not zone and _precedes(boxes[other], box)}
        for zone, box in boxes.items()
    }
    for title in _centred(zones):
        for zone in zones:
            waits[zone] |= {title} if zone.box.top > title.box.bottom else set()
    ordered: list[Zone] = []
    following = None
    while waits:
        fewest = min(map(len, waits.values()))  # above 0 only where zones overlap in a ring
        free = [zone for zone, earlier in waits.items() if len(earlier) == fewest]
        # What the next zone in the file waits for comes first, and keeps that one's turn.
        earlier = waits.get(following, set()) if following else set()
        if following and any(boxes[each].down(boxes[following]) > 2 for each in earlier):
            earlier = set()  # a column was drawn before the one on its left
        wanted = [each for each in free if each is following or each in earlier]
        pictures = [
            each
            for each in free
            if not each.lines and ordered and _precedes(boxes[ordered[-1]], boxes[each])
        ]
        first = min(wanted + pictures or free, key=lambda each: boxes[each].left)
        ordered.append(first)
        if first.lines and first not in earlier:
            following = drawn_next.get(first)
        del waits[first]
        for earlier in waits.values():
            earlier.discard(first)
    return sorted(ordered, key=lambda each: each.kind == "footnote")


def _centred(zones: Sequence[Zone]) -> Iterator[Zone]:
    """Those in the middle with nothing beside them, which are in no column."""
    middle = around(each.box for each in zones).x if zones else 0
    for zone in zones:
        box = zone.box
        is_flanked = any(each.box.across(box) < 0 and each.box.down(box) > -8 for each in zones)
        if box.left < middle < box.right and not is_flanked:
            yield zone


def _precedes(one: Rect, other: Rect) -> bool:
    across, down = one.across(other), one.down(other)
    if across > 2 and across / max(min(one.width, other.width), 1) > down / max(
        min(one.height, other.height), 1
    ):
        return one.top < other.top
    return down > 2 and one.left < other.left
