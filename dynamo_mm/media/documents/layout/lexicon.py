"""What lines say, as plain text with formulas between dollars."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from dynamo_mm.media.documents.layout.latex import FUNCTIONS, Formula, level_of
from dynamo_mm.media.documents.layout.sheet import UNSPACED, Glyph, Rect, TextLine

# Of the letters, those that mark a table's notes and no ordinal.
_RAISED = str.maketrans("0123456789+-\u2212abc", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻ᵃᵇᶜ")
_LOWERED = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")
_ENDING = re.compile(r"\w{0,3}(?:[st]ions?|ments?|ness|ture|ble|ty|ly|al|[ae]nce|ive|ous)|\wing")


class Lexicon:
    """`lines` are all that are known of the document. They tell which hyphens belong to words."""

    def __init__(self, lines: Sequence[TextLine]) -> None:
        text = " ".join(re.sub(r"^\S+|\S+-$", "", line.text) for line in lines)
        self._words = set(re.findall(r"\w+(?:-\w+)*", text.lower()))
        pairs = [pair for pair in pairwise(lines) if pair[0].is_prose and pair[1].is_prose]
        is_justified = 4 * sum(abs(a.box.right - b.box.right) < 1 for a, b in pairs) > len(pairs)
        self._breaks_words = (
            is_justified or sum(a.text[-1] == "-" for a, _ in pairs) > 2 + len(pairs) / 25
        )

    def of(self, lines: Iterable[TextLine], bars: Sequence[Rect] = ()) -> str:
        text = ""
        for line in lines:
            text = self.join(text, _line(line, bars))
        return unicodedata.normalize(
            "NFC", text.replace("\u2018\u2018", "“").replace("\u2019\u2019", "”")
        )

    def join(self, text: str, more: str) -> str:
        start, end = re.search(r"(\w+)-$", text[-60:]), re.match(r"\w+", more)
        if start and end:
            return (text if self._is_compound(start[1], end[0]) else text[:-1]) + more
        is_tight = UNSPACED.match(text[-1:]) or re.search(r"\S[\u2014\u2013/]$", text[-2:])
        return text + more if is_tight or not text else f"{text} {more}"

    def _is_compound(self, start: str, end: str) -> bool:
        if not (start.isalpha() and end.isalpha()) or start[-1].isupper() != end[0].isupper():
            return True
        start, end = start.lower(), end.lower()
        if f"{start}-{end}" in self._words or start + end in self._words:
            return start + end not in self._words
        are_words = min(len(start), len(end)) > 3 and (
            {start, end} <= self._words or not (self._breaks_words or _ENDING.fullmatch(end))
        )
        return are_words or start in ("non", "self", "well")


def _line(line: TextLine, bars: Sequence[Rect]) -> str:
    text = ""
    for is_formula, glyphs in _stretches(line):
        text += " " * glyphs[0].is_spaced
        if is_formula:
            text += f"${Formula(glyphs, bars, line).latex}$"
            continue
        for number, glyph in enumerate(glyphs):
            level = 0 if line.is_turned else level_of(glyph, line.size, line.base)
            letter = (
                glyph.text.translate(_RAISED if level > 0 else _LOWERED) if level else glyph.text
            )
            text += " " * (glyph.is_spaced and number > 0) + letter
    return text.strip()


def _stretches(line: TextLine) -> Iterator[tuple[bool, list[Glyph]]]:
    """A formula is a stretch with letters of a mathematical font, and with no word."""
    glyphs = line.glyphs
    if not any(each.font.is_math for each in glyphs):
        yield False, glyphs
        return
    # One character for each glyph, after a space or a filler.
    shape = "".join(
        (" " if each.is_spaced else "~")
        + (
            "§"
            if _is_variable(each)
            else "0"
            if level_of(each, line.size, line.base)
            else each.text[0]
        )
        for each in glyphs
    )
    names = "|".join(re.sub(r"(\w)(\??)", r"(?:~?\1)\2", name) for name in FUNCTIONS.split("|"))
    name = rf"(?<![^\W\d]~)(?:{names})(?!~[^\W\d])|[^\W\d](?:~[^\W\d])*(?=~\()"
    at = 0
    for found in re.finditer(
        rf"(?:[ ~](?:{name}|[§\d]|[^\w\s\"“”\u2018\u2019?-]|[\u0391-\u03c9\u2126\xb5]))+", shape
    ):
        start, end = found.start() // 2, found.end() // 2
        while start < end and _is_outside(glyphs[start:end], 0):
            start += 1
        while start < end and _is_outside(glyphs[start:end], -1):
            end -= 1
        if any(map(_is_variable, glyphs[start:end])):
            yield from [(False, glyphs[at:start])] * (start > at)
            yield True, glyphs[start:end]
            at = end
    yield from [(False, glyphs[at:])] * (at < len(glyphs))


def _is_variable(glyph: Glyph) -> bool:
    return glyph.font.is_math and (glyph.text[0].isalpha() or glyph.font.is_tall)


def _is_outside(glyphs: list[Glyph], end: int) -> bool:
    """Whether the glyph at that end belongs to the sentence."""
    text, letter = "".join(each.text for each in glyphs), glyphs[end].text
    unclosed = sum(map(text.count, "([")) - sum(map(text.count, ")]"))
    if letter in "([":
        return end < 0 or unclosed > 0
    return (end == 0 or unclosed < 0) if letter in ")]" else letter in ".,;:•"
