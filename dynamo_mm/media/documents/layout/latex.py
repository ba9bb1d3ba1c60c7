"""A formula's glyphs as LaTeX: scripts, limits, fractions and roots, but no matrices."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, groupby

from dynamo_mm.media.documents.layout.sheet import UNKNOWN, Font, Glyph, Rect, TextLine, around

FUNCTIONS = "arg|cosh?|cot|deg|det|dim|exp|gcd|inf|ker|lim|ln|log|max|min|sinh?|sup|tanh?"
_HATS = {"\u0302": "hat", "\u0303": "tilde", "\u0304": "bar", "\u0307": "dot", "\u20d7": "vec"}
# LaTeX's viewers take most other signs as they are.
_COMMANDS = {
    "\u2032": "prime", "\\": "setminus", "·": "cdot", "⋅": "cdot", "\xd7": "times", "√": "surd",
    "\xb5": "mu", "\u2206": "Delta", "\u2126": "Omega", "\u03d5": "phi", "\u03c6": "varphi",
    "\u03f5": "epsilon", "\u03b5": "varepsilon", "\u0338": "not", "∑": "sum", "∏": "prod",
    "∫": "int", "≤": "leq", "≥": "geq", "∈": "in", "∞": "infty", "∂": "partial", "∇": "nabla",
    "→": "to", "\u223c": "sim", "\u2223": "mid",
}  # fmt: skip
_SIGNS = {each: f"\\{each}" for each in "{}%#&_$"} | {"\u2212": "-", "\u2217": "*"}
_SIGNS |= {sign: f"\\{name} " for sign, name in _COMMANDS.items()}
_ALPHABETS = (
    ("msbm|bbm|dsrom", "mathbb"),
    ("cmb?sy|symbols|eusm|rsfs|[tp]xsy", "mathcal"),
    ("eufm", "mathfrak"),
)
_SMALL = 0.87  # of the size of its line
_BUILT = Font("", False, False, False, True, False)  # of a glyph that stands for a whole fraction
_OPERATORS = "∑∏∫∮\u22c3⋂"
_LOOSE_ACCENT = re.compile("[\u02c6-\u02df\u0300-\u036f\u20d0-\u20ff\xa8\xaf\xb4]")


def level_of(glyph: Glyph, size: float, base: float) -> int:
    """1 for a superscript and -1 for a subscript."""
    slack = (0.2 if glyph.font is _BUILT else 0.08) * size
    if glyph.size > _SMALL * size or abs(glyph.base - base) < slack:
        return 0
    return 1 if glyph.base < base else -1


class Formula:
    """`bars` are the page's level rules, and `line` is the one that it lies in, if any."""

    def __init__(
        self, glyphs: Sequence[Glyph], bars: Sequence[Rect], line: TextLine | None = None
    ) -> None:
        box = around(each.box for each in glyphs)
        own = [bar for bar in bars if box.grown(2).holds(bar) and 2 < bar.width < box.width + 9]
        self.box = around([box, *own])
        self.is_sure = True  # that every glyph has its meaning and its place
        self.latex = self._row(list(glyphs), sorted(own, key=lambda bar: -bar.width), line)
        self.is_sure &= UNKNOWN not in self.latex and not _LOOSE_ACCENT.search(self.latex)

    def _row(self, glyphs: list[Glyph], bars: list[Rect], line: TextLine | None = None) -> str:
        while bars:
            bar = bars[0]
            inner = [each for each in bars[1:] if bar.left <= each.x <= bar.right]
            bars = [each for each in bars[1:] if each not in inner]
            glyphs = self._with_bar(glyphs, bar, inner)
        size, base = (line.size, line.base) if line else _axis(glyphs)
        text = ""
        for level, group in groupby(
            _from_the_left(glyphs, size, base), lambda e: level_of(e, size, base)
        ):
            part = list(group)
            if level:
                self.is_sure &= bool(text)
                text += f"{'^' if level > 0 else '_'}{{{self._row(part, [])}}}"
                continue
            self.is_sure &= all(
                abs(e.base - base) < 0.4 * size or e.text in _OPERATORS for e in part
            )
            text += _signs(part)
        # Two scripts of one kind in a row are a sign of rows that were mixed.
        self.is_sure &= not re.search(r"([_^])\{[^{}]*\}[_^]\{[^{}]*\}\1", text)
        text = re.sub(r"\. ?\. ?\.", r"\\dots ", re.sub(r"(\\cdot +){3}", r"\\cdots ", text))
        return re.sub(r" (?=[ _^])", "", text).strip()

    def _with_bar(self, glyphs: list[Glyph], bar: Rect, inner: list[Rect]) -> list[Glyph]:
        """One glyph takes the place of those that the bar is over or under."""
        own = [each for each in glyphs if bar.left <= each.box.x <= bar.right]
        rest = [each for each in glyphs if not bar.left <= each.box.x <= bar.right]
        above = [each for each in own if each.box.y < bar.y]
        below = [each for each in own if each.box.y >= bar.y]
        if not below:
            self.is_sure &= not above
            return glyphs
        text = self._row(below, [each for each in inner if each.y > bar.y])
        size, base = _axis(below)
        roots = [e for e in rest if e.text == "√" and abs(e.box.right - bar.left) < size / 3]
        if above:
            over = self._row(above, [each for each in inner if each.y < bar.y])
            size = max(each.size for each in own)
            text, base = rf"\frac{{{over}}}{{{text}}}", bar.y + size / 4
        else:
            text = rf"\sqrt{{{text}}}" if roots else rf"\overline{{{text}}}"
            rest = [each for each in rest if each not in roots]
        box = around([bar, *(each.box for each in own)])
        return [*rest, replace(own[0], text=text, box=box, base=base, size=size, font=_BUILT)]


def _axis(glyphs: Sequence[Glyph]) -> tuple[float, float]:
    """The size and the base line of what is no script."""
    plain = [e for e in glyphs if not e.font.is_tall and e.text not in _OPERATORS] or glyphs
    size = max(each.size for each in plain)
    bases = Counter(round(each.base, 1) for each in plain if each.size > _SMALL * size)
    return size, bases.most_common(1)[0][0]


def _from_the_left(glyphs: list[Glyph], size: float, base: float) -> list[Glyph]:
    """A script stays in one piece, and an operator's limits follow it."""
    levels: dict[int, list[list[Glyph]]] = {-1: [], 0: [], 1: []}
    for glyph in sorted(glyphs, key=lambda each: round(each.box.left, 1)):
        units = levels[level := level_of(glyph, size, base)]
        if level and units and glyph.box.left - max(e.box.right for e in units[-1]) < size / 4:
            units[-1].append(glyph)
        else:
            units.append([glyph])

    def place(unit: list[Glyph]) -> float:
        box = around(each.box for each in unit)
        if not level_of(unit[0], size, base):
            return round(box.left, 1)
        over = [e for (e,) in levels[0] if box.left < e.box.x < box.right]
        owners = [e for e in over if e.text in _OPERATORS or _is_upright_letter(e)]
        return max((round(each.box.left, 1) + 0.01 for each in owners), default=box.left)

    return list(chain(*sorted(levels[0] + levels[-1] + levels[1], key=place)))


def _signs(glyphs: list[Glyph]) -> str:
    text = ""
    for is_word, group in groupby(glyphs, _is_upright_letter):
        part = list(group)
        if not is_word:
            text += "".join(" " * each.is_spaced + _sign(each) for each in part)
            continue
        style = "mathbf" if part[0].font.is_bold else "mathrm"
        for word in re.findall(r" ?\w+", "".join(" " * e.is_spaced + e.text for e in part)):
            if re.fullmatch(FUNCTIONS, word.strip()):
                text += rf"\{word.strip()} "
            else:
                text += (
                    rf"\text{{{word} }}"
                    if word[2:] and word[0] == " "
                    else rf"\{style}{{{word.strip()}}}"
                )
    return text


def _is_upright_letter(glyph: Glyph) -> bool:
    is_letter = glyph.text.isascii() and glyph.text.isalpha()
    return is_letter and not (glyph.font.is_math or glyph.font.is_italic)


def _sign(glyph: Glyph) -> str:
    if glyph.font is _BUILT:
        return glyph.text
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
