"""What a file is, by its first bytes."""

from dynamo_mm.media.blob import Blob

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_STILL_STARTS = (b"\xff\xd8\xff", b"\x89PNG", *_TIFF_STARTS, b"BM")
_STILL_BRANDS = (b"heic", b"heix", b"mif1", b"avif", b"WEBP")
_ANIMATION_BRANDS = (b"hevc", b"hevx", b"msf1", b"avis")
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


def document_hint(blob: Blob) -> str:
    """A sentence to add to a refusal, for what people often send by mistake."""
    head = blob.head(512).lower()
    return next(
        (f" It looks like {kind}." for sign, kind in _DOCUMENTS.items() if sign in head), ""
    )
