"""How each OCR model is asked for a page, and how its answer becomes Markdown."""

from collections.abc import Callable
from dataclasses import dataclass

from dynamo_mm.client.convert import doctags
from dynamo_mm.errors import StartupError

DEFAULT_MODEL = "ibm-granite/granite-docling-258M"


@dataclass(frozen=True)
class Recipe:
    prompt: str
    to_markdown: Callable[[str], str] = str.strip
    needs_special_tokens: bool = False


# By the `page_format` of a server's model card.
_RECIPES = {
    "doctags": Recipe(
        "Convert this page to docling.", doctags.to_markdown, needs_special_tokens=True
    ),
    "lighton_ocr": Recipe(""),
    "paddleocr_vl": Recipe("OCR:"),
    "glm_ocr": Recipe("Text Recognition:"),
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
