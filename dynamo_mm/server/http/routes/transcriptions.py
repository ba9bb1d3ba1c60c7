"""`POST /v1/audio/transcriptions`."""

import html
import math
from collections.abc import Awaitable, Sequence
from typing import Any

from aiohttp import web

from dynamo_mm.errors import RequestError
from dynamo_mm.offload import offload
from dynamo_mm.server.http.forms import read_form
from dynamo_mm.server.http.routes.accounting import serve_run
from dynamo_mm.server.http.wire import json_response, tenant_of
from dynamo_mm.server.run import Run
from dynamo_mm.server.schema.base import validate
from dynamo_mm.server.schema.speech import Segment, TranscriptionRequest
from dynamo_mm.server.service import Service
from dynamo_mm.server.speech.transcription import Transcript, Transcription

_INLINE_SEGMENTS = 100


async def transcribe(service: Service, request: web.Request) -> web.StreamResponse:
    def answer(run: Run, _: web.StreamResponse) -> Awaitable[web.Response]:
        return _answer(service, run, request)

    return await serve_run(request, service.metrics, "transcriptions", "transcr-", answer)


async def _answer(service: Service, run: Run, request: web.Request) -> web.Response:
    prompts = service.speech
    if prompts is None:
        raise RequestError("This model does not transcribe files. Use /v1/chat/completions.")
    fields, file = await read_form(request, service.config.media.max_file_size_mb)
    body = validate(TranscriptionRequest, fields)
    service.check_model(body)
    if body.timestamp_granularities and body.response_format in ("json", "text"):
        raise RequestError(
            "timestamp_granularities needs the response_format verbose_json.",
            param="timestamp_granularities",
        )
    salt = tenant_of(request) or body.cache_salt or ""
    transcription = Transcription(prompts, service.vocabulary, service.backend, run, body, salt)
    samples = await service.media.decode_recording(file, prompts.form.sample_rate)
    transcript = await transcription.of(samples)
    is_long = len(transcript.segments) > _INLINE_SEGMENTS
    return await offload(is_long, lambda: _reply(transcript, body.response_format))


def _reply(transcript: Transcript, kind: str) -> web.Response:
    if kind == "text":
        return web.Response(text=transcript.text + "\n")
    if kind in ("srt", "vtt"):
        return web.Response(text=subtitles(transcript.segments, kind))
    usage = {"type": "duration", "seconds": math.ceil(transcript.seconds)}
    fields: dict[str, Any] = {"text": transcript.text, "usage": usage}
    if kind == "verbose_json":
        fields |= {
            "task": "transcribe",
            "language": transcript.language,
            "duration": transcript.seconds,
            "segments": [segment.model_dump() for segment in transcript.segments],
        }
    return json_response(fields)


def subtitles(segments: Sequence[Segment], kind: str) -> str:
    cues = ["WEBVTT"] if kind == "vtt" else []
    for segment in segments:
        times = f"{_clock(segment.start)} --> {_clock(segment.end)}"
        # A blank line or an arrow in the text would start another cue.
        if text := " ".join(segment.text.replace("-->", "\N{RIGHTWARDS ARROW}").split()):
            cues.append(
                f"{times}\n{html.escape(text, quote=False)}"
                if kind == "vtt"
                else f"{len(cues) + 1}\n{times.replace('.', ',')}\n{text}"
            )
    return "".join(f"{cue}\n\n" for cue in cues)


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
