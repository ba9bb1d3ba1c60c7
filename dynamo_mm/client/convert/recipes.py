"""How each OCR model is asked for a page, and how its answer becomes Markdown."""

from collections.abc import Callable
from dataclasses import dataclass

from dynamo_mm.errors import StartupError

DEFAULT_MODEL = "ibm-granite/granite-docling-258M"


@dataclass(frozen=True)
class Recipe:
    prompt: str
    to_markdown: Callable[[str], str] = str.strip
    needs_special_tokens: bool = False


def _from_doctags(tags: str) -> str:
    from docling_core.types.doc import DoclingDocument
    from docling_core.types.doc.document import DocTagsDocument

    pages = DocTagsDocument.from_doctags_and_image_pairs([tags], None)
    markdown = DoclingDocument.load_from_doctags(pages).export_to_markdown()
    if not markdown and "<loc_" not in tags and any(map(str.isalnum, tags.replace("doctag", ""))):
        raise ValueError("it has no tags")
    return markdown


# By the `page_format` of a server's model card.
_RECIPES = {
    "doctags": Recipe("Convert this page to docling.", _from_doctags, needs_special_tokens=True),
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
