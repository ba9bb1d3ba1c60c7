"""What a speech model wrote for one window of audio."""

import math
import zlib
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from dynamo_mm.models.interface import SpeechFormat
from dynamo_mm.protocol.request import Token
from dynamo_mm.serving.output.vocabulary import Vocabulary

# The thresholds of the Whisper paper.
_MOST_COMPRESSION = 2.4
_LEAST_LOGPROB = -1.0
_SURE = math.log(0.5)
# Of letters, in a row. Another spelling of a name differs by fewer, and another phrase by more.
_MOST_RESPELLED = 8
_MOST_TIMES_EARLIER = 50  # a second


class Phrase(NamedTuple):
    start: int  # in samples from the window's start
    end: int
    tokens: list[int]


class WindowReading:
    def __init__(
        self,
        tokens: Sequence[Token],
        temperature: float,
        form: SpeechFormat,
        vocabulary: Vocabulary,
    ) -> None:
        self._form = form
        self._ids = [token.token_id for token in tokens if token.token_id != form.end]
        self.temperature = temperature
        self.is_cut_off = tokens[-1].finish_reason == "length"
        self.mean_logprob = sum(token.logprob or 0.0 for token in tokens) / len(tokens)
        self.is_doubtful = self.mean_logprob < _LEAST_LOGPROB
        written = vocabulary.decode(token for token in self._ids if token < form.end)
        self._letters = [letter for letter in written.casefold() if letter.isalnum()]
        unsure = (t.token_id for t in tokens if (t.logprob or 0) < _SURE and t.token_id < form.end)
        self.has_unsure_word = any(map(str.isalnum, vocabulary.decode(unsure)))
        text = written.strip().encode()
        self.compression_ratio = len(text) / len(zlib.compress(text))
        self.repeats_itself = self.compression_ratio > _MOST_COMPRESSION
        self.is_sound = not (self.repeats_itself or self.is_doubtful or self.is_cut_off)

    def respells(self, other: "WindowReading") -> bool:
        """If it ended too soon by its own times, the rest would be transcribed twice."""
        if max(self._ids, default=0) < max(other._ids, default=0) - _MOST_TIMES_EARLIER:
            return False
        changes = SequenceMatcher(None, self._letters, other._letters, autojunk=False).get_opcodes()
        sizes = [max(b - a, d - c) for kind, a, b, c, d in changes if kind != "equal"]
        is_little = sum(sizes) <= max(_MOST_RESPELLED, len(other._letters) // 8)
        return is_little and max(sizes, default=0) <= _MOST_RESPELLED

    @property
    def finished(self) -> list[int]:
        """Its tokens as far as the last phrase that it ends, times included."""
        ids, first_time = self._ids, self._form.first_time
        ends = (n + 1 for n in range(1, len(ids)) if ids[n - 1] < first_time <= ids[n])
        return ids[: max(ends, default=len(ids))]

    def phrases(self, length: int) -> tuple[list[Phrase], int]:
        """Also gives the samples that they account for, out of the window's `length`.

        A model that opens a phrase and leaves it unfinished wants a window that starts there.
        """
        form = self._form
        phrases: list[Phrase] = []
        start, is_open = 0, False
        words: list[int] = []
        for token in self._ids:
            if token < form.first_time:
                words.append(token)
                continue
            time = min((token - form.first_time) * form.window // form.rows, length)
            is_open = not words
            if words:
                phrases.append(Phrase(start, time, words))
            start, words = time, []
        if phrases:
            return phrases, (phrases[-1].end or length) if is_open else length
        return [Phrase(start, length, words)] if words else [], length
