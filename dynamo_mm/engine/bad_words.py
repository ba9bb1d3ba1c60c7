"""Bars the tokens that would complete a bad word, however the word is cut into tokens.

A token is a row of pieces: runs of letters and digits, and single other characters. A word counts
where it is made of whole pieces, so "cat" counts in ` c|at.` and ` cat|s`, but not in ` category`.

Texts are looked up by their 64-bit hashes, which keeps the tables small and their search in numpy.
A collision could only bar one token too many.
"""

import functools
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, combinations
from typing import Any

import numpy as np

from dynamo_mm.models.token_bytes import token_bytes

# Without the scripts that put no space around a word: Thai to Burmese, Khmer, and East Asia's.
_PIECE = re.compile(r"[^\W_\u0e00-\u109f\u1780-\u17ff\u2e80-\U0010ffff]+|.", re.DOTALL)
_TAG = re.compile(r"<.+>|\[.+\]")
_PAIR = np.dtype([("key", np.int64), ("value", np.int64)])
_PAIRS_AT_ONCE = 128


class _Table:
    """From a hash to any number of values."""

    def __init__(self, pairs: Iterable[tuple[int, int]]) -> None:
        rows = np.fromiter(_giving_way(pairs), _PAIR)
        order = rows["key"].argsort()
        self._keys, self._values = rows["key"][order], rows["value"][order]

    def has(self, keys: Sequence[int]) -> np.ndarray:
        return self._keys.searchsorted(keys) < self._keys.searchsorted(keys, "right")

    def find(self, keys: Sequence[int] | np.ndarray) -> np.ndarray:
        keys = np.unique(np.asarray(keys, np.int64))
        ends = self._keys.searchsorted(keys, "right")
        counts = ends - self._keys.searchsorted(keys)
        return self._values[np.repeat(ends - counts.cumsum(), counts) + np.arange(counts.sum())]


def _giving_way(pairs: Iterable[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Beside a thread that keeps the GIL, each kernel of a step would wait 5 ms to get it back."""
    for number, pair in enumerate(pairs):
        if number % _PAIRS_AT_ONCE == 0:
            time.sleep(0)
        yield pair


class Spellings:
    """A vocabulary's tokens by their pieces. It is slow to make, so a worker keeps it."""

    def __init__(self, tokenizer: Any, size: int, end_token: int) -> None:
        import llguidance.hf

        decode = llguidance.hf.from_tokenizer(tokenizer, slices=[]).decode_bytes
        self.size, self.end_token = size, end_token
        self.bytes = token_bytes(tokenizer, decode)[:size]
        self.longest = max(map(len, self.bytes))
        added = tokenizer.added_tokens_decoder
        # Answers leave these out, so a word goes on across them.
        self.silent = {id_ for id_, token in added.items() if token.special}
        self.silent.update(range(len(self.bytes), size))
        # Else "end" would bar <|im_end|>, and "think" would bar </think>.
        self._whole = self.silent | {id_ for id_, t in added.items() if _TAG.fullmatch(t.content)}
        tokens = list(enumerate(self.bytes))
        self.starting = _Table(
            (hash(data[:end]), token) for token, data in tokens for end in self.cuts(token)[1:]
        )
        self.holding = _Table(
            (hash(part), token)
            for token, data in tokens
            for part in {data[start:end] for start, end in combinations(self.cuts(token), 2)}
        )
        self.bar = functools.lru_cache(8)(functools.partial(BadWords, self))  # choices share one

    def cuts(self, token: int) -> list[int]:
        """Where its pieces start, and where it ends. A byte of a split character is a piece."""
        data = self.bytes[token]
        if token in self._whole:
            return [0, len(data)]
        pieces = _PIECE.findall(data.decode(errors="surrogateescape"))
        return [0, *accumulate(len(piece.encode(errors="surrogateescape")) for piece in pieces)]


class BadWords:
    """It keeps nothing of an answer, so drafts and moves to another worker need no care."""

    def __init__(self, spellings: Spellings, words: tuple[str, ...]) -> None:
        self._spellings, self.end_token = spellings, spellings.end_token
        encoded = {word.encode() for word in words}
        self._longest = max(map(len, encoded))
        self._anywhere = np.zeros(spellings.size, np.bool_)
        self._anywhere[spellings.holding.find([hash(word) for word in encoded])] = True
        self._rests = _Table(pair for word in encoded for pair in self._splits(word))

    def forbidden(self, output: Sequence[int]) -> np.ndarray:
        """A mask over the vocabulary."""
        spellings, later, begun = self._spellings, b"", list[int]()
        for token in reversed(output):
            if token in spellings.silent:
                continue
            later = spellings.bytes[token] + later
            begun += [hash(later[start:]) for start in spellings.cuts(token)[:-1]]
            if len(later) >= self._longest:
                break
        mask = self._anywhere.copy()
        mask[spellings.starting.find(self._rests.find(begun))] = True
        return mask

    def _splits(self, word: bytes) -> list[tuple[int, int]]:
        """Each beginning with its rest, where some token starts with that rest."""
        places = range(max(1, len(word) - self._spellings.longest), len(word))
        rests = [hash(word[place:]) for place in places]
        found = np.flatnonzero(self._spellings.starting.has(rests))
        return [(hash(word[: places[number]]), rests[number]) for number in found]
