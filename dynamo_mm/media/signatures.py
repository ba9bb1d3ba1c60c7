"""What a file is, by its first bytes."""

import codecs
import re

from dynamo_mm.media.blob import Blob

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_STILL_STARTS = (b"\xff\xd8\xff", b"\x89PNG", *_TIFF_STARTS, b"BM")
_STILL_BRANDS = (b"heic", b"heix", b"mif1", b"avif", b"WEBP")
_ANIMATION_BRANDS = (b"hevc", b"hevx", b"msf1", b"avis")
_ZIP, _OLD_OFFICE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
# By the names and types of an archive's first members.
_ARCHIVES = {
    b"application/epub+zip": "an EPUB book",
    b"application/vnd.oasis.opendocument": "an OpenDocument file",
    b"word/": "a Word document",
    b"ppt/": "a PowerPoint presentation",
    b"xl/w": "an Excel workbook",
}
_HTML = re.compile(
    r"(?is)(?:\s|<\?xml[^>]*>|<!--.*?-->)*+<(?:!doctype\s+html|html|head|body|meta|title|link"
    r"|style|script|h[1-6]|p|div|span|table|ul|ol|section|article|main|header|pre|center)[\s>/]"
)
_DOCUMENTS = {b"html": "a web page", b"<svg": "an SVG drawing", b"%pdf": "a PDF document"}


def is_still_image(blob: Blob) -> bool:
    """FFmpeg would open a HEIC photo as a clip, and show just one of its tiles."""
    head = blob.head(12)
    return head.startswith(_STILL_STARTS) or head[8:] in _STILL_BRANDS


def is_image(blob: Blob) -> bool:
    """An animation can be either an image or a clip, and counts as an image."""
    head = blob.head(12)
    return is_still_image(blob) or head.startswith(b"GIF8") or head[8:] in _ANIMATION_BRANDS


def is_tiff(blob: Blob) -> bool:
    return blob.head(4) in _TIFF_STARTS


def is_pdf(blob: Blob) -> bool:
    """Viewers let up to 1,024 bytes come before the header. An archive may start with one too."""
    head = blob.head(1024)
    return b"%PDF-" in head and not (is_image(blob) or head.startswith(b"PK"))


def is_torch_file(blob: Blob) -> bool:
    """An archive whose first member is a pickle. Office files and books are archives too."""
    head = blob.head(1024)
    name = head[30 : 30 + int.from_bytes(head[26:28], "little")]
    return head.startswith(_ZIP) and name.lower().endswith(b".pkl")


def is_office(blob: Blob) -> bool:
    """Or a book or a web page. Only its reader can tell it from another archive."""
    head = blob.head(8192)
    if head.startswith((_ZIP, _OLD_OFFICE, b"{\\rtf")):
        return not is_torch_file(blob)
    is_wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return bool(_HTML.match(head.decode("utf-16" if is_wide else "utf-8-sig", "replace")))


def document_hint(blob: Blob) -> str:
    """A sentence to add to a refusal, for what people often send by mistake."""
    head, advice = blob.head(65_536), "which only a chat model reads, in a file part."
    if head.startswith(_ZIP):
        found = [(head.find(sign), kind) for sign, kind in _ARCHIVES.items() if sign in head]
        kind = f"{min(found)[1]}, {advice}" if found else "a ZIP archive. Unpack it first."
        return f" It looks like {kind}"
    if head.startswith((_OLD_OFFICE, b"{\\rtf")):
        return f" It looks like an Office document, {advice}"
    kinds = (kind for sign, kind in _DOCUMENTS.items() if sign in head[:512].lower())
    return next((f" It looks like {kind}." for kind in kinds), "")
