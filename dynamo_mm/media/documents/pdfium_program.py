"""Measures, draws or reads the PDF on its standard input, as a program that is run for each job.

PDFium is not thread-safe, and a bad file can crash or hang it. A process of its own confines that,
and costs little beside encoding a page. So that it starts quickly, it imports nothing of ours.

    measure SECONDS MOST_PAGES          gives JSON: each page's width and height in points
    draw SECONDS PAGE WIDTH HEIGHT      gives RGB bytes
    read SECONDS PAGE...                gives JSON: each page's text
"""

import ctypes
import json
import mmap
import os
import resource
import sys
from contextlib import suppress
from functools import partial
from typing import Any

REFUSED = 3  # the exit status with which the output is a reason
MEMORY_BYTES = 4 << 30
_MOST_CHARACTERS = 32_768  # of a page


class _Refusal(Exception):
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
        output = verbs[verb](document, *job)
    except (_Refusal, pypdfium2.PdfiumError) as error:
        reason = str(error) if isinstance(error, _Refusal) else "is damaged"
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
            raise _Refusal("is encrypted. Save a copy without its password") from None
        is_empty = error.err_code == raw.FPDF_ERR_SUCCESS
        raise _Refusal("has no pages" if is_empty else "is damaged or cut short") from None


def _measure(content: Any, document: Any, most_pages: int) -> bytes:
    from pypdfium2 import raw

    # PDFium mends what it can, and would draw the pages that are missing as blank ones.
    is_mended = not raw.FPDF_DocumentHasValidCrossReferenceTable(document)
    if is_mended and content.rfind(b"%%EOF", 0) < content.rfind(b"endobj", 0):
        raise _Refusal("is cut short")
    if len(document) > most_pages:
        raise _Refusal(f"has {len(document):,} pages, over the limit of {most_pages:,}")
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
    return bytes(bitmap.buffer)


def _read(document: Any, *indexes: int) -> bytes:
    texts = (document[index].get_textpage().get_text_range() for index in indexes)
    # A model writes running text, so lines are joined. PDFium marks a hyphen that ends one.
    joined = (" ".join(text[:_MOST_CHARACTERS].replace("\ufffe", "").split()) for text in texts)
    return json.dumps(list(joined)).encode()


if __name__ == "__main__":
    status = main(sys.argv[1], *map(int, sys.argv[2:]))
    sys.stdout.buffer.flush()
    os._exit(status)  # closing a large document is slow
