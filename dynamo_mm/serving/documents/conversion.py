"""One file's way to blocks. The command and the HTTP route differ only in how they ask a model."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from PIL import Image

from dynamo_mm.errors import RequestError
from dynamo_mm.media import images
from dynamo_mm.media.blob import Blob
from dynamo_mm.media.documents.blocks import Block, Ocr, ReadPage
from dynamo_mm.media.documents.files import Document, open_document
from dynamo_mm.media.documents.office import OfficeFile, read_office
from dynamo_mm.media.documents.survey import PageSurvey, survey
from dynamo_mm.media.lanes import Checkpoint, Lane
from dynamo_mm.media.signatures import is_office
from dynamo_mm.offload import run_bounded
from dynamo_mm.serving.documents.model import PageModel, Write
from dynamo_mm.serving.documents.reading import SERVER_FAULTS, read_page
from dynamo_mm.serving.documents.recipes import choose_recipe

Opened = Document | OfficeFile | Blob  # a blob is a picture

_RUN_PAGES = 32  # that are surveyed together, which shows their running headers
_RUNS_AT_ONCE = 4
_USUAL_EDGE = 1684  # for a server that does not say
_FIGURE_EDGE, _VIEW_EDGE = 1684, 1200  # of the page


def open_file(blob: Blob, max_pixels: int, checkpoint: Checkpoint) -> Opened:
    if is_office(blob):
        return read_office(blob)
    if document := open_document(blob, max_pixels, checkpoint):
        return document
    images.count_pixels(blob, max_pixels)  # refuses any other kind of file
    return blob


def count_pages(opened: Opened) -> int:
    if isinstance(opened, OfficeFile):
        return len(opened.pages)
    return 1 if isinstance(opened, Blob) else len(opened.inches)


def chosen_ocr(ocr: Ocr | None, prompt: str | None) -> Ocr:
    """Whoever gives a prompt wants the model's answer to it."""
    return ocr or ("auto" if prompt is None else "always")


def page_size(card: Mapping[str, Any], dpi: float | None) -> tuple[int, float | None]:
    return card.get("page_edge") or _USUAL_EDGE, dpi


def page_model(
    card: Mapping[str, Any], prompt: str | None, dpi: float | None, write: Write
) -> PageModel:
    """By the model's card in `/v1/models`. Raises `StartupError` if it needs a prompt."""
    recipe = choose_recipe(card["id"], card.get("page_format"), prompt)
    return PageModel(recipe, *page_size(card, dpi), card.get("max_model_len"), write)


class Converter:
    """It holds no file, so that thousands can wait for a model."""

    def __init__(self, lane: Lane, max_pixels: int) -> None:
        self.lane, self._max_pixels = lane, max_pixels
        self._surveys: dict[int, PageSurvey] = {}

    async def survey(self, opened: Opened, indexes: Sequence[int], ocr: Ocr) -> list[int]:
        """Comes first, and gives those of the pages that need a model."""
        if isinstance(opened, OfficeFile):
            return []

        async def survey_run(run: Sequence[int]) -> None:
            found = await self.lane.run(partial(survey, opened, run, ocr))
            self._surveys.update(zip(run, found, strict=True))

        count, total = -(-len(indexes) // _RUN_PAGES), len(indexes)
        runs = [indexes[n * total // count : (n + 1) * total // count] for n in range(count)]
        await run_bounded(survey_run, runs, _RUNS_AT_ONCE)
        return [index for index in indexes if self._surveys[index].needs_model]

    async def read(self, opened: Opened, index: int, model: PageModel | None) -> ReadPage:
        """Raises `RequestError` only for one of `SERVER_FAULTS`."""
        if isinstance(opened, OfficeFile):
            return ReadPage(opened.pages[index])
        try:
            return await read_page(opened, self._surveys[index], model, self.lane.run)
        except RequestError as error:
            if error.status in SERVER_FAULTS:
                raise
            return ReadPage([], str(error))

    async def with_figures(self, opened: Opened, page: ReadPage) -> ReadPage:
        """A page that cannot be drawn keeps its text, and a mark in each figure's place."""
        if isinstance(opened, OfficeFile) or not any(map(_lacks_picture, page.blocks)):
            return page
        try:
            blocks = await self.lane.run(partial(self._cut_figures, opened, page.blocks))
        except RequestError:
            return page
        return page._replace(blocks=blocks)

    async def view(self, opened: Opened, index: int) -> bytes | None:
        """The page as a JPEG file, if it can be drawn."""

        def draw(checkpoint: Checkpoint) -> bytes:
            picture, file = self._draw(opened, index, _VIEW_EDGE, checkpoint), io.BytesIO()
            picture.thumbnail((_VIEW_EDGE, _VIEW_EDGE))
            picture.save(file, "JPEG", quality=85)
            return file.getvalue()

        try:
            return None if isinstance(opened, OfficeFile) else await self.lane.run(draw)
        except RequestError:
            return None

    def _cut_figures(
        self, opened: Document | Blob, blocks: list[Block], checkpoint: Checkpoint
    ) -> list[Block]:
        page = self._draw(opened, blocks[0].page - 1, _FIGURE_EDGE, checkpoint)

        def cut(block: Block) -> Block:
            sides = zip(block.box or (), page.size * 2, strict=True)
            left, top, right, bottom = (round(side * whole) for side, whole in sides)
            if right <= left or bottom <= top:
                return block
            picture, file = page.crop((left, top, right, bottom)), io.BytesIO()
            is_photo = picture.getcolors(16_384) is None
            picture.save(file, "JPEG" if is_photo else "PNG", quality=90, compress_level=3)
            return replace(block, image=file.getvalue())

        return [cut(block) if _lacks_picture(block) else block for block in blocks]

    def _draw(self, opened: Opened, index: int, edge: int, checkpoint: Checkpoint) -> Image.Image:
        if isinstance(opened, Document):
            return opened.draw(index, opened.size(index, edge, None), checkpoint)
        assert isinstance(opened, Blob)
        return images.decode_page(opened, 0, self._max_pixels)


def _lacks_picture(block: Block) -> bool:
    return block.kind == "figure" and bool(block.box) and not block.image
