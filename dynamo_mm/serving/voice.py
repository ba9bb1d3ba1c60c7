"""A voice, as a frontend serves it. Each clause is a request to its workers."""

import re
from collections.abc import Iterator

import numpy as np

from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.media.pcm import Resampler
from dynamo_mm.media.pipeline import MediaCommons, MediaPipeline
from dynamo_mm.models.voices import Voice
from dynamo_mm.protocol.request import LONGEST_CLAUSE, Prompt, Speak
from dynamo_mm.router.interface import Backend
from dynamo_mm.serving.adapters import Adapter
from dynamo_mm.serving.ask import Ask, VoiceAsk
from dynamo_mm.serving.facts import ModelFacts
from dynamo_mm.serving.fingerprint import digest_of
from dynamo_mm.serving.prompt.builder import BuiltPrompt
from dynamo_mm.serving.run import Events, Run
from dynamo_mm.serving.service import Service

SPEAK = ("speak",)
# Clients must name a voice, and most name one of OpenAI's.
_OPENAI_VOICES = "alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse"
_LONGEST_FIRST = 80
# A full stop after an initial, a title or a list's number ends no sentence.
_SENTENCE_END = r"(?:[!?…।]|(?<!\b\w)(?<!\b[A-Z][rst])(?<!\bMrs)\.)[\"'”)]*\s|\n|[。！？]"  # noqa: RUF001
_END, _FIRST_END = re.compile(_SENTENCE_END), re.compile(rf"{_SENTENCE_END}|[,;:]\s|[，、]")  # noqa: RUF001


class Clauses:
    """Cuts a text as it arrives. The first piece is short, so that the sound starts soon."""

    def __init__(self) -> None:
        self._rest = ""
        self._is_first = True

    def feed(self, text: str, *, final: bool = False) -> Iterator[str]:
        """Together they are the whole text."""
        self._rest += text
        while end := self._next_end(final):
            clause, self._rest = self._rest[:end], self._rest[end:]
            self._is_first &= clause.isspace()
            yield clause

    def _next_end(self, final: bool) -> int:
        mark, most = (_FIRST_END, _LONGEST_FIRST) if self._is_first else (_END, LONGEST_CLAUSE)
        if found := mark.search(self._rest, 0, most):
            return found.end()
        if len(self._rest) < most:
            return len(self._rest) * final
        pauses = (self._rest.rfind(gap, most // 2, most) + len(gap) for gap in (", ", " "))
        return next((end for end in pauses if end > most // 2), most)


class VoiceService(Service):
    """It has no tokenizer and no prompts, so routes that need those must name their tasks."""

    def __init__(
        self, config: FrontendConfig, voice: Voice, backend: Backend, commons: MediaCommons
    ) -> None:
        state = voice.file.stat()
        digest = digest_of(voice.settings, state.st_size)
        about = "piper", "onnx", "F32", state.st_size // 4, state.st_size, state.st_mtime, digest
        self._begin(config, backend, ModelFacts("speak", (), LONGEST_CLAUSE, 0, {}, *about), digest)
        self.media = MediaPipeline(config, None, None, lambda: False, commons)
        self._performer = self._voice = voice

    async def start(self, run: Run, ask: Ask) -> Events:
        assert isinstance(ask, VoiceAsk)
        return self._sounds(run, ask, Speak(self.speaker(ask.speaker), ask.speed))

    def speaker(self, name: str) -> int | None:
        known = self._voice.speakers
        if name not in (*known, *_OPENAI_VOICES.split(), *self.config.model_names, "", "default"):
            some = ", ".join(["default", *known][:20])
            message = f"The voice {name[:80]!r} does not exist. This model has {some}."
            raise RequestError(message, param="voice")
        return known.get(name)

    def open_adapter(self, name: str, config: bytes, weights: bytes) -> Adapter:
        raise StartupError("a voice takes no adapters")

    async def _sounds(self, run: Run, ask: VoiceAsk, how: Speak) -> Events:
        for clause in ask.clauses:
            characters = Prompt(np.array(list(map(ord, clause)), np.int32))
            samples = await run.inspect(self.backend, BuiltPrompt(characters, inspection=how))
            yield [Resampler(self._voice.rate, ask.rate).convert(samples, last=True)]
