"""A guess, and how often guesses like it have been right in the same answer."""

from collections.abc import Sequence
from typing import NamedTuple

_PRIOR_TRIES = 4.0
_MEMORY = 0.97


class Guess(NamedTuple):
    source: str
    tokens: Sequence[int] = ()
    chances: Sequence[float] = ()  # that a token and all before it are right

    @property
    def worth(self) -> float:
        return sum(self.chances)


class Odds:
    """By kind of guess, the chance that one more token is right."""

    def __init__(self, priors: Sequence[float]) -> None:
        self.of = list(priors)
        self._tries = [_PRIOR_TRIES] * len(priors)

    def learn(self, kind: int, outcome: float, weight: float = 1.0) -> None:
        self._tries[kind] = tries = _MEMORY**weight * self._tries[kind] + weight
        self.of[kind] += weight * (outcome - self.of[kind]) / tries
