"""The form of `POST /v1/audio/transcriptions` and `/v1/audio/translations`."""

from typing import Annotated, Any, ClassVar, Literal

from aiohttp import web
from pydantic import AliasChoices, Field

from dynamo_mm.api.common.parts import FileId
from dynamo_mm.api.http.forms import load_file_form
from dynamo_mm.api.http.site import SITE
from dynamo_mm.errors import RequestError
from dynamo_mm.media.blob import check_file_size
from dynamo_mm.serving.ask import SpeechAsk
from dynamo_mm.serving.body import Items, Label, refused
from dynamo_mm.serving.options import ModelRequest
from dynamo_mm.serving.service import Service

TASKS = ("transcribe",)


class TranscriptionRequest(ModelRequest):
    task: ClassVar[str] = "transcribe"
    unserved = refused("include known_speaker_names known_speaker_references to_language")

    file: Any = Field(None, json_schema_extra={"type": "string", "format": "binary"})
    file_id: FileId = ""
    language: Annotated[str, Field(max_length=64)] = ""
    languages: Items[Annotated[str, Field(max_length=64)]] = Field(default_factory=list)
    prompt: str = ""
    keywords: str | Items[str] = Field("", validation_alias=AliasChoices("keywords", "hotwords"))
    temperature: float = Field(0.0, ge=0, le=1)
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: Items[Literal["segment", "word"]] = Field(default_factory=list)
    stream: bool = False
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    cache_salt: Label | None = None

    def ask(self, service: Service) -> SpeechAsk:
        check_file_size(self.file.size, service.config.media.max_file_size_mb)
        kind, wanted = self.response_format, self.timestamp_granularities
        if (wanted and kind in ("json", "text")) or ("word" in wanted and kind != "verbose_json"):
            raise RequestError(
                "timestamp_granularities needs the response_format verbose_json.",
                param="timestamp_granularities",
            )
        if self.stream and kind in ("srt", "vtt"):
            raise RequestError(f"A stream cannot have the response_format {kind}.", param="stream")
        words = self.keywords if isinstance(self.keywords, str) else ", ".join(self.keywords)
        return SpeechAsk(
            self.file,
            self.task,
            self.language or (self.languages[0] if len(self.languages) == 1 else ""),
            f"{self.prompt} {words}".strip(),  # of a long prompt, the end is kept
            self.temperature,
            self.seed,
            self.cache_salt,
            times_words="word" in wanted or kind in ("srt", "vtt"),
            rates_silence=kind == "verbose_json",
        )


class TranslationRequest(TranscriptionRequest):
    task = "translate"


async def load_form(request: web.Request, kind: type[TranscriptionRequest]) -> TranscriptionRequest:
    # The form may name its model after the file.
    site = request.app[SITE]
    able = [each.config for each in site.catalog.serving if each.task in TASKS] or [site.config]
    largest = max(each.media.max_file_size_mb for each in able)
    return await load_file_form(request, kind, largest)
