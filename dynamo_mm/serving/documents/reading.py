"""Reads a page: from its text layer, with a model for its hard regions, or with a model alone."""

import asyncio
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from PIL import Image

from dynamo_mm.errors import RequestError
from dynamo_mm.media.blob import Blob
from dynamo_mm.media.documents.blocks import Block, ReadPage, turned
from dynamo_mm.media.documents.files import Document
from dynamo_mm.media.documents.page_pictures import as_png, page_of, regions_of, snug
from dynamo_mm.media.documents.survey import PageSurvey
from dynamo_mm.media.lanes import Checkpoint
from dynamo_mm.serving.documents.model import PageModel

Draw = Callable[[Callable[[Checkpoint], Any]], Awaitable[Any]]  # runs its work in a thread

# These say nothing about the page, so the caller may wait and try again.
SERVER_FAULTS = (401, 429, 502, 503, 504)
_REGION_EDGE = 2048
# Shares of the layer's characters. A formula's may be commands in the model's answer.
_LEAST_OF_TEXT, _LEAST_OF_FORMULA = 0.9, 0.6
_MOST_OF_TEXT = 1.15
# granite-docling often forgets to open the brace of an array's cell that holds only a sign.
_UNOPENED = re.compile(r"& ([=<>]) \}(?= &)")
_TAG = re.compile(r" \\tag\{[^{}]*\}$")


async def read_page(
    opened: Document | Blob, survey: PageSurvey, model: PageModel | None, draw: Draw
) -> ReadPage:
    """Raises `RequestError` for a page that cannot be drawn, unless its layer stands in."""
    layer = survey.layer
    if not (model and survey.needs_model):
        if layer.doubt:
            why = f"The page needs a model, since {layer.doubt}, and OCR is off."
            return _fallen_back(survey, why) if layer.blocks else ReadPage([], why)
        return _with_regions(survey, dict.fromkeys(layer.hard, "OCR is off."))
    try:
        if survey.is_whole or isinstance(opened, Blob):
            page = await _read_whole(opened, survey.index, model, draw)
        else:
            return await _read_regions(opened, survey, model, draw)
    except RequestError as error:
        if error.status in SERVER_FAULTS or not layer.blocks:
            raise
        if not survey.is_whole:
            return _with_regions(survey, dict.fromkeys(layer.hard, str(error)))
        page = ReadPage([], str(error))
    return _fallen_back(survey, page.fault) if page.fault and _has_text(layer.blocks) else page


def _has_text(blocks: Iterable[Block]) -> bool:
    return any(each.text or each.rows for each in blocks if not each.kind.startswith("page_"))


def _fallen_back(survey: PageSurvey, why: str) -> ReadPage:
    """What a scan has for a layer may be no more than a stamp, so that page is still at fault."""
    blocks = [replace(each, read_by="fallback") for each in survey.layer.blocks]
    if survey.layer.is_partial or not _has_text(blocks):
        return ReadPage(blocks, why)
    return ReadPage(blocks, note=why)


def _with_regions(survey: PageSurvey, regions: dict[int, list[Block] | str]) -> ReadPage:
    """Each region has its blocks, or why it has none."""
    blocks: list[Block] = []
    for number, block in enumerate(survey.layer.blocks):
        read = regions.get(number, [block])
        blocks += [replace(block, read_by="fallback")] if isinstance(read, str) else read
    reasons = dict.fromkeys(each for each in regions.values() if isinstance(each, str))
    return ReadPage(blocks, note=" ".join(reasons) or None)


async def _read_whole(
    opened: Document | Blob, index: int, model: PageModel, draw: Draw
) -> ReadPage:
    if not (page := await draw(partial(page_of, opened, index, model.edge, model.dpi))):
        return ReadPage([])
    tile = model.recipe.tile
    picture = await draw(
        lambda _: as_png(snug(page.image, model.edge, tile) if tile else page.image)
    )
    text, fault = await model.read(picture, model.recipe.prompt, page.draft)
    try:
        blocks = await asyncio.to_thread(model.recipe.to_blocks, text, index + 1)
    except ValueError as error:
        return ReadPage([], fault or f"The model's answer could not be read: {error}.")
    return ReadPage([replace(e, box=e.box and turned(e.box, -page.turn)) for e in blocks], fault)


async def _read_regions(
    document: Document, survey: PageSurvey, model: PageModel, draw: Draw
) -> ReadPage:
    layer = survey.layer
    hard = [layer.blocks[number] for number in layer.hard]
    boxes = [each.box for each in hard if each.box]
    pictures = await draw(
        partial(regions_of, document, survey.index, boxes, layer.turn, _REGION_EDGE)
    )
    tasks = [
        asyncio.ensure_future(_read_region(*each, model))
        for each in zip(hard, pictures, strict=True)
    ]
    try:
        return _with_regions(
            survey, dict(zip(layer.hard, await asyncio.gather(*tasks), strict=True))
        )
    finally:
        for task in tasks:
            task.cancel()


async def _read_region(block: Block, picture: Image.Image, model: PageModel) -> list[Block] | str:
    """Or why it could not be read."""
    recipe, own = model.recipe, _text_of([block])
    options: dict[str, Any] = {
        "max_tokens": min(100 + 4 * len(own), (model.max_model_len or 8192) // 2)
    }
    if recipe.tile:
        # Left alone, the model would enlarge a small picture to a page's size and cost.
        tiles = 1 if block.kind == "formula" else math.ceil(max(picture.size) / recipe.tile / 1.3)
        options["mm_processor_kwargs"] = {
            "size": {"longest_edge": min(tiles * recipe.tile, model.edge)}
        }
    prompt = recipe.region_prompts.get(block.kind, recipe.prompt)
    text, fault = await model.read(await asyncio.to_thread(as_png, picture), prompt, **options)
    if fault:
        return fault
    try:
        found = recipe.to_blocks(text, block.page)
    except ValueError as error:
        return f"The model's answer could not be read: {error}."
    found = [each for each in found if each.kind != "figure"]
    if not found or not _agrees(block, found):
        return "The model's answer was far from the page's own text."
    if block.kind == "formula":
        latex = " ".join(each.text.strip("$ \n") for each in found) + "".join(
            _TAG.findall(block.text)
        )
        return [replace(block, text=_UNOPENED.sub(r"& { \1 }", latex), read_by="model")]
    # A crop's edge looks like a page's, but is none.
    kinds = [block.kind if e.kind.startswith("page_") else e.kind for e in found]
    return [replace(e, kind=kind, box=block.box) for e, kind in zip(found, kinds, strict=True)]


def _text_of(blocks: Sequence[Block]) -> str:
    return " ".join(each.text + " ".join(map(" ".join, each.rows)) for each in blocks)


def _agrees(block: Block, found: Sequence[Block]) -> bool:
    """Whether the model has most of the layer's characters, and all of a table's numbers."""
    texts = [re.sub(r"\\[A-Za-z]+", " ", _TAG.sub("", _text_of(each))) for each in ([block], found)]
    own_numbers, numbers = (set(re.findall(r"\d+(?:[.,]\d+)*", text)) for text in texts)
    own, read = (Counter(filter(str.isalnum, unicodedata.normalize("NFKC", e))) for e in texts)
    is_alike = (own & read).total() >= (
        _LEAST_OF_FORMULA if block.kind == "formula" else _LEAST_OF_TEXT
    ) * own.total()
    most = _MOST_OF_TEXT * (own.total() + block.text.count("\ufffd"))
    if block.kind not in ("formula", "table") and read.total() > most:
        return False  # it wrote a line twice, or made one up
    return is_alike and (not block.rows or own_numbers <= numbers)
