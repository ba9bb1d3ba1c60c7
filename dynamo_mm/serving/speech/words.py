"""From the times of a transcript's tokens to those of its words."""

import statistics
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from dynamo_mm.serving.output.vocabulary import Vocabulary

# Written without spaces, so each token counts as a word.
_UNSPACED = frozenset({"zh", "yue", "ja", "th", "lo", "my", "km", "bo"})
_LONGEST_USUAL_SECONDS = 0.7

Span = tuple[float, float]  # in seconds


@dataclass
class TimedWord:
    text: str  # with its punctuation, and any space before it
    start: float
    end: float


def timed_words(
    phrases: Sequence[Sequence[int]],
    times: Sequence[float],
    speech: Sequence[Span],
    language: str,
    vocabulary: Vocabulary,
) -> list[TimedWord]:
    """`times` has the start of each of the phrases' tokens, and the end of the last."""
    words, openers = [], []
    for phrase, first in zip(phrases, accumulate(map(len, phrases), initial=0), strict=False):
        follows_pause = True
        for start, end in _spans(phrase, language, vocabulary):
            text = vocabulary.decode(phrase[start:end])
            # A pause falls on the punctuation, which is no part of the word's time.
            if spoken := [at for at in range(start, end) if not _is_mark(phrase[at], vocabulary)]:
                span = times[first + spoken[0]], times[first + spoken[-1] + 1]
                words.append(TimedWord(text, *span))
                openers += words[-1:] * follows_pause
                follows_pause = spoken[-1] + 1 < end
    if words:
        # The rest of a silence falls on the word after it.
        usual = statistics.median(word.end - word.start for word in words)
        longest = 2 * min(usual, _LONGEST_USUAL_SECONDS)
        for word in openers:
            word.start = round(max(word.start, word.end - longest), 3)
    for word in words:
        low, high = max(speech, key=lambda s: min(s[1], word.end) - max(s[0], word.start))
        word.start, word.end = (min(max(time, low), high) for time in (word.start, word.end))
    return words


def _spans(
    tokens: Sequence[int], language: str, vocabulary: Vocabulary
) -> Iterator[tuple[int, int]]:
    """A mark that stands alone goes with the word that it opens, or else with the one before."""
    starts = [0]
    for index, token in enumerate(tokens[1:], 1):
        data = vocabulary.bytes[token]
        starts_character = vocabulary.characters[token] and data[0] & 0xC0 != 0x80
        if data.startswith(b" ") or (language in _UNSPACED and starts_character):
            starts.append(index)
    start, has_word = 0, False
    for first, last in pairwise([*starts, len(tokens)]):
        text = vocabulary.decode(tokens[first:last])
        kind = unicodedata.category(text.lstrip()[:1] or " ")
        is_word = bool(_bare(text)) and kind[0] != "M"
        if has_word and (is_word or kind in ("Ps", "Pi", "Zs")):
            yield start, first
            start, has_word = first, False
        has_word |= is_word
    yield start, len(tokens)


def _is_mark(token: int, vocabulary: Vocabulary) -> bool:
    text = vocabulary.texts[token]
    return text is not None and not _bare(text)


def _bare(text: str) -> str:
    marks = {each for each in text if unicodedata.category(each)[0] in "PZC"}
    return text.strip("".join(marks - set("%#&@")))
