"""Measures, draws or reads the PDF on its standard input, as a program that is run for each job.

PDFium is not thread-safe, and a bad file can crash or hang it. A process of its own confines that,
and costs little beside encoding a page. So that it starts quickly, it imports nothing of ours.

    measure SECONDS MOST_PAGES          gives JSON: each page's width and height in points
    draw SECONDS PAGE WIDTH HEIGHT      gives RGB bytes
    read SECONDS PAGE...                gives JSON: each page's text
    turn SECONDS PAGE                   gives JSON: the degrees anticlockwise that right its text
    units SECONDS                       gives JSON: how many points each page's unit is
"""

import ctypes
import json
import math
import mmap
import os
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
        verbs: Any = {"measure": partial(_measure, content), "draw": _draw, "read": _read}
        verbs |= {"turn": _turn, "units": partial(_units, content)}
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


def _draw(document: Any, index: int, width: int, height: int) -> bytes:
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
    if fonts := sorted(set(_missing_fonts(page)))[:_MOST_FONTS_NAMED]:
        raise _Unreadable(
            f"has text in {' and '.join(fonts)}, which the file does not embed and this host "
            "cannot draw. Save the PDF with its fonts embedded, or install the font. For Chinese, "
            "Japanese and Korean, Debian's and Ubuntu's fonts-noto-cjk will do"
        )
    return bytes(bitmap.buffer)


def _shown_characters(page: Any) -> Iterator[tuple[Any, int, Any]]:
    """Each one's text page, index and text object. A scan's hidden text layer has none."""
    from pypdfium2 import raw

    text = page.get_textpage()
    for index in range(text.count_chars()):
        owner = raw.FPDFText_GetTextObject(text, index)
        if owner and raw.FPDFTextObj_GetTextRenderMode(owner) != raw.FPDF_TEXTRENDERMODE_INVISIBLE:
            yield text, index, owner


def _missing_fonts(page: Any) -> Iterator[str]:
    """PDFium draws nothing for a character that its stand-in for a font lacks."""
    from pypdfium2 import raw

    # A text page leaves out a run with no width, such as one missing letter. A stroke gives it one.
    for run in page.get_objects([raw.FPDF_PAGEOBJ_TEXT]):
        x, _, x_end, _ = run.get_bounds()
        is_shown = raw.FPDFTextObj_GetTextRenderMode(run) != raw.FPDF_TEXTRENDERMODE_INVISIBLE
        if x_end - x < 0.1 and is_shown:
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
        if (
            unicodedata.category(chr(code)).startswith(("L", "N", "Sm", "Sc"))
            and (is_slanted or min(x_end - x, y_end - y) < 0.05 * max(x_end - x, y_end - y))
            and left <= x <= right
            and bottom <= y <= top
            and not raw.FPDFFont_GetGlyphPath(font, code, 1)
            and raw.FPDFFont_GetFontData(font, None, 0, size)
            and size.value  # a Type 3 font has no data, and draws itself
        ):
            raw.FPDFFont_GetBaseFontName(font, name, len(name))
            yield f"the font {name.value.decode(errors='replace')!r}"


def _turn(document: Any, index: int) -> bytes:
    from pypdfium2 import raw

    page = document[index]
    angles = (raw.FPDFText_GetCharAngle(text, at) for text, at, _ in _shown_characters(page))
    turns = Counter(
        (90 * round(2 * angle / math.pi) + page.get_rotation()) % 360 for angle in angles
    )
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


if __name__ == "__main__":
    status = main(sys.argv[1], *map(int, sys.argv[2:]))
    sys.stdout.buffer.flush()
    os._exit(status)  # closing a large document is slow
