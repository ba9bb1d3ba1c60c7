"""Takes a page's glyphs and drawings from PDFium."""

import ctypes
import math
import re
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean
from typing import Any

from pypdfium2 import PdfBitmap, PdfMatrix, raw

from dynamo_mm.media.documents.layout.sheet import UNKNOWN, Font, Glyph, Rect, Sheet, around

_BOLD = re.compile(r"bold|black|heavy|demi|-medi$|-mediital|bx|cmb\d|[.-]bi?$|-bd|T[BZ]I?$", re.I)
_ITALIC = re.compile(r"ital|obli|cmti|cmmi|[.-]b?it?$", re.I)
_FIXED = re.compile(r"mono(?!type)|courier|consol|menlo|typewriter|nimbusmon|tt\d|txtt|code", re.I)
_TALL = re.compile(r"cmex|mathext|[tp]xex|mtex|euex", re.I)
_MATH = re.compile(r"math|cmmi|cmb?sy|ms[ab]m|eu[fs]m|rsfs|[tp]x(mi|sy)|mt(mi|sy)|bbm|dsrom", re.I)
_DINGBATS = re.compile(r"dings|dingbat|symbol|awesome", re.I)
# TeX's fonts often come with no meanings, but their glyphs have fixed numbers.
_LIGATURES = ["ff", "fi", "fl", "ffi", "ffl"]
_TEX_TEXT = dict(zip([*range(11, 16), *range(27, 32)], 2 * _LIGATURES, strict=True))
_TEX_TEXT |= {16: "“", 17: "”", 18: "„", 21: "\u2013", 22: "\u2014", 25: "\u0131", 136: "•"}
_TEX_SIGNS = {0: "\u2212", 48: "\u2032", 54: "\u0338", 107: "‖"}
_TEX_TALL = {
    code: meaning
    for meaning, codes in {
        "(": b"\0\20\22 ", ")": b"\1\21\23!", "[": b'\2\24"h', "]": b"\3\25#i", "{": b"\10\32(n",
        "}": b"\11\33)o", "|": b"\f", "∑": b"PX", "∏": b"QY", "∫": b"RZ", "⋃": b"S[", "⋂": b"T\\",  # noqa: RUF001
        "√": b"pqrs", "\u02c6": b"bcd", "\u02dc": b"efg",
    }.items()
    for code in codes
}  # fmt: skip
_NOT_MATH = re.compile("(?![§¨¬¯°±µ¶·\xd7÷])[\xa1-\xff]")  # some programs cut Greek down to these
_LINE_END_HYPHENS = (2, 0xAD, 0xFFFE)
_RULE_WIDTH = 2.5
_MOST_SEGMENTS = 4000
_MOST_GLYPHS = 200_000
_WHITE = 250
PAGE_PICTURE = 0.6  # of a page's area


@dataclass
class _Run:
    """What the glyphs of one text object share."""

    font: Font
    size: float
    angle: int  # degrees anticlockwise
    is_hidden: bool
    is_white: bool
    draws_itself: bool  # a Type 3 font, whose size means nothing


def read_sheet(document: Any, index: int) -> Sheet:
    page = document[index]
    # That makes the text of annotations and filled forms the page's own.
    if raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY) == raw.FLATTEN_SUCCESS:
        page.close()
        page = document[index]
    text = page.get_textpage()
    owners = [
        ctypes.addressof(owner.contents)
        if (owner := raw.FPDFText_GetTextObject(text.raw, at))
        else 0
        for at in range(min(text.count_chars(), _MOST_GLYPHS))
    ]
    runs = {
        owner: _run(text.raw, at)
        for owner, at in {o: n for n, o in enumerate(owners)}.items()
        if owner
    }
    angles = Counter(round(runs[owner].angle / 90) % 4 * 90 for owner in owners if owner)
    angle = max(angles, key=angles.__getitem__, default=page.get_rotation())
    upright = PdfMatrix().rotate(angle, ccw=False).scale(1, -1)
    left, top, right, bottom = upright.on_rect(*page.get_bbox())
    upright = upright.translate(-left, -top)
    sheet = Sheet(Rect(0, 0, right - left, bottom - top), (page.get_rotation() - angle) % 360)

    drawn: list[_Run] = []
    for each, kind, matrix in _objects(page.raw, upright, is_page=True):
        if kind == raw.FPDF_PAGEOBJ_TEXT:
            drawn += filter(None, [runs.get(ctypes.addressof(each.contents))])
        elif not (box := _bounds(each, matrix, sheet.box)):
            continue
        elif kind == raw.FPDF_PAGEOBJ_PATH:
            _add_path(sheet, each, box, _matrix(each).multiply(matrix))
        elif min(box.width, box.height) < _RULE_WIDTH:
            sheet.rules.append(box)
        elif kind == raw.FPDF_PAGEOBJ_SHADING:
            sheet.panels.append(box)
        else:
            sheet.pictures.append(box)
            if drawn and box.area > PAGE_PICTURE * sheet.box.area and _is_opaque(page, each):
                for run in drawn:
                    run.is_hidden = True

    sheet.rules = _whole_rules(sheet.rules)
    grounds = sheet.panels + sheet.pictures + sheet.shapes
    by_font = defaultdict(list)
    for glyph, run in _glyphs(text.raw, [runs.get(owner) for owner in owners], upright, angle):
        if sheet.box.holds(glyph.box):
            is_unseen = run.is_white and not any(each.holds(glyph.box) for each in grounds)
            (sheet.hidden if run.is_hidden or is_unseen else sheet.glyphs).append(glyph)
            by_font[run.font, run.size, run.draws_itself].append(glyph)
    for (_, _, draws_itself), glyphs in by_font.items():
        _measure_pitch(glyphs)
        if draws_itself:
            _mend_size(glyphs)
    text.close()
    page.close()
    return sheet


def _run(text: Any, at: int) -> _Run:
    owner, matrix = raw.FPDFText_GetTextObject(text, at), raw.FS_MATRIX()
    raw.FPDFText_GetMatrix(text, at, matrix)
    font, buffer = raw.FPDFTextObj_GetFont(owner), ctypes.create_string_buffer(128)
    raw.FPDFFont_GetBaseFontName(font, buffer, len(buffer))
    name = buffer.value.decode(errors="replace").rpartition("+")[2]
    mode, (*colour, alpha) = raw.FPDFTextObj_GetTextRenderMode(owner), _colour(owner)
    is_filled = mode == raw.FPDF_TEXTRENDERMODE_FILL
    is_bold = bool(_BOLD.search(name)) or mode == raw.FPDF_TEXTRENDERMODE_FILL_STROKE
    traits = (bool(each.search(name)) for each in (_ITALIC, _FIXED, _MATH, _TALL))
    is_italic, is_fixed, is_math, is_tall = traits
    size = raw.FPDFText_GetFontSize(text, at)
    height = abs(matrix.a * matrix.d - matrix.b * matrix.c) / (math.hypot(matrix.a, matrix.b) or 1)
    return _Run(
        Font(
            name or str(font and ctypes.addressof(font.contents)),
            is_bold,
            is_italic,
            is_fixed,
            is_math or is_tall,
            is_tall,
        ),
        max(abs(size) * height, 0.1),
        round(math.degrees(math.atan2(matrix.b * size, matrix.a * size))),
        mode == raw.FPDF_TEXTRENDERMODE_INVISIBLE or (is_filled and not alpha),
        is_filled and min(colour) > _WHITE,
        not name,
    )


def _colour(each: Any, get: Any = raw.FPDFPageObj_GetFillColor) -> list[int]:
    parts = [ctypes.c_uint(1) for _ in "RGBA"]
    get(each, *parts)
    return [part.value for part in parts]


def _glyphs(
    text: Any, runs: list[_Run | None], upright: PdfMatrix, angle: int
) -> Iterator[tuple[Glyph, _Run]]:
    a, b, c, d, e, f = upright.get()
    loose, x, y = raw.FS_RECTF(), ctypes.c_double(), ctypes.c_double()
    tight = [ctypes.c_double() for _ in range(4)]
    is_spaced, high = False, 0
    for at, run in enumerate(runs):
        code = raw.FPDFText_GetUnicode(text, at)
        if 0xD800 <= code < 0xDC00:
            high = code
            continue
        if high and 0xDC00 <= code < 0xE000:
            code = 0x10000 + ((high - 0xD800) << 10) + code - 0xDC00
        letter, high = chr(min(code, sys.maxunicode)), 0
        if run and (run.font.is_math or not " " <= letter <= "~"):
            letter = _meaning(text, at, letter, run.font)
        if not run or not letter.strip():
            # PDFium also sees the end of a line after a superscript, so its place decides.
            is_spaced |= bool(letter) and letter not in "\r\n"
            continue
        raw.FPDFText_GetLooseCharBox(text, at, loose)
        raw.FPDFText_GetCharOrigin(text, at, x, y)
        one, other = a * loose.left + c * loose.top + e, a * loose.right + c * loose.bottom + e
        base, size = b * x.value + d * y.value + f, run.size
        box = Rect(min(one, other), base - 0.78 * size, max(one, other), base + 0.22 * size)
        is_turned = 10 < (run.angle - angle) % 360 < 350
        if is_turned or run.font.is_tall or letter == "√":  # the last two hang from their origin
            raw.FPDFText_GetCharBox(text, at, *tight)
            box = Rect(*upright.on_rect(*(tight[n].value for n in (0, 2, 1, 3))))
            base = box.y + size / 4
        yield Glyph(letter, box, base, size, run.font, is_spaced, is_turned), run
        is_spaced = False


def _meaning(text: Any, at: int, letter: str, font: Font) -> str:
    code, kind = ord(letter), unicodedata.category(letter)
    if raw.FPDFText_IsGenerated(text, at):
        return letter
    is_unmapped = raw.FPDFText_HasUnicodeMapError(text, at)
    if font.is_tall and (is_unmapped or (letter.isascii() and letter.isalpha())):
        return _TEX_TALL.get(code, UNKNOWN)
    if font.is_math and is_unmapped and not (letter.isascii() and letter.isupper()):
        return _TEX_SIGNS.get(code, UNKNOWN) if "sy" in font.name.lower() else UNKNOWN
    if font.is_math and _NOT_MATH.match(letter):
        return UNKNOWN
    if code in _LINE_END_HYPHENS:
        return "-"
    if kind == "Co" and _DINGBATS.search(font.name):
        return "•"
    if is_unmapped and code in _TEX_TEXT and not font.is_math:
        return _TEX_TEXT[code]
    if letter.isspace() or kind == "Cf" or 0xFE00 <= code <= 0xFE0F:
        return letter if letter.isspace() or code in (0x200C, 0x200D) else ""
    if kind.startswith("C") or (is_unmapped and code > 255):
        return UNKNOWN
    is_ligature = "\ufb00" <= letter <= "\ufdff" or "\ufe70" <= letter <= "\ufefc"
    return unicodedata.normalize("NFKC", letter) if is_ligature else letter


def _measure_pitch(glyphs: list[Glyph]) -> None:
    """Not every font of fixed width says so in its name."""
    steps = {
        one.text: other.box.left - one.box.left
        for one, other in pairwise(glyphs[:200])
        if one.text.isascii()
        and one.text.islower()
        and other.text.islower()
        and not other.is_spaced
        and one.base == other.base
    }
    usual = sorted(steps.values())
    if len(usual) > 4 and steps.keys() & set("ilt") and usual[-1] < 1.3 * usual[0]:
        font = glyphs[0].font._replace(is_fixed=True)
        for each in glyphs:
            each.font = font


def _mend_size(glyphs: list[Glyph]) -> None:
    size = max(2 * fmean(each.box.width for each in glyphs), 0.1)
    if not 0.4 < glyphs[0].size / size < 2.5:
        for each in glyphs:
            each.size = size
            each.box = each.box._replace(
                top=each.base - 0.78 * size, bottom=each.base + 0.22 * size
            )


def _objects(parent: Any, matrix: PdfMatrix, is_page: bool) -> Iterator[tuple[Any, int, PdfMatrix]]:
    """In the order in which they are drawn, each with its kind and its parent's matrix."""
    count = raw.FPDFPage_CountObjects if is_page else raw.FPDFFormObj_CountObjects
    get = raw.FPDFPage_GetObject if is_page else raw.FPDFFormObj_GetObject
    for number in range(count(parent)):
        kind = raw.FPDFPageObj_GetType(each := get(parent, number))
        if kind == raw.FPDF_PAGEOBJ_FORM:
            yield from _objects(each, _matrix(each).multiply(matrix), is_page=False)
        else:
            yield each, kind, matrix


def _matrix(each: Any) -> PdfMatrix:
    raw.FPDFPageObj_GetMatrix(each, matrix := raw.FS_MATRIX())
    return PdfMatrix.from_raw(matrix)


def _bounds(each: Any, matrix: PdfMatrix, page: Rect) -> Rect | None:
    raw.FPDFPageObj_GetBounds(each, *(sides := [ctypes.c_float() for _ in range(4)]))
    left, top, right, bottom = matrix.on_rect(*(side.value for side in sides))
    box = Rect(max(left, 0), max(top, 0), min(right, page.right), min(bottom, page.bottom))
    return box if box.width >= 0 and box.height >= 0 else None


def _is_opaque(page: Any, picture: Any) -> bool:
    """A watermark lies over its page too."""
    if raw.FPDFPageObj_HasTransparency(picture):
        return False
    bitmap = raw.FPDFImageObj_GetRenderedBitmap(page.pdf, page, picture)
    if not bitmap or raw.FPDFBitmap_GetFormat(bitmap) != raw.FPDFBitmap_BGRA:
        return True
    alphas = bytes(PdfBitmap.from_raw(bitmap).buffer)[3::4]
    return alphas.count(255) > 0.9 * len(alphas)


def _add_path(sheet: Sheet, path: Any, box: Rect, matrix: PdfMatrix) -> None:
    fill, stroke = ctypes.c_int(), ctypes.c_int()
    raw.FPDFPath_GetDrawMode(path, fill, stroke)
    *colour, alpha = _colour(path)
    is_filled = fill.value and alpha and min(colour) <= _WHITE
    if not (is_filled or (stroke.value and _colour(path, raw.FPDFPageObj_GetStrokeColor)[3])):
        return
    if (outlines := _square_outlines(path, matrix)) is None:
        is_rule = min(box.width, box.height) < _RULE_WIDTH < max(box.width, box.height) / 4
        (sheet.rules if is_rule else sheet.shapes).append(box)
        return
    for edges in outlines:
        whole = around(edges)
        if min(whole.width, whole.height) < _RULE_WIDTH:
            sheet.rules.append(whole)
            continue
        sheet.panels += [whole] * bool(is_filled)
        sheet.rules += edges * bool(stroke.value)


def _whole_rules(rules: list[Rect]) -> list[Rect]:
    """A table's may be drawn cell by cell."""
    level = sorted((e for e in rules if e.width >= e.height), key=lambda e: (round(e.y), e.left))
    upright = sorted((e for e in rules if e.width < e.height), key=lambda e: (round(e.x), e.top))
    found = []
    for pieces, reach in ((level, (1.5, 0.1)), (upright, (0.1, 1.5))):
        wholes: list[Rect] = []
        for piece in pieces:
            is_one = wholes and wholes[-1].near(piece, *reach)
            wholes.append(around((wholes.pop(), piece)) if is_one else piece)
        found += wholes
    return found


def _square_outlines(path: Any, matrix: PdfMatrix) -> list[list[Rect]] | None:
    """The edges of each part of a path, or None if any is curved or slanted."""
    if (count := raw.FPDFPath_CountSegments(path)) > _MOST_SEGMENTS:
        return None
    parts: list[list[tuple[float, float]]] = [[]]
    x, y = ctypes.c_float(), ctypes.c_float()
    for number in range(count):
        kind = raw.FPDFPathSegment_GetType(segment := raw.FPDFPath_GetPathSegment(path, number))
        raw.FPDFPathSegment_GetPoint(segment, x, y)
        point = matrix.on_point(x.value, y.value)
        if kind == raw.FPDF_SEGMENT_MOVETO:
            parts.append([])
        elif kind == raw.FPDF_SEGMENT_BEZIERTO or any(
            min(abs(point[0] - u), abs(point[1] - v)) > 0.3 for u, v in parts[-1][-1:]
        ):
            return None
        parts[-1].append(point)
    return [
        [around((Rect(*one, *one), Rect(*other, *other))) for one, other in pairwise(points)]
        for points in parts
        if points[1:]
    ]
