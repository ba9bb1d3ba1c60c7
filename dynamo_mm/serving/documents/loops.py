"""Tells a model that repeats itself from a page that does, by what a page could hold."""

import re

_LONGEST_UNIT = 2000
_ROW_END = re.compile(r"<nl>|</tr>|\n+")
_MOST_EQUAL_ROWS = 150  # more than a page of small print has
_MOST_EQUAL_CHARACTERS = 2000  # in one row or paragraph
_LINE_CHARACTERS = 100
_FEW = 3


def loop_start(text: str) -> int | None:
    """Where the repeats that end the text begin, if there are too many of them."""
    for length in range(1, min(len(text) // _FEW, _LONGEST_UNIT) + 1):
        if text[-1] != text[-1 - length] or text[-2 * length : -length] != (unit := text[-length:]):
            continue
        if text.endswith(unit * (max(_FEW, _most_repeats(unit)) + 1)):
            end = len(text)
            while text.endswith(unit * 2, 0, end):
                end -= length
            return end
    return None


def _most_repeats(unit: str) -> int:
    twice = unit * 2  # the unit may start in the middle of a tag
    if "<loc_" in twice and "</" in twice:  # DocTags' elements, all in one place
        return 0
    if rows := len(_ROW_END.findall(twice + unit)) - len(_ROW_END.findall(twice)):
        is_table = re.search(r"<nl>|</tr>|\|", twice)
        return _MOST_EQUAL_ROWS // (rows if is_table else max(rows, len(unit) // _LINE_CHARACTERS))
    return _MOST_EQUAL_CHARACTERS // len(unit)
