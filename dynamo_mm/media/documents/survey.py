"""Decides, without a model, what each page's own text gives and what a model must read."""

from collections.abc import Sequence
from dataclasses import dataclass

from dynamo_mm.config.extras import require_extra
from dynamo_mm.media.blob import Blob
from dynamo_mm.media.documents.blocks import Ocr
from dynamo_mm.media.documents.files import Document, Layer
from dynamo_mm.media.lanes import Checkpoint


@dataclass(frozen=True)
class PageSurvey:
    index: int
    layer: Layer
    ocr: Ocr

    @property
    def is_whole(self) -> bool:
        """Whether it is the whole page that a model should read, or only its hard regions."""
        return self.ocr == "always" or self.layer.doubt is not None

    @property
    def needs_model(self) -> bool:
        return self.ocr != "never" and (self.is_whole or bool(self.layer.hard))


def survey(
    opened: Document | Blob, indexes: Sequence[int], ocr: Ocr, checkpoint: Checkpoint
) -> list[PageSurvey]:
    """A blob is a picture. Pages that are surveyed together show their running headers."""
    layers = [Layer()] if isinstance(opened, Blob) else opened.layers(indexes, checkpoint)
    found = [PageSurvey(index, layer, ocr) for index, layer in zip(indexes, layers, strict=True)]
    if any(each.needs_model and each.is_whole for each in found):
        require_extra("convert", "reading scans and whole pages with a model")
    return found
