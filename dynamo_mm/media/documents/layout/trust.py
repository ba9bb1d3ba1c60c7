"""Whether a page's text layer says what the page shows."""

import re

from dynamo_mm.media.documents.layout.contents import PAGE_PICTURE
from dynamo_mm.media.documents.layout.sheet import UNKNOWN, Glyph, Rect, Sheet

_FEW_GLYPHS = 40  # a stamp or a page's number
_MANY_SHAPES = 100  # as when letters are drawn as outlines
_LEAST_VOWELS = 0.27  # of the letters. English has 0.4
_SAMPLE = 150  # characters, below which their shares say nothing


def doubt_about(sheet: Sheet) -> str | None:
    """Why the page needs a model, if it does."""
    if is_garbled(sheet.glyphs):
        return "its text layer is garbled"
    page = sheet.box
    inner = Rect(0.08 * page.right, 0.1 * page.bottom, 0.92 * page.right, 0.9 * page.bottom)
    shown = sum(inner.holds(each.box) for each in sheet.glyphs)
    if sheet.pictures and len(sheet.hidden) > max(shown, _FEW_GLYPHS):
        return "its text layer is hidden"
    is_covered = sum(each.area for each in sheet.pictures) > PAGE_PICTURE * page.area
    if shown < _FEW_GLYPHS and (is_covered or len(sheet.shapes) > max(_MANY_SHAPES, 20 * shown)):
        return "it is a scan or a picture"
    is_drawn = sheet.pictures or sheet.shapes or sheet.panels or sheet.rules
    return "it has no text layer" if is_drawn and not sheet.glyphs else None


def is_garbled(glyphs: list[Glyph]) -> bool:
    """A font with a wrong table of meanings gives signs, or letters that no language has so."""
    text = "".join(each.text for each in glyphs if not each.font.is_math)
    text = re.sub(r"([-._=*·…])\1{2,}", "", text)  # leaders and lines
    if text.count(UNKNOWN) > max(2, len(text) / 10):
        return True
    if len(text) < _SAMPLE:
        return False

    def count(pattern: str) -> int:
        return len(re.findall(pattern, text))

    words = "".join(" " * each.is_spaced + each.text for each in glyphs if not each.font.is_fixed)
    long = "".join(re.findall("[A-Za-z]{4,}", words)).lower()
    is_wordy = len(long) > max(_SAMPLE, len(text) / 3) and len(set(long)) > 12  # unlike DNA
    is_unspeakable = is_wordy and sum(map(long.count, "aeiouy")) < _LEAST_VOWELS * len(long)
    is_signs = count(r"[!\"#$%&'*+/;<=>?@^`~]") > 0.35 * len(text)
    return is_unspeakable or is_signs or count("[\xa1-\xff]") > len(text) / 2
