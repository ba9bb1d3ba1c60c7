"""From the times of a transcript's tokens to those of its words."""

import statistics
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import accumulate

from dynamo_mm.server.output.vocabulary import Vocabulary
from dynamo_mm.server.schema.speech import Word

# Written without spaces, so each token counts as a word.
_UNSPACED = frozenset({"zh", "yue", "ja", "th", "lo", "my"})
_LONGEST_USUAL_SECONDS = 0.7


def timed_words(
    phrases: Sequence[Sequence[int]], times: Sequence[float], language: str, vocabulary: Vocabulary
) -> list[Word]:
    """`times` has the start of each of the phrases' tokens, and the end of the last."""
    words, openers = [], []
    for phrase, first in zip(phrases, accumulate(map(len, phrases), initial=0), strict=False):
        follows_pause = True
        for start, end in _spans(phrase, language, vocabulary):
            whole = vocabulary.decode(phrase[start:end])
            if text := _bare(whole):
                # A pause falls on the punctuation, which is no part of the word's time.
                while _is_mark(phrase[start], vocabulary):
                    start += 1
                while _is_mark(phrase[end - 1], vocabulary):
                    end -= 1
                words.append(Word(word=text, start=times[first + start], end=times[first + end]))
                openers += words[-1:] * follows_pause
            follows_pause = not (text and whole.endswith(text))
    if words:
        # The rest of a silence falls on the word after it.
        usual = statistics.median(word.end - word.start for word in words)
        longest = 2 * min(usual, _LONGEST_USUAL_SECONDS)
        for word in openers:
            word.start = round(max(word.start, word.end - longest), 3)
    return words


def _spans(
    tokens: Sequence[int], language: str, vocabulary: Vocabulary
) -> Iterator[tuple[int, int]]:
    start = 0
    for index, token in enumerate(tokens[1:], 1):
        data = vocabulary.bytes[token]
        starts_character = vocabulary.characters(token) and data[0] & 0xC0 != 0x80
        if data.startswith(b" ") or (language in _UNSPACED and starts_character):
            yield start, index
            start = index
    yield start, len(tokens)


def _is_mark(token: int, vocabulary: Vocabulary) -> bool:
    text = vocabulary.texts[token]
    return text is not None and not _bare(text)


def _bare(text: str) -> str:
    marks = {each for each in text if unicodedata.category(each)[0] in "PZC"}
    return text.strip("".join(marks - set("%#&@")))
