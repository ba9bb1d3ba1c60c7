"""The pictures that a model reads: a whole page, or regions of one, upright."""

import io
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageOps

from dynamo_mm.config.frontend import MediaPolicy
from dynamo_mm.media import images
from dynamo_mm.media.blob import Blob
from dynamo_mm.media.documents.blocks import Box
from dynamo_mm.media.documents.files import Document
from dynamo_mm.media.lanes import Checkpoint

_MOST_SQUEEZE = 0.08
_MAX_PIXELS = MediaPolicy().max_image_pixels


class PagePicture(NamedTuple):
    image: Image.Image
    turn: int  # that set it upright, in degrees anticlockwise
    draft: str  # what its text layer says, which may be nothing or wrong


def page_of(
    opened: Document | Blob, index: int, edge: int, dpi: float | None, checkpoint: Checkpoint
) -> PagePicture | None:
    """None for a blank page."""
    from dynamo_mm.media.documents.marks import find_marks

    if isinstance(opened, Blob):
        picture = images.decode_page(opened, 0, _MAX_PIXELS)
    else:
        picture = opened.draw(index, opened.size(index, edge, dpi, checkpoint), checkpoint)
    (is_blank, turn), draft = find_marks(picture), ""
    if isinstance(opened, Document) and picture.getcolors(1) is None:
        draft = opened.texts([index], checkpoint)[0]
        if draft and (is_blank or turn is None):
            turn = opened.turn(index, checkpoint)
            is_blank &= turn is None
    return (
        None if is_blank else PagePicture(picture.rotate(turn or 0, expand=True), turn or 0, draft)
    )


def regions_of(
    document: Document,
    index: int,
    boxes: Sequence[Box],
    turn: int,
    edge: int,
    checkpoint: Checkpoint,
) -> list[Image.Image]:
    """Each has a white border in the place of its neighbours."""
    page = document.draw(index, document.size(index, edge, None, checkpoint), checkpoint)
    slack, regions = edge // 700, []
    for box in boxes:
        left, top, right, bottom = (
            round(at * side) for at, side in zip(box, 2 * page.size, strict=True)
        )
        right, bottom = min(right + slack, page.width), min(bottom + slack, page.height)
        region = page.crop((max(left - slack, 0), max(top - slack, 0), right, bottom))
        regions.append(ImageOps.expand(region.rotate(turn, expand=True), edge // 128, "white"))
    return regions


def snug(page: Image.Image, edge: int, tile: int) -> Image.Image:
    """A little narrower, if that spares a row of tiles. A letter page then has 12, and not 16."""
    short = min(page.size) * edge / max(page.size)
    if short < tile or not 0 < short % tile < _MOST_SQUEEZE * short:
        return page
    side = int(min(page.size) * (1 - short % tile / short) + 1e-6)
    size = (side, page.height) if page.width < page.height else (page.width, side)
    return page.resize(size, Image.Resampling.BICUBIC)


def as_png(picture: Image.Image) -> bytes:
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1)
    return file.getvalue()
