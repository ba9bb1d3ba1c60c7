"""Transcribes files of any length. A journal keeps each part, so that a stopped run goes on."""

import asyncio
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import numpy as np
from tqdm import tqdm

from dynamo_mm.api.transcription.subtitles import subtitles
from dynamo_mm.client.batch.folder import find_files, report_skipped
from dynamo_mm.client.batch.runner import model_card, model_cards, wait_out_outage
from dynamo_mm.client.connection import IS_BATCH, Connection
from dynamo_mm.client.terminal import printable
from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.media.audio import stream_audio
from dynamo_mm.media.blob import Blob
from dynamo_mm.media.pcm import as_wav
from dynamo_mm.media.voice import RATE
from dynamo_mm.offload import run_bounded
from dynamo_mm.serving.batch.sender import Sender
from dynamo_mm.serving.batch.window import SendWindow
from dynamo_mm.serving.speech.cuts import quietest
from dynamo_mm.serving.speech.words import TimedWord

FORMATS = {"text": ".txt", "srt": ".srt", "vtt": ".vtt", "json": ".json"}
PART_SECONDS = 600


class RecordingFile(NamedTuple):
    source: Path
    output: Path
    is_named: bool = False  # the output, by the user, who therefore means to replace it


def find_recordings(sources: Sequence[Path], output: Path, suffix: str) -> list[RecordingFile]:
    """One file may go to a file. Otherwise `output` is a folder, laid out as the sources are."""
    names: dict[Path, Path] = {}
    for source in sources:
        if source.is_dir():
            paths, others = find_files(source, ["audio", "video"])
            report_skipped([p for p in others if p.suffix not in FORMATS.values()], "a recording")
            base = Path(source.resolve().name if sources[1:] else "")
            names |= {path: base / path.relative_to(source) for path in paths}
        elif source.is_file():
            names[source] = Path(source.name)
        else:
            raise StartupError(f"{source} is not a file or a folder")
    if not names:
        raise StartupError(f"there is no recording in {', '.join(map(str, sources))}")
    if output.suffix and not output.is_dir() and list(names) == list(sources[:1]):
        if output.exists() and (not output.is_file() or output.samefile(sources[0])):
            raise StartupError(f"the output must be a regular file, and not the input: {output}")
        return [RecordingFile(sources[0], output, is_named=True)]
    if not output.is_dir() and (output.exists() or output.suffix.lower() in FORMATS.values()):
        raise StartupError(f"the output for these inputs must be a folder, which {output} is not")
    stems = Counter(str(name.with_suffix("")).casefold() for name in names.values())
    found: dict[str, RecordingFile] = {}
    for path, name in names.items():
        stem = name.with_suffix("") if stems[str(name.with_suffix("")).casefold()] == 1 else name
        each = RecordingFile(path, output / f"{stem}{suffix}")
        if (other := found.setdefault(str(each.output).casefold(), each)) is not each:
            raise StartupError(f"{other.source} and {path} would both be written to {each.output}")
    return list(found.values())


class TranscriptJob:
    def __init__(
        self, files: Sequence[RecordingFile], kind: str, fields: Mapping[str, str]
    ) -> None:
        """`fields` go into each request's form."""
        self._files, self._kind, self._fields = files, kind, dict(fields)
        self.failed = 0

    async def run(self, connection: Connection, at_once: int, model: str | None) -> None:
        IS_BATCH.set(True)
        cards = [card for card in await model_cards(connection) if model in (None, card["id"])]
        if not (card := next((each for each in cards if each.get("task") == "transcribe"), None)):
            raise StartupError(f"{connection.url} has no speech model {model or ''}".strip())
        card = await model_card(connection, card["id"])  # loaded, or it would have no fingerprint
        self._connection, self._sender = connection, Sender(SendWindow(at_once), connection.timeout)
        self._fields |= {"model": card["id"], "response_format": "verbose_json"}
        if self._kind != "text":
            self._fields["timestamp_granularities[]"] = "word"
        self._question = [card.get("fingerprint"), self._fields]
        interval = 0.2 if sys.stderr.isatty() else 30
        with tqdm(total=0, unit="s", mininterval=interval, smoothing=0) as self._progress:
            await run_bounded(self._transcribe, self._files, at_once)

    async def _transcribe(self, file: RecordingFile) -> None:
        try:
            await self._complete(file)
        except (RequestError, OSError) as error:
            self.failed += 1
            self._progress.write(printable(f"{file.source}: {error}"), file=sys.stderr)

    async def _complete(self, file: RecordingFile) -> None:
        state, output = file.source.stat(), file.output
        journal = output.with_name(f".{output.name}.parts")
        if output.exists() and not (file.is_named or journal.exists()):
            raise RequestError(f"{output} is not a transcript of ours, so move it or change -o")
        head = json.dumps([state.st_size, state.st_mtime_ns, self._kind, *self._question])
        lines = journal.read_text("utf-8").split("\n")[:-1] if journal.exists() else []
        parts = [json.loads(line) for line in lines[1:]] if lines[:1] == [head] else []
        if parts and parts[-1].get("is_written") and output.exists():
            return  # and what the user has changed in it stays
        parts = [part for part in parts if "duration" in part]
        blob = Blob(file.source.open("rb"), state.st_size, b"")
        count, pieces = await asyncio.to_thread(stream_audio, blob, RATE)
        output.parent.mkdir(parents=True, exist_ok=True)
        _replace(journal, "".join(f"{line}\n" for line in [head, *map(json.dumps, parts)]))
        self._progress.total += count // RATE
        cuts, start = enumerate(_parts(pieces)), 0
        while cut := await asyncio.to_thread(next, cuts, None):
            number, samples = cut
            if number == len(parts):
                parts.append(_shifted(await self._send(samples), start / RATE))
                _append(journal, parts[-1])
            self._progress.update((start + len(samples)) // RATE - start // RATE)
            start += len(samples)
        _replace(output, _worded(parts, self._kind))
        _append(journal, {"is_written": True})

    async def _send(self, samples: np.ndarray) -> dict[str, Any]:
        form = aiohttp.FormData(self._fields)
        form.add_field("file", as_wav(samples, RATE), filename="part.wav")
        body, path = form(), "/v1/audio/transcriptions"
        call = partial(self._connection.call, path, await body.as_bytes(), kind=body.content_type)
        reply = await self._sender.persist(call, partial(wait_out_outage, self._connection))
        return reply.checked()


def _parts(pieces: Iterator[bytes]) -> Iterator[np.ndarray]:
    """Each ends in the quietest moment of its last tenth."""
    sound, most = bytearray(), PART_SECONDS * RATE
    for piece in pieces:
        sound += piece
        if len(sound) > 2 * (most + most // 10):
            samples = np.frombuffer(bytes(sound), np.int16)
            cut = quietest(samples, most - most // 10, most)
            del sound[: 2 * cut]
            yield samples[:cut]
    yield np.frombuffer(sound, np.int16)


def _shifted(part: dict[str, Any], seconds: float) -> dict[str, Any]:
    def moved(timed: dict[str, Any], key: str) -> dict[str, Any]:
        return {name: round(timed[name] + seconds, 3) for name in ("start", "end")} | {
            key: timed[key]
        }

    return {
        "language": part["language"],
        "duration": part["duration"],
        "segments": [moved(each, "text") for each in part["segments"]],
        "words": [moved(each, "word") for each in part.get("words") or ()],
    }


def _worded(parts: Sequence[dict[str, Any]], kind: str) -> str:
    segments, words = ([x for part in parts for x in part[key]] for key in ("segments", "words"))
    text = "".join(segment["text"] for segment in segments)
    if kind == "text":
        return "".join(segment["text"].strip() + "\n" for segment in segments)
    if kind == "json":
        spoken = max(parts, key=lambda part: len(part["words"]))["language"]
        seconds = round(sum(part["duration"] for part in parts), 3)
        whole = {"text": text.strip(), "language": spoken, "duration": seconds}
        return json.dumps(whole | {"segments": segments, "words": words}, ensure_ascii=False) + "\n"
    timed, at = [], 0
    for word in words:  # the API gives them without the spaces that some languages have
        found = text.find(word["word"], at)
        space = " " * (found != at)
        at = max(at, found + len(word["word"]))
        timed.append(TimedWord(space + word["word"], word["start"], word["end"]))
    return subtitles(timed, kind)


def _append(journal: Path, entry: dict[str, Any]) -> None:
    with journal.open("a", encoding="utf-8") as file:
        file.write(json.dumps(entry) + "\n")


def _replace(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text(text, "utf-8")
    draft.replace(path)
