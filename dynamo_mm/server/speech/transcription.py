"""Transcribes one recording: each piece of it is a request to the workers, or a few."""

import asyncio
import itertools
import math
import secrets
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from dynamo_mm.errors import RequestError
from dynamo_mm.offload import offload
from dynamo_mm.protocol.request import Alignment, Findings, Sampling, Token
from dynamo_mm.router.interface import Backend
from dynamo_mm.server.http.faults import too_long
from dynamo_mm.server.output.vocabulary import Vocabulary
from dynamo_mm.server.run import Run
from dynamo_mm.server.schema.speech import Segment, TranscriptionRequest, Word
from dynamo_mm.server.speech.cuts import cut_to_fit, halve
from dynamo_mm.server.speech.prompts import SpeechPrompts
from dynamo_mm.server.speech.reading import Reading
from dynamo_mm.server.speech.words import timed_words

# Enough to fill a batch, and few enough that other requests get in between.
_PIECES_AT_ONCE = 8
_RETRY_TEMPERATURES = (0.2, 0.4, 0.6, 0.8)
_MOST_NO_SPEECH = 0.6  # as in the Whisper paper
_LEAST_SECONDS = 0.1
_SILENT_LEVEL = 4  # of 32,768: what rounding and dither leave


@dataclass
class Passage:
    segments: list[Segment] = field(default_factory=list)
    words: list[Word] = field(default_factory=list)  # if they were asked for

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments)

    def extend(self, later: "Passage") -> Self:
        self.segments += later.segments
        self.words += later.words
        return self


class Transcription:
    """Making it checks the request, which is quick beside decoding its file."""

    def __init__(
        self,
        prompts: SpeechPrompts,
        vocabulary: Vocabulary,
        backend: Backend,
        run: Run,
        request: TranscriptionRequest,
        task: str,
        salt: str,
    ) -> None:
        if task not in prompts.form.tasks:
            raise RequestError(f"This model knows one language, and cannot {task}.")
        self._task = task
        self._wants_words = "word" in request.timestamp_granularities
        self._prompts = prompts
        self._form = prompts.form
        self._vocabulary = vocabulary
        self._backend = backend
        self._run = run
        self._request = request
        self._salt = salt
        self._seed = secrets.randbits(63) if request.seed is None else request.seed
        self._language = prompts.language_code(request.language) if request.language else ""
        self._context_length = backend.max_seq_len

    @property
    def language(self) -> str:
        """The name of the text's language, once there is a passage."""
        return self._form.language_names[self._written_language]

    async def passages(self, samples: np.ndarray) -> AsyncGenerator[Passage]:
        """One for each piece, in order, each as soon as it is done."""
        form, request, rate = self._form, self._request, self._form.sample_rate
        self._samples = samples
        pieces = await offload(
            len(samples) > form.window, lambda: cut_to_fit(samples, form.window, rate)
        )
        context = await offload(bool(request.prompt), lambda: self._prompts.context(request.prompt))
        self._language = self._language or await self._detect_language(pieces)
        self._written_language = "en" if self._task == "translate" else self._language
        self._opening = self._prompts.opening(context, self._language, self._task)
        # Aligning a transcript takes one more token than writing it.
        length = form.text_start + len(self._opening) + self._wants_words
        self._room = self._context_length - length
        if self._room < 1:
            raise too_long(length, self._context_length)
        turns, numbers = asyncio.Semaphore(_PIECES_AT_ONCE), itertools.count()

        async def transcribe(piece: range) -> Passage:
            async with turns:
                await asyncio.sleep(0)  # hours of silence would keep the loop to themselves
                return await self._passage(piece)

        tasks = [asyncio.create_task(transcribe(piece)) for piece in pieces]
        try:
            for task in tasks:
                passage = await task
                for segment in passage.segments:
                    segment.id = next(numbers)
                yield passage
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _detect_language(self, pieces: Sequence[range]) -> str:
        codes = {token: code for code, token in self._form.language_tokens.items()}
        if not codes:
            return next(iter(self._form.language_names))
        for piece in pieces:
            if self._has_sound(piece):
                break
            await asyncio.sleep(0)
        return codes[(await self._first_token(piece, list(codes))).token_id]

    async def _passage(self, piece: range) -> Passage:
        if not self._has_sound(piece):
            return Passage()
        reading, no_speech = await self._best_reading(piece), 0.0
        if reading.is_doubtful or self._request.response_format == "verbose_json":
            token = await self._first_token(piece, [self._form.no_speech])
            no_speech = math.exp(token.logprob or 0.0)
        if reading.is_doubtful and no_speech > _MOST_NO_SPEECH:
            return Passage()
        rate = self._form.sample_rate
        if reading.is_cut_off:
            if halves := halve(self._samples, piece, rate):
                return (await self._passage(halves[0])).extend(await self._passage(halves[1]))
            if not reading.repeats_itself:
                raise RequestError(
                    f"The speech at {piece.start / rate:.0f} s takes more than the {self._room} "
                    "tokens that the context has left. Shorten the prompt, or raise max_seq_len."
                )
        phrases, done = reading.phrases(len(piece))
        segments = [
            Segment(
                id=0,
                seek=piece.start * 100 // rate,
                start=round((piece.start + phrase.start) / rate, 3),
                end=round((piece.start + phrase.end) / rate, 3),
                text=self._vocabulary.decode(phrase.tokens),
                tokens=phrase.tokens,
                temperature=reading.temperature,
                avg_logprob=reading.mean_logprob,
                compression_ratio=reading.compression_ratio,
                no_speech_prob=no_speech,
            )
            for phrase in phrases
        ]
        words = await self._words(piece, done, segments) if self._wants_words and segments else []
        return Passage(segments, words).extend(await self._passage(piece[done:]))

    async def _words(self, piece: range, done: int, segments: Sequence[Segment]) -> list[Word]:
        """The segments tell of the piece's first `done` samples."""
        form, prompts = self._form, self._prompts
        phrases = [segment.tokens for segment in segments]
        opening = prompts.opening((), self._language, self._task)
        text, alignment = prompts.aligning(opening, [*itertools.chain(*phrases)], done)
        _, rows = await self._generate(piece, text, [Sampling(1)], alignment)
        assert isinstance(rows, np.ndarray)
        times = (piece.start + rows * (form.window / form.rows)) / form.sample_rate
        return timed_words(
            phrases, times.round(3).tolist(), self._written_language, self._vocabulary
        )

    def _has_sound(self, piece: range) -> bool:
        """A model invents words for silence."""
        if len(piece) < _LEAST_SECONDS * self._form.sample_rate:
            return False
        samples = self._samples[piece.start : piece.stop]
        return int(samples.max()) - int(samples.min()) > 2 * _SILENT_LEVEL

    async def _best_reading(self, piece: range) -> Reading:
        (first,) = await self._read(piece, [self._request.temperature], self._seed)
        if self._request.temperature or not first.repeats_itself:
            return first
        # Greedy decoding can fall into a loop. A fixed seed keeps temperature 0 repeatable.
        others = await self._read(piece, _RETRY_TEMPERATURES, self._request.seed or 0)
        return next((r for r in others if not (r.repeats_itself or r.is_doubtful)), first)

    async def _read(self, piece: range, temperatures: Sequence[float], seed: int) -> list[Reading]:
        choices = [
            self._prompts.transcribing(self._room, temperature, seed)
            for temperature in temperatures
        ]
        answers, _ = await self._generate(piece, self._opening, choices)
        return [
            Reading(tokens, temperature, self._form, self._vocabulary)
            for tokens, temperature in zip(answers, temperatures, strict=True)
        ]

    async def _first_token(self, piece: range, among: Sequence[int]) -> Token:
        """The audio's KV is cached for the piece's other prompts."""
        answers, _ = await self._generate(piece, [self._form.start], [self._prompts.one_of(among)])
        return answers[0][0]

    async def _generate(
        self,
        piece: range,
        text: Sequence[int],
        choices: Sequence[Sampling],
        alignment: Alignment | None = None,
    ) -> tuple[list[list[Token]], Findings | None]:
        samples = self._samples[piece.start : piece.stop]
        built = self._prompts.build(samples, text, self._salt, alignment)
        return await self._run.complete(self._backend, built, choices)
