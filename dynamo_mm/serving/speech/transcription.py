"""Transcribes one recording: each piece of it is a request to the workers, or a few."""

import asyncio
import itertools
import math
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from dynamo_mm.errors import RequestError, too_long
from dynamo_mm.media.pipeline import MediaPipeline
from dynamo_mm.media.voice import RATE, Recording
from dynamo_mm.offload import offload
from dynamo_mm.protocol.request import Align, Findings, Sampling, Token
from dynamo_mm.router.interface import Backend
from dynamo_mm.serving.ask import SpeechAsk
from dynamo_mm.serving.output.vocabulary import Vocabulary
from dynamo_mm.serving.run import Events, Run
from dynamo_mm.serving.speech.cuts import cut_to_fit, halve, trim
from dynamo_mm.serving.speech.prompts import LEAST_OMITTED, SpeechPrompts
from dynamo_mm.serving.speech.reading import Phrase, WindowReading
from dynamo_mm.serving.speech.words import TimedWord, timed_words

_PIECES_AT_ONCE = 8
_EARLIER_TOKENS = 96  # the rest of the context is left for what the piece says
_RETRY_TEMPERATURES = (0.2, 0.4, 0.6, 0.8)
_MOST_NO_SPEECH = 0.6  # as in the Whisper paper
_SENTENCE_ENDS = tuple(".?!\u3002\uff1f\uff01")
# These are samples of speech.
_LEAST_SPEECH = RATE // 5
_SLIVER = 3 * RATE // 5  # mostly the margin, for which a model would invent a phrase
_ENOUGH_FOR_LANGUAGE = 10 * RATE


@dataclass
class Segment:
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


@dataclass
class Passage:
    segments: list[Segment] = field(default_factory=list)
    words: list[TimedWord] = field(default_factory=list)  # if they are needed
    before_next: Sequence[int] = ()  # the tokens that the next piece is to see

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments)

    def extend(self, later: "Passage") -> Self:
        self.segments += later.segments
        self.words += later.words
        self.before_next = later.before_next
        return self


# Waits for the tokens that a piece is to see, which its first reading does not need.
Before = Callable[[], Awaitable[Sequence[int]]]


def _known(tokens: Sequence[int]) -> Before:
    return lambda: asyncio.sleep(0, tokens)


class Heard(NamedTuple):
    language: str  # of the text, by its name
    seconds: float


@dataclass(frozen=True)
class Transcriber:
    prompts: SpeechPrompts
    vocabulary: Vocabulary
    media: MediaPipeline
    backend: Backend

    async def start(self, run: Run, ask: SpeechAsk) -> Events:
        transcription = _Transcription(self, run, ask)
        return transcription.events(await self.media.decode_recording(ask.file))


class _Transcription:
    """Making it checks the request, which is quick beside decoding its file."""

    def __init__(self, model: Transcriber, run: Run, ask: SpeechAsk) -> None:
        prompts = self._prompts = model.prompts
        if ask.task not in prompts.form.tasks:
            raise RequestError(f"This model knows one language, and cannot {ask.task}.")
        self._task = ask.task
        self._form = prompts.form
        self._vocabulary = model.vocabulary
        self._backend = model.backend
        self._run = run
        self._ask = ask
        self._salt = run.caller.salt(ask.cache_salt)
        self._seed = secrets.randbits(63) if ask.seed is None else ask.seed
        self._language = prompts.language_code(ask.language) if ask.language else ""
        self._context_length = model.backend.max_seq_len

    async def events(self, recording: Recording) -> Events:
        """A passage for each piece that has words, in order, as soon as it is done."""
        form = self._form
        self._recording = recording
        self._is_long = len(recording.samples) > form.window
        pieces = await offload(self._is_long, lambda: cut_to_fit(recording, form.window))
        prompt = self._ask.prompt
        self._prompt = await offload(bool(prompt), lambda: self._prompts.context(prompt))
        self._language = self._language or await self._detect_language(pieces)
        self._written_language = "en" if self._task == "translate" else self._language
        if (room := self._room(self._opening(()))) < 1:
            raise too_long(self._context_length - room, self._context_length)
        turns, numbers = asyncio.Semaphore(_PIECES_AT_ONCE), itertools.count()

        async def transcribe(index: int) -> Passage:
            async def before() -> Sequence[int]:
                return (await tasks[index - 1]).before_next if index else ()

            async with turns:
                return await self._passage(pieces[index], before)

        tasks = [asyncio.create_task(transcribe(index)) for index in range(len(pieces))]
        try:
            for task in tasks:
                passage = await task
                for segment in passage.segments:
                    segment.id = next(numbers)
                if passage.segments:
                    yield [passage]
            language = form.language_names[self._written_language]
            yield [Heard(language, len(recording.samples) / RATE)]
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _detect_language(self, pieces: Sequence[range]) -> str:
        codes = {token: code for code, token in self._form.language_tokens.items()}
        if not (codes and pieces):
            return "en"
        piece = max(pieces, key=lambda piece: min(len(piece), _ENOUGH_FOR_LANGUAGE))
        return codes[(await self._first_token(piece, list(codes))).token_id]

    async def _passage(self, piece: range, before: Before) -> Passage:
        if self._speech_in(piece) < _LEAST_SPEECH:
            return Passage(before_next=await before())
        piece = trim(self._recording, piece)
        reading, no_speech = await self._best_reading(piece), 0.0
        if reading.is_doubtful or self._ask.rates_silence:
            token = await self._first_token(piece, [self._form.no_speech])
            no_speech = math.exp(token.logprob or 0.0)
        if reading.is_doubtful and no_speech > _MOST_NO_SPEECH:
            return Passage(before_next=await before())
        if reading.is_cut_off:
            if halves := halve(self._recording.samples, piece):
                first = await self._passage(halves[0], before)
                return first.extend(await self._passage(halves[1], _known(first.before_next)))
            if not reading.repeats_itself:
                raise RequestError(
                    f"The speech at {piece.start / RATE:.0f} s takes more than the "
                    f"{self._room(self._opening(()))} tokens that the context has left. "
                    "Shorten the prompt, or raise max_seq_len."
                )
        earlier = await before()
        reading = await self._respelled(piece, reading, earlier)
        phrases, done = reading.phrases(len(piece))
        end = phrases[-1].end if phrases else 0
        if end and self._speech_in(piece[end:]) > LEAST_OMITTED:
            done = end  # a model may take a pause for the end
        elif len(piece) - done < _SLIVER:
            done = len(piece)
        segments = [self._segment(piece, phrase, reading, no_speech) for phrase in phrases]
        words = (
            await self._words(piece, done, segments) if self._ask.times_words and segments else []
        )
        # Text that may be a loop or a guess would lead the next piece astray.
        earlier = [*earlier, *reading.finished][-_EARLIER_TOKENS:] if reading.is_sound else ()
        return Passage(segments, words).extend(await self._passage(piece[done:], _known(earlier)))

    def _segment(
        self, piece: range, phrase: Phrase, reading: WindowReading, no_speech: float
    ) -> Segment:
        part = range(piece.start + phrase.start, piece.start + phrase.end)
        spans = self._recording.speech_in(part)
        # A model's times are rough, and may reach over a pause into the speech beside it.
        spans = [span for span in spans if len(span) >= _LEAST_SPEECH] or spans or [part]
        return Segment(
            id=0,
            seek=piece.start * 100 // RATE,
            start=round(spans[0].start / RATE, 3),
            end=round(spans[-1].stop / RATE, 3),
            text=self._vocabulary.decode(phrase.tokens),
            tokens=phrase.tokens,
            temperature=reading.temperature,
            avg_logprob=reading.mean_logprob,
            compression_ratio=reading.compression_ratio,
            no_speech_prob=no_speech,
        )

    async def _words(self, piece: range, done: int, segments: Sequence[Segment]) -> list[TimedWord]:
        """The segments tell of the piece's first `done` samples."""
        form, prompts = self._form, self._prompts
        phrases = [segment.tokens for segment in segments]
        opening = prompts.opening((), self._language, self._task)
        text, alignment = prompts.aligning(opening, [*itertools.chain(*phrases)], done)
        _, rows = await self._generate(piece, text, [Sampling(1)], alignment)
        assert isinstance(rows, np.ndarray)
        times = ((piece.start + rows * (form.window / form.rows)) / RATE).round(3).tolist()
        spans = self._recording.speech_in(piece[:done]) or [piece[:done]]
        speech = [(round(span.start / RATE, 3), round(span.stop / RATE, 3)) for span in spans]
        return timed_words(phrases, times, speech, self._written_language, self._vocabulary)

    def _speech_in(self, piece: range) -> int:
        return sum(map(len, self._recording.speech_in(piece)))

    def _opening(self, before: Sequence[int]) -> list[int]:
        """The user's prompt comes first, and the text before gets what it leaves."""
        spare = min(_EARLIER_TOKENS, self._form.longest_context - len(self._prompt))
        context = [*self._prompt, *before[max(0, len(before) - spare) :]]
        return self._prompts.opening(context, self._language, self._task)

    def _room(self, opening: Sequence[int]) -> int:
        """Aligning a transcript takes one more token than writing it."""
        return self._context_length - self._form.text_start - len(opening) - self._ask.times_words

    async def _respelled(
        self, piece: range, reading: WindowReading, earlier: Sequence[int]
    ) -> WindowReading:
        """The text before may settle how words are written, but not what is heard.

        After it, a model also copies phrases from there, and skips those that seem said already.
        """
        opening = self._opening(earlier)
        if opening == self._opening(()) or self._room(opening) < 1 or reading.repeats_itself:
            return reading
        last = self._vocabulary.decode(token for token in earlier if token < self._form.end)
        if not reading.has_unsure_word and last.rstrip().endswith(_SENTENCE_ENDS):
            return reading
        temperatures = [self._ask.temperature]
        (again,) = await self._read(piece, earlier, temperatures, self._seed, reading.finished)
        return again if again.is_sound and again.respells(reading) else reading

    async def _best_reading(self, piece: range) -> WindowReading:
        temperature = self._ask.temperature
        (first,) = await self._read(piece, (), [temperature], self._seed)
        if temperature or not first.repeats_itself:
            return first
        # Greedy decoding can fall into a loop. A fixed seed keeps temperature 0 repeatable.
        others = await self._read(piece, (), _RETRY_TEMPERATURES, self._ask.seed or 0)
        return next((r for r in others if not (r.repeats_itself or r.is_doubtful)), first)

    async def _read(
        self,
        piece: range,
        before: Sequence[int],
        temperatures: Sequence[float],
        seed: int,
        draft: Sequence[int] = (),
    ) -> list[WindowReading]:
        opening = self._opening(before)
        cut_at = len(piece) if self._is_long else 0
        choices = [
            self._prompts.transcribing(self._room(opening), temperature, seed, cut_at)
            for temperature in temperatures
        ]
        answers, _ = await self._generate(piece, opening, choices, draft=draft)
        return [
            WindowReading(tokens, temperature, self._form, self._vocabulary)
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
        alignment: Align | None = None,
        draft: Sequence[int] = (),
    ) -> tuple[list[list[Token]], Findings | None]:
        samples = self._recording.samples[piece.start : piece.stop]
        built = self._prompts.build(samples, text, self._salt, alignment, draft)
        return await self._run.complete(self._backend, built, choices)
