"""Measures, draws or reads the PDF on its standard input, as a program that is run for each job.

PDFium is not thread-safe, and a bad file can crash or hang it. A process of its own confines that,
and costs little beside encoding a page. So that it starts quickly, only `lay` imports ours.

    measure SECONDS MOST_PAGES          gives JSON: each page's width and height in points
    draw SECONDS PAGE WIDTH HEIGHT      gives RGB bytes
    read SECONDS PAGE...                gives JSON: each page's text
    lay SECONDS PAGE...                 gives JSON: each page's text as blocks, and its doubts
    turn SECONDS PAGE                   gives JSON: the degrees anticlockwise that right its text
    units SECONDS                       gives JSON: how many points each page's unit is
"""

import ctypes
import json
import math
import mmap
import os
import re
import resource
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

REFUSED = 3  # the exit status with which the output is a reason
MEMORY_BYTES = 4 << 30
_MOST_CHARACTERS = 32_768  # of a page
_MOST_FONTS_NAMED = 3
_WIDE_FONT = b"DejaVu Sans Book"
_IN_WIDE_FONT = re.compile("[\0-\u04ff\u1e00-\u22ff\ufb00-\ufb06]")  # it draws a box for others
_LARGEST_UNIT = 75_000  # as in Acrobat


class _Unreadable(Exception):
    pass


def main(verb: str, seconds: int, *job: int) -> int:
    import pypdfium2

    # Mapped, since other processes share the file's position.
    content = mmap.mmap(sys.stdin.fileno(), 0, access=mmap.ACCESS_COPY)
    # The first also ends a process whose parent has died.
    limits = {resource.RLIMIT_CPU: seconds, resource.RLIMIT_AS: MEMORY_BYTES + len(content)}
    for kind, limit in {**limits, resource.RLIMIT_CORE: 0}.items():
        with suppress(ValueError):  # a lower limit is in force
            resource.setrlimit(kind, (limit, limit))
    try:
        document = _open(content)
        verbs: Any = {"measure": partial(_measure, content), "read": _read, "turn": _turn}
        verbs |= {"draw": partial(_draw, content), "units": partial(_units, content), "lay": _lay}
        output = verbs[verb](document, *job)
    except (_Unreadable, pypdfium2.PdfiumError) as error:
        reason = str(error) if isinstance(error, _Unreadable) else "is damaged"
        sys.stdout.buffer.write(reason.encode())
        return REFUSED
    sys.stdout.buffer.write(output)
    return 0


def _open(content: Any) -> Any:
    import pypdfium2

    try:
        return pypdfium2.PdfDocument((ctypes.c_char * len(content)).from_buffer(content))
    except pypdfium2.PdfiumError as error:
        raw = pypdfium2.raw
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise _Unreadable("is encrypted. Save a copy without its password") from None
        is_empty = error.err_code == raw.FPDF_ERR_SUCCESS
        raise _Unreadable("has no pages" if is_empty else "is damaged or cut short") from None


def _measure(content: Any, document: Any, most_pages: int) -> bytes:
    from pypdfium2 import raw

    # PDFium mends what it can, and would draw the pages that are missing as blank ones.
    is_mended = not raw.FPDF_DocumentHasValidCrossReferenceTable(document)
    if is_mended and content.rfind(b"%%EOF", 0) < content.rfind(b"endobj", 0):
        raise _Unreadable("is cut short")
    if len(document) > most_pages:
        raise _Unreadable(f"has {len(document):,} pages, over the limit of {most_pages:,}")
    return json.dumps([document.get_page_size(page) for page in range(len(document))]).encode()


def _draw(content: Any, document: Any, *job: int) -> bytes:
    pixels, lost = _render(document, *job)
    if lost and all(map(_IN_WIDE_FONT.match, lost)):
        _use_wide_font()
        pixels, lost = _render(_open(content), *job)
    if fonts := sorted(set(lost.values()))[:_MOST_FONTS_NAMED]:
        raise _Unreadable(
            f"has text in {' and '.join(fonts)}, which the file does not embed and this host "
            "cannot draw. Save the PDF with its fonts embedded, or install the font. On Debian "
            "and Ubuntu, fonts-noto-cjk will do for Chinese, Japanese and Korean, and "
            "fonts-dejavu-core for European letters"
        )
    return pixels


def _use_wide_font() -> None:
    """PDFium's own stand-ins have only Western letters. Most hosts have a font with far more."""
    from pypdfium2 import PdfSysfontBase, raw

    class WideStandIn(PdfSysfontBase):
        def MapFont(self, *wanted: Any) -> Any:
            is_text = wanted[3] != raw.FXFONT_SYMBOL_CHARSET
            return super().MapFont(*wanted) or (self.GetFont(None, _WIDE_FONT) if is_text else None)

    WideStandIn().setup()


def _render(document: Any, index: int, width: int, height: int) -> tuple[bytes, dict[str, str]]:
    """With the characters that could not be drawn, and the font of each."""
    from pypdfium2 import PdfBitmap, raw

    document.init_forms()
    page, bitmap = document[index], PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGR)
    bitmap.fill_rect((255, 255, 255, 255), 0, 0, width, height)
    how = bitmap, page, 0, 0, width, height, 0, raw.FPDF_ANNOT | raw.FPDF_REVERSE_BYTE_ORDER
    raw.FPDF_RenderPageBitmap(*how)
    if document.formenv:
        raw.FPDF_RemoveFormFieldHighlight(document.formenv)
        raw.FPDF_FFLDraw(document.formenv, *how)
    # That makes the text of annotations and filled forms the page's own.
    if raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY) == raw.FLATTEN_SUCCESS:
        page.close()
        page = document[index]
    return bytes(bitmap.buffer), dict(_lost_characters(page))


def _shown_characters(page: Any) -> Iterator[tuple[Any, int, Any]]:
    """Each one's text page, index and text object. A scan's hidden text layer has none."""
    from pypdfium2 import raw

    text = page.get_textpage()
    for index in range(text.count_chars()):
        owner = raw.FPDFText_GetTextObject(text, index)
        if owner and _is_shown(owner):
            yield text, index, owner


def _is_shown(run: Any) -> bool:
    from pypdfium2 import raw

    mode, colour = raw.FPDFTextObj_GetTextRenderMode(run), [ctypes.c_uint(1) for _ in "RGBA"]
    raw.FPDFPageObj_GetFillColor(run, *colour)
    if mode == raw.FPDF_TEXTRENDERMODE_FILL:
        return colour[3].value > 0
    return mode not in (raw.FPDF_TEXTRENDERMODE_INVISIBLE, raw.FPDF_TEXTRENDERMODE_CLIP)


def _lost_characters(page: Any) -> Iterator[tuple[str, str]]:
    """PDFium draws nothing for a character that its stand-in for a font lacks."""
    from pypdfium2 import raw

    # A text page leaves out a run with no width, such as one missing letter. A stroke gives it one.
    for run in page.get_objects([raw.FPDF_PAGEOBJ_TEXT]):
        x, _, x_end, _ = run.get_bounds()
        if x_end - x < 0.1 and _is_shown(run):
            raw.FPDFTextObj_SetTextRenderMode(run, raw.FPDF_TEXTRENDERMODE_STROKE)
            raw.FPDFPageObj_SetStrokeWidth(run, 1)
            raw.FPDFPageObj_Transform(run, 1, 0, 0, 1, 0, 0)  # which measures it again
    left, bottom, right, top = page.get_bbox()
    name, size = ctypes.create_string_buffer(128), ctypes.c_size_t()
    for text, index, owner in _shown_characters(page):
        font = raw.FPDFTextObj_GetFont(owner)
        if raw.FPDFFont_GetIsEmbedded(font):
            continue
        code = min(raw.FPDFText_GetUnicode(text, index), sys.maxunicode)
        x, y, x_end, y_end = text.get_charbox(index)
        is_slanted = round(math.degrees(raw.FPDFText_GetCharAngle(text, index))) % 90
        if raw.FPDFText_HasUnicodeMapError(text, index):
            # A glyph's number in the absent font. A byte with no meaning shows in no viewer.
            is_lost = code > 255
        else:
            is_lost = (
                unicodedata.category(chr(code)).startswith(("L", "N", "Sm", "Sc"))
                and (is_slanted or min(x_end - x, y_end - y) < 0.05 * max(x_end - x, y_end - y))
                and not raw.FPDFFont_GetGlyphPath(font, code, 1)
            )
        if (
            is_lost
            and left <= x <= right
            and bottom <= y <= top
            and raw.FPDFFont_GetFontData(font, None, 0, size)
            and size.value  # a Type 3 font has no data, and draws itself
        ):
            raw.FPDFFont_GetBaseFontName(font, name, len(name))
            yield chr(code), f"the font {name.value.decode(errors='replace')!r}"


def _turn(document: Any, index: int) -> bytes:
    from pypdfium2 import raw

    page = document[index]
    angles = (raw.FPDFText_GetCharAngle(text, at) for text, at, _ in _shown_characters(page))
    turns = Counter(
        (90 * round(2 * angle / math.pi) + page.get_rotation()) % 360 for angle in angles
    )
    if not turns:
        return b"null"
    # A scan's only text may be a stamp along its margin.
    for picture in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]):
        x, y, x_end, y_end = picture.get_bounds()
        if (x_end - x) * (y_end - y) > math.prod(page.get_size()) / 2:
            return b"0"
    return json.dumps(next((t for t, n in turns.items() if n > 0.75 * turns.total()), 0)).encode()


def _units(content: Any, document: Any) -> bytes:
    """PDFium does not know of /UserUnit."""
    import logging

    import pypdf

    logging.disable()
    units = [1.0] * len(document)
    with suppress(Exception):  # PDFium mends more than pypdf does
        for index, page in enumerate(pypdf.PdfReader(content).pages):
            if 0 < (unit := float(page.user_unit)) <= _LARGEST_UNIT:
                units[index] = unit
    return json.dumps(units).encode()


def _read(document: Any, *indexes: int) -> bytes:
    texts = (document[index].get_textpage().get_text_range() for index in indexes)
    # A model writes running text, so lines are joined. PDFium marks a hyphen that ends one.
    joined = (" ".join(text[:_MOST_CHARACTERS].replace("\ufffe", "").split()) for text in texts)
    return json.dumps(list(joined)).encode()


def _lay(document: Any, *indexes: int) -> bytes:
    import gc

    from dynamo_mm.media.documents.layout.contents import read_sheet
    from dynamo_mm.media.documents.layout.pages import lay_out

    gc.disable()  # every glyph stays until the end
    document.init_forms()
    sheets = [read_sheet(document, index) for index in indexes]
    return json.dumps(list(lay_out(sheets, indexes))).encode()


if __name__ == "__main__":
    status = main(sys.argv[1], *map(int, sys.argv[2:]))
    sys.stdout.buffer.flush()
    os._exit(status)  # closing a large document is slow
