"""How each OCR model is asked for a page or a region, and how its answer becomes blocks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from dynamo_mm.errors import StartupError
from dynamo_mm.media.documents.blocks import Block, Kind
from dynamo_mm.serving.documents import doctags

DEFAULT_MODEL = "ibm-granite/granite-docling-258M"


def _as_written(text: str, page: int) -> list[Block]:
    return [Block("markdown", page, None, "model", text.strip())] * bool(text.strip())


@dataclass(frozen=True)
class Recipe:
    prompt: str
    to_blocks: Callable[[str, int], list[Block]] = _as_written
    needs_special_tokens: bool = False
    region_prompts: Mapping[Kind, str] = field(default_factory=dict)  # where they are not `prompt`
    tile: int | None = None  # the side of the squares that the model cuts a picture into


# By the `page_format` of a server's model card.
_RECIPES = {
    "doctags": Recipe(
        "Convert this page to docling.",
        doctags.to_blocks,
        needs_special_tokens=True,
        region_prompts={"formula": "Convert formula to LaTeX.", "table": "Convert table to OTSL."},
        tile=512,
    ),
    "lighton_ocr": Recipe(""),
    "paddleocr_vl": Recipe("OCR:", region_prompts={"formula": "Formula Recognition:"}),
    "glm_ocr": Recipe("Text Recognition:", region_prompts={"formula": "Formula Recognition:"}),
}


def choose_recipe(model: str, page_format: str | None, prompt: str | None) -> Recipe:
    if prompt is not None:
        return Recipe(prompt)
    if page_format not in _RECIPES:
        raise StartupError(
            f"{model} is not a known OCR model: give a prompt, such as "
            '"Write out this page as Markdown."'
        )
    return _RECIPES[page_format]
