"""What a file is, by its first bytes."""

from dynamo_mm.media.blob import Blob

_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free")
_IMAGE_BRANDS = (b"hei", b"hev", b"mif", b"msf", b"avi")
_STILL_STARTS = (b"\xff\xd8\xff", b"\x89PNG")
_STILL_BRANDS = (b"heic", b"heix", b"mif1", b"avif", b"WEBP")
_MATROSKA = b"\x1a\x45\xdf\xa3"
_DOCUMENTS = {b"html": "a web page", b"<svg": "an SVG drawing", b"%pdf": "a PDF document"}


def is_video(blob: Blob) -> bool:
    """A GIF can be either, and counts as an image."""
    head = blob.head(12)
    if head[4:8] in _FIRST_BOXES:
        return not head[8:].startswith(_IMAGE_BRANDS)
    return head.startswith(_MATROSKA) or head[8:] == b"AVI "


def is_still_image(blob: Blob) -> bool:
    """FFmpeg would open a HEIC photo as a clip, and show just one of its tiles."""
    head = blob.head(12)
    return head.startswith(_STILL_STARTS) or head[8:] in _STILL_BRANDS


def document_hint(blob: Blob) -> str:
    """A sentence to add to a refusal, for what people often send by mistake."""
    head = blob.head(512).lower()
    return next(
        (f" It looks like {kind}." for sign, kind in _DOCUMENTS.items() if sign in head), ""
    )
