"""The pieces that every API's messages and tools are made of."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field

from dynamo_mm.errors import RequestError
from dynamo_mm.media.parts import Kind, MediaPart
from dynamo_mm.media.uploads import is_file_id
from dynamo_mm.serving.ask import Function
from dynamo_mm.serving.body import Body, Label, note_ignored

MAX_MESSAGES = 10_000
MAX_TOOLS = 512

Detail = Literal["auto", "low", "high", "original"]
FunctionName = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.:-]{1,128}$")]


def _checked_file_id(given: str) -> str:
    if given and not is_file_id(given):
        raise ValueError("This is no id of a file that was uploaded to this server's /v1/files")
    return given


FileId = Annotated[str, AfterValidator(_checked_file_id)]


class FileData(Body):
    file_data: str = ""
    file_id: FileId = ""
    detail: Detail = "auto"

    @property
    def url(self) -> str:
        """OpenAI's reference calls the data base64, and its guides send a data URL."""
        is_bare = self.file_data and ":" not in self.file_data[:8]
        return "data:;base64," + self.file_data if is_bare else self.file_data or self.file_id


class FunctionDefinition(Body):
    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def read(self) -> Function:
        return Function(self.name, self.description, self.parameters, self.strict)


class HostedTool(BaseModel):
    """One that the provider would run. No model is told of it."""

    type: Label

    def model_post_init(self, context: Any, /) -> None:
        note_ignored("tools", self.type)


def media_part(
    kind: Kind,
    source: str | Mapping[str, str],
    param: str,
    uuid: str | None = None,
    detail: str = "auto",
    *,
    is_file: bool = False,
) -> MediaPart:
    if not (source or uuid):
        raise RequestError(f"{param} has neither data nor a uuid.", param=param)
    return MediaPart(kind, source, uuid, detail, param, is_file)
