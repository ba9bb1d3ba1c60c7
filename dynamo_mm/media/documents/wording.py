"""A document's own text, as a prompt has it."""

from collections.abc import Sequence

from dynamo_mm.config.frontend import MediaPolicy
from dynamo_mm.errors import RequestError, too_long
from dynamo_mm.media.blob import Blob
from dynamo_mm.media.documents.files import open_document
from dynamo_mm.media.documents.markdown import to_markdown
from dynamo_mm.media.documents.office import read_office
from dynamo_mm.media.lanes import Checkpoint
from dynamo_mm.media.limits import CHARACTERS_PER_TOKEN
from dynamo_mm.media.page_choice import PageChoice
from dynamo_mm.media.parts import PreparedMedia
from dynamo_mm.media.signatures import is_office
from dynamo_mm.models.media import Layout

_PAGES_AT_ONCE = 64


def page_wording(index: int, text: str) -> str:
    return f"<!-- page {index + 1} -->\n{text}\n\n"


def text_item(
    blob: Blob, choice: PageChoice, policy: MediaPolicy, context: int, checkpoint: Checkpoint
) -> tuple[PreparedMedia]:
    """Of an Office file, or of a PDF for a model that cannot see its pages. It has no tiles."""
    texts: list[str] = []
    if is_office(blob):
        pages = read_office(blob).pages
        indexes = choice.indexes(len(pages))
        blocks = [block for index in indexes for block in pages[index]]
        cells = [cell for block in blocks for row in block.rows for cell in row]
        _check_length([*cells, *(block.text for block in blocks)], context)
        texts = [to_markdown(pages[index]) for index in indexes]
    else:
        document = open_document(blob, policy.max_image_pixels, checkpoint)
        assert document
        indexes = choice.indexes(len(document.inches))
        for start in range(0, len(indexes), _PAGES_AT_ONCE):
            texts += document.trusted_texts(indexes[start : start + _PAGES_AT_ONCE], checkpoint)
            _check_length(texts, context)
        if not any(texts):
            raise RequestError(
                "The PDF has no text that can be trusted, and this model cannot see its pages. "
                "`dynamo-mm convert` reads scans."
            )
    pairs = zip(indexes, texts, strict=True)
    wording = "".join(page_wording(index, text or "[No readable text]") for index, text in pairs)
    return (PreparedMedia(b"", Layout("text", ()), (), (), 0, wording=wording),)


def _check_length(texts: Sequence[str], context: int) -> None:
    """So that a file that is far too long costs little."""
    if (least := sum(map(len, texts)) // CHARACTERS_PER_TOKEN) > context:
        advice = " Choose fewer pages with media_io_kwargs.document's pages."
        raise RequestError(f"{too_long(f'over {least}', context)}{advice}")
