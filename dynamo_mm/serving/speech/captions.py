"""Which words of a turn can be shown before it has ended: those on which two readings agree."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import takewhile

from dynamo_mm.media.voice import RATE
from dynamo_mm.serving.speech.transcription import Segment

_UNSPACED = "\u0e00-\u0eff\u3040-\u9fff"  # Thai, Lao, Japanese and Chinese
_WORD = re.compile(rf"\s*(?:[{_UNSPACED}]|[^\s{_UNSPACED}]+)")
_LONGEST_WINDOW_SECONDS = 15


class Captions:
    """What it has given out is never taken back, though the last reading may differ from it."""

    def __init__(self) -> None:
        self.first = 0  # the turn's sample from which the next reading is to start
        self._shown: list[str] = []
        self._behind = 0  # of those, how many lie before `first`
        self._previous: list[str] = []

    def advance(self, segments: Sequence[Segment]) -> str:
        """The new text, after a reading from `first` to the sound's present end."""
        words = _WORD.findall("".join(segment.text for segment in segments))
        pairs = zip(_plain(words[:-1]), _plain(self._previous), strict=False)  # the last is cut
        agreed = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        text = self._show(words[_place_after(self._shown[self._behind :], words) : agreed])
        self._previous = words
        if len(segments) > 1 and segments[-1].end > _LONGEST_WINDOW_SECONDS:
            # Finished phrases are not read again, so a long turn costs no more each second.
            done = len(words) - len(_WORD.findall(segments[-1].text))
            text += self._show(words[_place_after(self._shown[self._behind :], words) : done])
            self._behind += _place_after(words[:done], self._shown[self._behind :])
            self._previous = words[done:]
            self.first += round((segments[-2].end + segments[-1].start) / 2 * RATE)
        return text

    def finish(self, transcript: str) -> str:
        """The rest, after the reading of the whole turn."""
        words = _WORD.findall(f" {transcript}")
        return self._show(words[_place_after(self._shown, words) :])

    def _show(self, words: list[str]) -> str:
        text = "".join(words) if self._shown else "".join(words).lstrip()
        self._shown += words
        return text


def _plain(words: Sequence[str]) -> list[str]:
    return [re.sub(r"\W", "", word).casefold() for word in words]


def _place_after(earlier: Sequence[str], words: Sequence[str]) -> int:
    """How many of `words` say what `earlier` said, perhaps in another spelling."""
    # Without this bound, a phrase that is said again could be taken for its first time.
    near = _plain(words[: len(earlier) + 2 + len(earlier) // 8])
    blocks = SequenceMatcher(None, _plain(earlier), near, False).get_matching_blocks()[:-1]
    own, theirs, _ = blocks[-1] if blocks else (0, 0, 0)
    return min(len(words), theirs + len(earlier) - own)
