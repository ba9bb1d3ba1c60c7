"""The form of `POST /v1/audio/transcriptions`, and its replies."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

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
    timestamp_granularities: Items[Literal["segment"]] = Field(default_factory=list)
    stream: bool = Field(False, json_schema_extra={"const": False})
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    cache_salt: Label | None = None

    @field_validator("stream")
    @classmethod
    def _refuse_stream(cls, stream: bool) -> bool:
        if stream:
            raise ValueError("A transcript is not streamed")
        return stream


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
    task: Literal["transcribe"] | None = None
    language: str | None = None
    duration: float | None = None
    segments: list[Segment] | None = None
