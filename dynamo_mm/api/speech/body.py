"""The body of `POST /v1/audio/speech`."""

from typing import Annotated, Literal

from pydantic import Field

from dynamo_mm.serving.ask import VoiceAsk
from dynamo_mm.serving.body import Body, Label, refused
from dynamo_mm.serving.options import ModelRequest
from dynamo_mm.serving.service import Service
from dynamo_mm.serving.voice import Clauses

SPEECH_RATE = 24_000


class NamedVoice(Body):
    id: Label


class SpeechRequest(ModelRequest):
    unserved = refused("instructions", "A Piper voice has one manner of speaking.")

    input: Annotated[str, Field(pattern=r"\S", max_length=100_000)]
    voice: Label | NamedVoice = ""
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] = "mp3"
    speed: float = Field(1.0, ge=0.25, le=4)
    stream_format: Literal["audio", "sse"] = "audio"

    def ask(self, service: Service) -> VoiceAsk:
        speaker = self.voice if isinstance(self.voice, str) else self.voice.id
        clauses = list(Clauses().feed(self.input, final=True))
        return VoiceAsk(clauses, speaker, self.speed, SPEECH_RATE)
