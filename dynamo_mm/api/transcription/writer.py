"""The replies of `/v1/audio/transcriptions` and `/v1/audio/translations`."""

import math
from typing import Any, Literal

from dynamo_mm.api.common.replies import ReplySchema
from dynamo_mm.api.http.endpoint import Endpoint, Writer
from dynamo_mm.api.http.wording import Text, long_event
from dynamo_mm.api.transcription.body import (
    TASKS,
    TranscriptionRequest,
    TranslationRequest,
    load_form,
)
from dynamo_mm.api.transcription.subtitles import subtitles
from dynamo_mm.serving.run import Run
from dynamo_mm.serving.service import Service
from dynamo_mm.serving.speech.transcription import Heard, Passage, Segment


class Word(ReplySchema):
    word: str
    start: float
    end: float


class AudioUsage(ReplySchema):
    type: Literal["duration"]
    seconds: int


class TranscriptReply(ReplySchema):
    text: str
    usage: AudioUsage
    # With verbose_json.
    task: Literal["transcribe", "translate"] | None = None
    language: str | None = None
    duration: float | None = None
    segments: list[Segment] | None = None
    words: list[Word] | None = None


class _TranscriptWriter(Writer):
    def __init__(self, service: Service, run: Run, request: TranscriptionRequest) -> None:
        self._task, self._format = request.task, request.response_format
        self._has_words = "word" in request.timestamp_granularities
        self._whole = Passage()

    def is_slow(self, events: list[Passage | Heard], /) -> bool:
        return len(events) > 2

    def whole(self, events: list[Passage | Heard], /) -> dict[str, Any] | str:
        self.events(events)
        if self._format == "text":
            return self._whole.text.strip() + "\n"
        if self._format in ("srt", "vtt"):
            return subtitles(self._whole.words, self._format)
        usage = {"type": "duration", "seconds": math.ceil(self._heard.seconds)}
        return self._summary() | {"usage": usage}

    def events(self, events: list[Passage | Heard], /) -> Text:
        deltas = []
        for event in events:
            if isinstance(event, Heard):
                self._heard = event
                continue
            text = event.text if self._whole.segments else event.text.lstrip()
            deltas.append(_event("delta", {"delta": text, **self._times(event)}))
            self._whole.extend(event)
        return deltas

    def closing(self) -> Text:
        return _event("done", self._summary())

    def _summary(self) -> dict[str, Any]:
        about = {
            "task": self._task,
            "language": self._heard.language,
            "duration": self._heard.seconds,
        }
        times = self._times(self._whole)
        return {"text": self._whole.text.strip(), **(about | times if times else {})}

    def _times(self, passage: Passage) -> dict[str, Any]:
        if self._format != "verbose_json":
            return {}
        times: dict[str, Any] = {"segments": map(vars, passage.segments)}
        if self._has_words:
            times["words"] = (
                {"word": word.text.strip(), "start": word.start, "end": word.end}
                for word in passage.words
            )
        return times


def _event(kind: str, fields: dict[str, Any]) -> Text:
    return long_event({"type": f"transcript.text.{kind}", **fields})


TRANSCRIPTIONS, TRANSLATIONS = (
    Endpoint(name, "transcr-", body, _TranscriptWriter, TASKS, load_form)
    for name, body in (
        ("transcriptions", TranscriptionRequest),
        ("translations", TranslationRequest),
    )
)
