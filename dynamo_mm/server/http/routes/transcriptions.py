"""`POST /v1/audio/transcriptions` and `/v1/audio/translations`."""

import math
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
from dynamo_mm.server.http.wire import send_json
from dynamo_mm.server.run import Run
from dynamo_mm.server.schema.base import validate
from dynamo_mm.server.schema.speech import TranscriptionRequest
from dynamo_mm.server.speech.subtitles import subtitles
from dynamo_mm.server.speech.transcription import Passage, Transcription
from dynamo_mm.server.wording import Text, long_event

_TASKS = ("transcribe",)
_INLINE_WORDS = 200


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
    recording = await service.media.decode_recording(file)
    seconds, whole = len(recording.samples) / prompts.form.sample_rate, Passage()

    def summary() -> dict[str, Any]:
        about = {"task": task, "language": transcription.language, "duration": seconds}
        times = _times(whole, body)
        return {"text": whole.text.strip(), **(about | times if times else {})}

    async with EventStream(request, stream) as events:
        async with aclosing(transcription.passages(recording)) as passages:
            async for passage in passages:
                if body.stream and passage.segments:
                    text = passage.text if whole.segments else passage.text.lstrip()
                    await events.write(_event("delta", {"delta": text, **_times(passage, body)}))
                whole.extend(passage)
        if body.stream:
            await events.end(_event("done", summary()))
            return stream
    kind = body.response_format
    if kind == "text":
        return web.Response(text=whole.text.strip() + "\n")
    if kind in ("srt", "vtt"):
        is_long = len(whole.words) > _INLINE_WORDS
        return web.Response(text=await offload(is_long, lambda: subtitles(whole.words, kind)))
    usage = {"type": "duration", "seconds": math.ceil(seconds)}
    return await send_json(request, summary() | {"usage": usage}, stream)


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
    times = {"segments": (segment.model_dump() for segment in passage.segments)}
    if "word" in body.timestamp_granularities:
        times["words"] = (
            {"word": word.text.strip(), "start": word.start, "end": word.end}
            for word in passage.words
        )
    return times


def _event(kind: str, fields: dict[str, Any]) -> Text:
    return long_event({"type": f"transcript.text.{kind}", **fields})
