"""Cuts a recording where it is quietest, so that its pieces can be transcribed side by side."""

import numpy as np

_SEARCH_SECONDS = 8
# A model invents words for a sliver.
_LEAST_SECONDS = 3
_PAUSE_SECONDS = 0.25


def cut_to_fit(samples: np.ndarray, window: int, rate: int) -> list[range]:
    """Adjoining pieces that cover all samples, none longer than `window`."""
    pieces, start = [], 0
    while len(samples) - start > window:
        latest = min(start + window, len(samples) - _LEAST_SECONDS * rate)
        earliest = max(latest - _SEARCH_SECONDS * rate, start + window // 2)
        cut = _quietest(samples, earliest, latest, rate)
        pieces.append(range(start, cut))
        start = cut
    return [*pieces, range(start, len(samples))]


def halve(samples: np.ndarray, piece: range, rate: int) -> tuple[range, range] | None:
    """None if it is too short for that."""
    if len(piece) < 2 * _LEAST_SECONDS * rate:
        return None
    third = len(piece) // 3
    cut = _quietest(samples, piece.start + third, piece.stop - third, rate)
    return range(piece.start, cut), range(cut, piece.stop)


def _quietest(samples: np.ndarray, start: int, end: int, rate: int) -> int:
    pause = int(_PAUSE_SECONDS * rate)
    energy = np.square(samples[start:end], dtype=np.int64).cumsum()
    return start + int((energy[pause:] - energy[:-pause]).argmin()) + pause // 2
