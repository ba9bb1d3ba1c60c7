"""What lines say, as plain text with formulas between dollars."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, pairwise

from dynamo_mm.media.documents.layout.sheet import UNSPACED, Glyph, Line, Rect, around

FUNCTIONS = "arg|cosh?|cot|deg|det|dim|exp|gcd|inf|ker|lim|ln|log|max|min|sinh?|sup|tanh?"
# Of the letters, those that mark a table's notes and no ordinal.
_RAISED = str.maketrans("0123456789+-\u2212abc", "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁻ᵃᵇᶜ")
_LOWERED = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")
_HATS = dict(
    zip("\u0302\u0303\u0304\u0307\u0308", ("hat", "tilde", "bar", "dot", "ddot"), strict=True)
)
# LaTeX's viewers take most other signs as they are.
_SIGNS = {each: f"\\{each}" for each in "{}%#&_$"} | {
    "\u2212": "-", "\u2217": "*", "\u2032": r"\prime ", "\\": r"\setminus ", "·": r"\cdot ",
    "\xb5": r"\mu ", "\u2206": r"\Delta ", "\u2126": r"\Omega ", "√": r"\surd ", "\u0338": r"\not ",
    "\u03d5": r"\phi ", "\u03c6": r"\varphi ", "\u03f5": r"\epsilon ", "\u03b5": r"\varepsilon ",
    "∑": r"\sum ", "∏": r"\prod ", "∫": r"\int ", "≤": r"\leq ", "≥": r"\geq ", "∈": r"\in ",
    "\xd7": r"\times ", "∞": r"\infty ", "∂": r"\partial ", "→": r"\to ", "∇": r"\nabla ",
}  # fmt: skip
_ALPHABETS = (
    ("msbm|bbm|dsrom", "mathbb"),
    ("cmb?sy|symbols|eusm|rsfs|[tp]xsy", "mathcal"),
    ("eufm", "mathfrak"),
)
_ENDING = re.compile(r"\w{0,3}(?:[st]ions?|ments?|ness|ture|ble|ty|ly|al|[ae]nce|ive|ous)|\wing")
_SMALL = 0.87  # of the size of its line


class Wording:
    """`lines` are all that are known of the document. They tell which hyphens belong to words."""

    def __init__(self, lines: Sequence[Line]) -> None:
        text = " ".join(re.sub(r"^\S+|\S+-$", "", line.text) for line in lines)
        self._words = set(re.findall(r"\w+(?:-\w+)*", text.lower()))
        pairs = [pair for pair in pairwise(lines) if pair[0].is_prose and pair[1].is_prose]
        is_justified = 4 * sum(abs(a.box.right - b.box.right) < 1 for a, b in pairs) > len(pairs)
        self._breaks_words = (
            is_justified or sum(a.text[-1] == "-" for a, _ in pairs) > 2 + len(pairs) / 25
        )

    def of(self, lines: Iterable[Line], bars: Sequence[Rect] = ()) -> str:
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


def _line(line: Line, bars: Sequence[Rect]) -> str:
    text = ""
    for is_formula, glyphs in _stretches(line):
        text += " " * glyphs[0].is_spaced
        if is_formula:
            text += f"${latex(glyphs, bars, line)}$"
            continue
        for number, glyph in enumerate(glyphs):
            level = 0 if line.is_turned else _level(glyph, line.size, line.base)
            letter = (
                glyph.text.translate(_RAISED if level > 0 else _LOWERED) if level else glyph.text
            )
            text += " " * (glyph.is_spaced and number > 0) + letter
    return text.strip()


def _level(glyph: Glyph, size: float, base: float) -> int:
    """1 for a superscript and -1 for a subscript."""
    if glyph.size > _SMALL * size or abs(glyph.base - base) < 0.08 * size:
        return 0
    return 1 if glyph.base < base else -1


def _stretches(line: Line) -> Iterator[tuple[bool, list[Glyph]]]:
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
            if _level(each, line.size, line.base)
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


def latex(glyphs: Sequence[Glyph], bars: Sequence[Rect], line: Line | None = None) -> str:
    """Reads scripts and plain fractions. `bars` are the page's level rules."""
    lead = max(glyphs, key=lambda each: round(each.size))
    size, base = (line.size, line.base) if line else (lead.size, lead.base)
    box = around(each.box for each in glyphs).grown(2)
    own = [bar for bar in bars if box.holds(bar) and bar.width <= box.width]
    own.sort(key=lambda bar: -bar.width)

    def place(glyph: Glyph) -> Rect | int:
        over = (bar for bar in own if bar.left <= glyph.box.x <= bar.right)
        return next(over, None) or _level(glyph, size, base)

    # A browser draws scripts and fractions after the rest of their line.
    units: list[list[Glyph]] = []
    for glyph in glyphs:
        last = units[-1][-1] if units else None
        where = place(glyph)
        if (
            last
            and where
            and where == place(last)
            and (isinstance(where, Rect) or glyph.box.near(last.box, size / 2, size))
        ):
            units[-1].append(glyph)
        else:
            units.append([glyph])
    units.sort(key=lambda unit: round(min(each.box.left for each in unit), 1))

    text = ""
    for where, group in groupby(chain(*units), place):
        part = list(group)
        if isinstance(where, Rect):
            others = [bar for bar in own if bar != where]
            sides = [
                [g for g in part if (g.box.y < where.y) == is_above] for is_above in (True, False)
            ]
            above, below = (latex(side, others) if side else "" for side in sides)
            if above and below:
                text += rf"\frac{{{above}}}{{{below}}}"
            elif text.endswith(_SIGNS["√"]):
                text = text.removesuffix(_SIGNS["√"]) + rf"\sqrt{{{below}}}"
            else:
                text += above or rf"\overline{{{below}}}"
        elif where:
            text += f"{'^' if where > 0 else '_'}{{{latex(part, own)}}}"
        else:
            text += _signs(part)
    return re.sub(r" (?=[ _^}])", "", text).strip()


def _signs(glyphs: list[Glyph]) -> str:
    text = ""
    for is_word, group in groupby(glyphs, _is_upright_letter):
        part = list(group)
        if not is_word:
            text += "".join(" " * each.is_spaced + _sign(each) for each in part)
            continue
        word = "".join(" " * each.is_spaced + each.text for each in part)
        style = "mathbf" if part[0].font.is_bold else "text" if " " in word[1:] else "mathrm"
        is_function = re.fullmatch(FUNCTIONS, word.strip())
        text += rf"\{word.strip()} " if is_function else rf"\{style}{{{word.strip()}}}"
    return text


def _is_upright_letter(glyph: Glyph) -> bool:
    is_letter = glyph.text.isascii() and glyph.text.isalpha()
    return is_letter and not (glyph.font.is_math or glyph.font.is_italic)


def _sign(glyph: Glyph) -> str:
    letter, mark = glyph.text[0], glyph.text[1:]
    name = unicodedata.name(letter, "")
    if name.startswith("MATHEMATICAL ITALIC") or letter == "\u210e":
        letter = unicodedata.normalize("NFKC", letter)
    greek = re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(letter, ""))
    if letter in _SIGNS:
        letter = _SIGNS[letter]
    elif greek and (greek[1] == "SMALL" or letter in "ΓΔΘΛΞΠΣΦΨΩ"):
        name = greek[2].lower().replace("lamda", "lambda")
        letter = f"\\{name if greek[1] == 'SMALL' else name.title()} "
    elif letter.isalpha():
        styles = (style for fonts, style in _ALPHABETS if re.search(fonts, glyph.font.name, re.I))
        letter = next((rf"\{style}{{{letter}}}" for style in styles), letter)
    return rf"\{_HATS[mark]}{{{letter}}}" if mark in _HATS else letter + mark
