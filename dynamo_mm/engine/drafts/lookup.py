"""Guesses that an answer goes on as some text does. Tokens are characters, for a fast search."""

from collections.abc import Sequence

from dynamo_mm.engine.drafts.odds import Guess, Odds

# A guess's kind is how many tokens have matched, and whether that is near the last long match.
_LENGTHS = (0, 1, 2, 3, 4, 8)
_KIND_OF_RUN = (0, 1, 2, 3, 4, 4, 4, 4, 5)
_NEAR = len(_LENGTHS)
_NEAR_TOKENS = 48
_SURE_RUN = 3
# Far, and then near.
EXPECTED = (0.0, 0.2, 0.45, 0.65, 0.8, 0.92, 0.4, 0.65, 0.8, 0.85, 0.9, 0.92)
REPEATED = (0.0, 0.1, 0.25, 0.4, 0.55, 0.75, 0.1, 0.2, 0.4, 0.5, 0.6, 0.8)


def as_text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))


class Lookup:
    """It learns from every token of the answer, whether or not a step checked its guess."""

    def __init__(self, source: str, text: str, *, grows: bool) -> None:
        """A text that `grows` takes in the answer too."""
        self._source = source
        self._text = text
        self._grows = grows
        self._odds = Odds(REPEATED if grows else EXPECTED)
        self._recent = text[-_LENGTHS[-1] :] * grows
        self._place = -1 if grows else 0  # of the next token; -1 while it is lost
        self._run = 0
        self._near = 0 if grows else _NEAR
        self._anchor = self._place  # where the last long match ended
        self._missed = 0  # tokens since

    def follow(self, tokens: str) -> None:
        for token in tokens:
            is_hit = False
            if 0 <= self._place < len(self._text):
                is_hit = self._text[self._place] == token
                self._odds.learn(self._kind(self._run), is_hit)
            self._recent = self._recent[1 - _LENGTHS[-1] :] + token
            if self._grows:
                self._text += token
            self._missed += 1
            if not is_hit:
                self._find_place()
                continue
            self._place += 1
            self._run += 1
            if self._run >= _SURE_RUN:
                self._anchor, self._missed = self._place, 0

    def guess(self, most: int, least_chance: float) -> Guess:
        chances, chance = list[float](), 1.0
        ahead = self._text[self._place : self._place + most] if self._place >= 0 else ""
        if self._grows and ahead:  # a repeat may reach into itself
            ahead = (ahead * -(-most // len(ahead)))[:most]
        for run in range(self._run, self._run + len(ahead)):
            if (chance := chance * self._odds.of[self._kind(run)]) < least_chance:
                break
            chances.append(chance)
        return Guess(self._source, [*map(ord, ahead[: len(chances)])], chances)

    def _kind(self, run: int) -> int:
        return self._near + _KIND_OF_RUN[min(run, _LENGTHS[-1])]

    def _find_place(self) -> None:
        last, anchor = len(self._text) - 1, self._anchor
        self._run, self._place = self._longest(0, last)
        self._near = 0
        if anchor < 0:
            return
        run, place = self._longest(max(0, anchor - 2), min(last, anchor + _NEAR_TOKENS))
        if not run and self._missed <= 2:  # perhaps a word was only replaced
            place = anchor + self._missed
        if (
            place >= 0
            and self._odds.of[_NEAR + _KIND_OF_RUN[run]] >= self._odds.of[self._kind(self._run)]
        ):
            self._run, self._place, self._near = run, place, _NEAR

    def _longest(self, start: int, end: int) -> tuple[int, int]:
        """The length and the end of the best match of the answer's last tokens, in that range."""
        find = self._text.rfind if self._grows and not start else self._text.find
        best = 0, -1
        for length in _LENGTHS[1:]:
            if length > len(self._recent) or (at := find(self._recent[-length:], start, end)) < 0:
                break
            best = length, at + length
        return best
