"""Finds the formulas that stand on lines of their own."""

import re
from collections.abc import Sequence

from dynamo_mm.media.documents.layout.latex import FUNCTIONS, Formula
from dynamo_mm.media.documents.layout.lines import BULLET, LABEL
from dynamo_mm.media.documents.layout.sheet import Rect, TextLine, Zone, around

NUMBER = re.compile(r"\(([A-Z]?[\d.-]{1,7}[a-z]?)\)")
_RELATION = re.compile("[=<>≤≥≈≠≡∝\u223c∈⊂⊆→⇒∑∏∫]")
_OPERATOR = re.compile("[∀∂∃∇∈∑∏∫∮]")
_WORD = re.compile(rf"\b(?!(?:{FUNCTIONS})\b)[^\W\d_]{{3,}}\b(?![(\[])")
_ITEM = re.compile(rf"(?!\ufffd|\(\d)(?:{BULLET}|{LABEL})\s")


def is_mathematical(line: TextLine) -> bool:
    """Whether it has signs or letters that prose lacks, and few words."""
    if line.is_fixed or line.is_turned:
        return False
    has_variable = any(
        each.font.is_tall or (each.text[0].isalpha() and each.font.is_math) for each in line.glyphs
    )
    is_set_so = any(each.font.is_italic or each.font.is_math for each in line.glyphs)
    has_signs = _OPERATOR.search(line.text) or (is_set_so and _RELATION.search(line.text))
    return bool(has_variable or has_signs) and _is_terse(line)


def _is_terse(line: TextLine) -> bool:
    upright = "".join(
        " " * each.is_spaced
        + ("0" if each.font.is_math or each.size < 0.85 * line.size else each.text)
        for each in line.glyphs
    )
    words = _WORD.findall(upright)
    return len(words) < 3 and sum(map(len, words)) <= 0.3 * len(line.glyphs)


def find_formulas(lines: Sequence[TextLine], bars: Sequence[Rect]) -> list[Zone]:
    seeds = [each for each in lines if is_mathematical(each) and not _ITEM.match(each.text)]
    if not seeds:
        return []
    prose = [each for each in lines if not _is_terse(each) or _ITEM.match(each.text)]
    seeds = [each for each in seeds if not any(_runs_on(before, each) for before in prose)]
    free = [
        each
        for each in lines
        if each in seeds or (each.words < 3 and not each.is_turned and _is_part(each, seeds))
    ]
    zones = []
    for seed in seeds:
        if seed not in free:
            continue
        members, box = list[TextLine](), seed.box
        while near := [each for each in free if _adjoins(each, box, members, seed.size)]:
            members += near
            free = [each for each in free if each not in near]
            box = around(each.box for each in members)
        is_within = any(
            e.box.near(box, seed.size, -seed.size / 2) for e in prose if e not in members
        )
        if not is_within and sum(len(each.glyphs) for each in members) > 3:
            zones.append(_zone(members, lines, bars))
    return zones


def _adjoins(line: TextLine, box: Rect, members: list[TextLine], size: float) -> bool:
    is_next = any(each.last + 1 == line.first for each in members)
    return line.box.near(box, 2 * size, 0.45 * size) or (
        is_next and line.box.near(box, 8 * size, -size / 2)
    )


def _runs_on(before: TextLine, line: TextLine) -> bool:
    """Whether a paragraph's line only happens to hold no word."""
    is_next = 0 < line.base - before.base < 1.5 * before.size
    return is_next and -2.5 * before.size < line.box.left - before.box.left < 1


def _is_part(line: TextLine, seeds: list[TextLine]) -> bool:
    """A numerator, a limit, a matrix's entry or a condition."""
    if NUMBER.fullmatch(line.text):
        return False
    return _is_terse(line) or any(
        seed.box.near(line.box, 2 * seed.size, -1) and abs(seed.first - line.first) < 9
        for seed in seeds
    )


def _zone(members: list[TextLine], lines: Sequence[TextLine], bars: Sequence[Rect]) -> Zone:
    members.sort(key=lambda each: each.first)
    formula = Formula([glyph for line in members for glyph in line.glyphs], bars)
    text, box = formula.latex, formula.box
    if not formula.is_sure:  # its rows may have been mixed
        text = " ".join(Formula(each.glyphs, []).latex for each in members)
    numbers = [
        each
        for each in lines
        if NUMBER.fullmatch(each.text)
        and each.box.down(box) > -each.size
        and members[0].first - 1 <= each.first <= members[-1].last + 1
    ]
    if numbers:
        text += rf" \tag{{{', '.join(each.text[1:-1] for each in numbers)}}}"
    return Zone("formula", box, members + numbers, text, is_doubtful=not formula.is_sure)
