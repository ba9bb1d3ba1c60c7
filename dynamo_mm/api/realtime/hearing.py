"""A session's incoming sound: its decoding, and the transcript of each turn."""

import asyncio
import binascii
import hashlib
from contextlib import suppress
from typing import Any

import numpy as np

from dynamo_mm.api.realtime.body import LiveTranscription, SoundFormat
from dynamo_mm.api.realtime.line import LiveLine, new_id, worded
from dynamo_mm.errors import RequestError
from dynamo_mm.media.blob import Blob
from dynamo_mm.media.pcm import Resampler, as_wav, from_g711
from dynamo_mm.media.turns import TurnBuffer
from dynamo_mm.media.voice import RATE
from dynamo_mm.offload import offload
from dynamo_mm.serving.ask import SpeechAsk
from dynamo_mm.serving.run import Run
from dynamo_mm.serving.service import Service
from dynamo_mm.serving.speech.captions import Captions
from dynamo_mm.serving.speech.transcription import Passage, Segment

TRANSCRIBE = ("transcribe",)
_READING_STEP = RATE  # of new sound, between two readings of an open turn


class Microphone:
    """From a client's base64 to samples at `RATE`. A sample may be cut between two events."""

    def __init__(self, form: SoundFormat) -> None:
        self.form = form
        self._resampler = Resampler(form.hertz, RATE)
        self._odd = b""

    def decode(self, text: str, *, last: bool = False) -> np.ndarray:
        try:
            data = self._odd + binascii.a2b_base64(text, strict_mode=True)
        except ValueError as error:
            raise RequestError(f"The audio is not valid base64: {error}.", param="audio") from None
        if self.form.law:
            return self._resampler.convert(from_g711(data, self.form.law), last=last)
        self._odd = data[len(data) // 2 * 2 :]
        return self._resampler.convert(np.frombuffer(data, "<i2", len(data) // 2), last=last)


class Hearing:
    """One turn. Without `wishes` it is transcribed only for the chat model, and nothing is told."""

    def __init__(
        self, line: LiveLine, wishes: LiveTranscription | None, item_id: str = "", index: int = 0
    ) -> None:
        self.item_id = item_id or new_id("item")
        self._line, self._index = line, index
        self._is_told, self._wishes = wishes is not None, wishes or LiveTranscription()
        self._captions = Captions()
        self._reading: asyncio.Task[None] | None = None
        self._read_up_to = 0

    def follow(self, buffer: TurnBuffer) -> None:
        """In a pause nothing is begun, since it would be in the way of the turn's last reading."""
        is_due = buffer.is_voiced and len(buffer) - self._read_up_to >= _READING_STEP
        if self._is_told and is_due and (self._reading is None or self._reading.done()):
            self._read_up_to = len(buffer)
            self._reading = self._line.begin(self._caption(buffer.samples(self._captions.first)))

    def stop(self) -> None:
        if self._reading:
            self._reading.cancel()

    async def finish(self, samples: np.ndarray, part: dict[str, Any]) -> None:
        """Puts the transcript in `part`. It is read as a file is, whatever has been shown."""
        try:
            async with self._line.running(self._wishes.model, TRANSCRIBE) as work:
                segments = await self._read(*work, samples)
        except RequestError as error:
            if not self._is_told:
                raise
            self._tell("failed", error=worded(error))
            return
        text = part["transcript"] = "".join(segment.text for segment in segments).strip()
        if rest := await offload(len(text) > 1000, lambda: self._captions.finish(text)):
            self._tell("delta", delta=rest)
        usage = {"type": "duration", "seconds": len(samples) / RATE}
        self._tell("completed", transcript=text, usage=usage)

    async def _caption(self, samples: np.ndarray) -> None:
        with suppress(RequestError):  # the last reading would meet it too, and tell
            async with self._line.running(self._wishes.model, TRANSCRIBE, is_counted=False) as work:
                if text := self._captions.advance(await self._read(*work, samples)):
                    self._tell("delta", delta=text)

    async def _read(self, service: Service, run: Run, samples: np.ndarray) -> list[Segment]:
        wishes, data = self._wishes, as_wav(samples, RATE)
        file = Blob(data, len(data), hashlib.sha256(data).digest())
        prompt = f"{wishes.prompt} {', '.join(wishes.keywords)}".strip()
        ask = SpeechAsk(file, "transcribe", wishes.language, prompt, 0.0, None, None, False, False)
        heard = [event async for batch in await service.start(run, ask) for event in batch]
        return [each for event in heard if isinstance(event, Passage) for each in event.segments]

    def _tell(self, news: str, **fields: Any) -> None:
        if self._is_told:
            kind = f"conversation.item.input_audio_transcription.{news}"
            self._line.send(kind, item_id=self.item_id, content_index=self._index, **fields)
