"""`POST /v1/audio/transcriptions` and `/v1/audio/translations`."""

import html
import math
from collections.abc import Sequence
from contextlib import aclosing
from functools import partial
from typing import Any

from aiohttp import web

from dynamo_mm.errors import RequestError
from dynamo_mm.media.blob import check_file_size
from dynamo_mm.offload import offload
from dynamo_mm.server.catalog import Catalog
from dynamo_mm.server.http.events import EventStream
from dynamo_mm.server.http.forms import read_form
from dynamo_mm.server.http.routes.accounting import serve_run
from dynamo_mm.server.http.wire import dumps, json_response
from dynamo_mm.server.run import Run
from dynamo_mm.server.schema.base import validate
from dynamo_mm.server.schema.speech import Segment, TranscriptionRequest
from dynamo_mm.server.speech.transcription import Passage, Transcription

_TASKS = ("transcribe",)
_INLINE_SEGMENTS = 100


async def listen(task: str, catalog: Catalog, request: web.Request) -> web.StreamResponse:
    """`task` is transcribe or translate."""
    answer = partial(_answer, task, catalog, request)
    return await serve_run(request, catalog, request.path.split("/")[-1], "transcr-", answer)


async def _answer(
    task: str, catalog: Catalog, request: web.Request, run: Run, stream: web.StreamResponse
) -> web.StreamResponse:
    catalog.choose(run.caller, None, _TASKS)
    # The form may name its model after the file.
    largest = max(s.config.media.max_file_size_mb for s in catalog.serving if s.task in _TASKS)
    fields, file = await read_form(request, largest)
    body = validate(TranscriptionRequest, fields)
    run.streams = body.stream
    service = run.choose_model(body, _TASKS)
    check_file_size(file.size, service.config.media.max_file_size_mb)
    prompts = service.speech
    assert prompts is not None
    _check_format(body)
    salt = run.caller.salt(body.cache_salt)
    vocabulary = service.vocabulary
    transcription = Transcription(prompts, vocabulary, service.backend, run, body, task, salt)
    samples = await service.media.decode_recording(file, prompts.form.sample_rate)
    seconds, whole = len(samples) / prompts.form.sample_rate, Passage()

    def summary() -> dict[str, Any]:
        about = {"task": task, "language": transcription.language, "duration": seconds}
        times = _times(whole, body)
        return {"text": whole.text.strip(), **(about | times if times else {})}

    def reply() -> web.Response:
        if body.response_format == "text":
            return web.Response(text=whole.text.strip() + "\n")
        if body.response_format in ("srt", "vtt"):
            return web.Response(text=subtitles(whole.segments, body.response_format))
        usage = {"type": "duration", "seconds": math.ceil(seconds)}
        return json_response(summary() | {"usage": usage})

    async with EventStream(request, stream) as events:
        async with aclosing(transcription.passages(samples)) as passages:
            async for passage in passages:
                if body.stream and passage.segments:
                    text = passage.text if whole.segments else passage.text.lstrip()
                    await events.write(_event("delta", {"delta": text, **_times(passage, body)}))
                whole.extend(passage)
        is_long = len(whole.segments) > _INLINE_SEGMENTS
        if not body.stream:
            return await offload(is_long, reply)
        await events.end(await offload(is_long, lambda: _event("done", summary())))
    return stream


def _check_format(body: TranscriptionRequest) -> None:
    kind, wanted = body.response_format, body.timestamp_granularities
    if (wanted and kind in ("json", "text")) or ("word" in wanted and kind != "verbose_json"):
        raise RequestError(
            "timestamp_granularities needs the response_format verbose_json.",
            param="timestamp_granularities",
        )
    if body.stream and kind in ("srt", "vtt"):
        raise RequestError(f"A stream cannot have the response_format {kind}.", param="stream")


def _times(passage: Passage, body: TranscriptionRequest) -> dict[str, Any]:
    if body.response_format != "verbose_json":
        return {}
    times = {"segments": [segment.model_dump() for segment in passage.segments]}
    if "word" in body.timestamp_granularities:
        times["words"] = [word.model_dump() for word in passage.words]
    return times


def _event(kind: str, fields: dict[str, Any]) -> str:
    return f"data: {dumps({'type': f'transcript.text.{kind}', **fields})}\n\n"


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
