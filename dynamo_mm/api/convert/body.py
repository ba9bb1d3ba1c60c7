"""The form of `POST /v1/convert`."""

from typing import Annotated, Any

from aiohttp import web
from pydantic import Field

from dynamo_mm.api.common.parts import FileId
from dynamo_mm.api.http.forms import load_file_form
from dynamo_mm.api.http.site import SITE
from dynamo_mm.media.documents.blocks import Ocr
from dynamo_mm.media.documents.chunks import CHUNK_CHARACTERS, LEAST_CHUNK_CHARACTERS
from dynamo_mm.media.documents.outputs import Format
from dynamo_mm.media.page_choice import PageChoice
from dynamo_mm.serving.body import Label
from dynamo_mm.serving.documents.conversion import chosen_ocr
from dynamo_mm.serving.documents.served import DocumentAsk
from dynamo_mm.serving.options import ModelRequest


class ConvertRequest(ModelRequest):
    file: Any = Field(None, json_schema_extra={"type": "string", "format": "binary"})
    file_id: FileId = ""
    format: Format = "markdown"
    ocr: Ocr | None = None
    prompt: str | None = None
    pages: str | None = None
    dpi: Annotated[float, Field(gt=0)] | None = None
    chunk_size: int = Field(CHUNK_CHARACTERS, ge=LEAST_CHUNK_CHARACTERS, lt=2**31)
    page_images: bool = False
    stream: bool = False
    cache_salt: Label | None = None

    def ask(self) -> DocumentAsk:
        return DocumentAsk(
            self.file,
            PageChoice.read(self.pages, self.dpi, ""),
            chosen_ocr(self.ocr, self.prompt),
            self.prompt,
            self,
            self.cache_salt,
            with_figures=self.stream or self.format != "chunks",
            with_views=self.page_images,
        )


async def load_form(request: web.Request, kind: type[ConvertRequest]) -> ConvertRequest:
    return await load_file_form(request, kind, request.app[SITE].config.media.max_file_size_mb)
