"""The form of `POST /v1/audio/transcriptions` and `translations`, and their replies."""

from typing import Annotated, Literal

from pydantic import Field

from dynamo_mm.server.schema.base import Items, Label
from dynamo_mm.server.schema.options import ModelRequest
from dynamo_mm.server.schema.replies import Reply


class TranscriptionRequest(ModelRequest):
    # Its content is read apart, since it may be large.
    file: str = Field(json_schema_extra={"format": "binary"})
    language: Annotated[str, Field(max_length=64)] = ""
    prompt: str = ""
    temperature: float = Field(0.0, ge=0, le=1)
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: Items[Literal["segment", "word"]] = Field(default_factory=list)
    stream: bool = False
    chunking_strategy: Literal["auto"] = "auto"
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    cache_salt: Label | None = None


class Word(Reply):
    word: str
    start: float
    end: float


class Segment(Reply):
    id: int
    seek: int  # where its window starts, in hundredths of a second
    start: float
    end: float
    text: str
    tokens: list[int]
    # The rest are those of its window.
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


class AudioUsage(Reply):
    type: Literal["duration"]
    seconds: int


class TranscriptReply(Reply):
    text: str
    usage: AudioUsage
    # With verbose_json.
    task: Literal["transcribe", "translate"] | None = None
    language: str | None = None
    duration: float | None = None
    segments: list[Segment] | None = None
    words: list[Word] | None = None
