"""The reply of `POST /v1/audio/speech`: a sound file, which is sent as its clauses are spoken."""

import asyncio
import base64
from collections.abc import AsyncIterator
from contextlib import aclosing
from types import SimpleNamespace
from typing import Any

import av
import numpy as np
from aiohttp import web

from dynamo_mm.api.http.endpoint import Endpoint
from dynamo_mm.api.http.events import EventStream
from dynamo_mm.api.http.wording import dumps
from dynamo_mm.api.speech.body import SPEECH_RATE, SpeechRequest
from dynamo_mm.media.pcm import as_frame
from dynamo_mm.serving.run import Events, Run
from dynamo_mm.serving.service import Service
from dynamo_mm.serving.voice import SPEAK

# By format: FFmpeg's container and codec, and the media type.
_FORMATS = {
    "mp3": ("mp3", "libmp3lame", "audio/mpeg"),
    "opus": ("ogg", "libopus", "audio/ogg"),
    "aac": ("adts", "aac", "audio/aac"),
    "flac": ("flac", "flac", "audio/flac"),
    "wav": ("wav", "pcm_s16le", "audio/wav"),
    "pcm": ("s16le", "pcm_s16le", "audio/pcm"),
}
_AT_ONCE = {"flush_packets": "1", "page_duration": "100000", "fflags": "+bitexact"}


class _SoundWriter:
    def __init__(self, service: Service, run: Run, request: SpeechRequest) -> None:
        self._container, self._codec, self._type = _FORMATS[request.response_format]
        self._as_events = request.stream_format == "sse"
        run.streams = True

    async def deliver(
        self, run: Run, batches: Events, request: web.Request, stream: web.StreamResponse
    ) -> web.StreamResponse:
        async with aclosing(batches):
            if self._as_events:
                async with EventStream(request, stream) as sent:
                    async for data in self._encoded(batches):
                        await sent.write(_event("delta", audio=base64.b64encode(data).decode()))
                    count = run.prompt_tokens
                    usage = {"input_tokens": count, "output_tokens": 0, "total_tokens": count}
                    await sent.end(_event("done", usage=usage))
                return stream
            stream.content_type = self._type
            try:
                async for data in self._encoded(batches):
                    await stream.prepare(request)
                    await stream.write(data)
            except BaseException:
                if stream.prepared and request.transport:
                    request.transport.abort()  # or a part of the sound would look whole
                raise
        return stream

    async def _encoded(self, batches: Events) -> AsyncIterator[bytes]:
        written = bytearray()
        sink: Any = SimpleNamespace(write=written.extend)
        file = av.open(sink, "w", self._container, container_options=_AT_ONCE)
        track: Any = file.add_stream(self._codec, SPEECH_RATE, layout="mono")

        def encode(samples: np.ndarray | None) -> bytes:
            if samples is None:
                file.mux(track.encode())
                file.close()
            elif len(samples):
                file.mux(track.encode(as_frame(samples, SPEECH_RATE)))
            data, written[:] = bytes(written), b""
            return data

        async for [samples] in batches:
            if data := await asyncio.to_thread(encode, samples):
                yield data
        yield encode(None)


def _event(kind: str, **fields: Any) -> str:
    return f"data: {dumps({'type': f'speech.audio.{kind}', **fields})}\n\n"


SPEECH = Endpoint("speech", "speech-", SpeechRequest, _SoundWriter, SPEAK)
