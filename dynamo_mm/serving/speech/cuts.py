"""Cuts a recording's speech into pieces that fit a model's window, and leaves out the rest."""

import numpy as np

from dynamo_mm.media.voice import RATE, Recording

# All are samples.
_LONGEST_PAUSE = 3 * RATE  # within a piece
_MARGIN = RATE // 5
_SEARCH = 8 * RATE
_LEAST = 3 * RATE  # a model invents words for a sliver
_BREATH = RATE // 4


def cut_to_fit(recording: Recording, window: int) -> list[range]:
    """Pieces that cover all speech, in order, none longer than `window`."""
    stretches: list[range] = []
    for span in recording.speech:
        goes_on = stretches and span.start - stretches[-1].stop < _LONGEST_PAUSE
        start = stretches.pop().start if goes_on else max(0, span.start - _MARGIN)
        stretches.append(range(start, min(span.stop + _MARGIN, len(recording.samples))))
    pieces = []
    for rest in stretches:
        while len(rest) > window:
            latest = min(rest.start + window, rest.stop - _LEAST)
            earliest = max(latest - _SEARCH, rest.start + window // 2)
            cut = quietest(recording.samples, earliest, latest)
            pieces.append(trim(recording, range(rest.start, cut)))
            rest = trim(recording, range(cut, rest.stop))
        pieces.append(rest)
    return [piece for piece in pieces if piece]


def trim(recording: Recording, piece: range) -> range:
    """Less the pauses at its ends."""
    if not (spans := recording.speech_in(piece)):
        return range(0)
    return range(
        max(piece.start, spans[0].start - _MARGIN), min(piece.stop, spans[-1].stop + _MARGIN)
    )


def halve(samples: np.ndarray, piece: range) -> tuple[range, range] | None:
    """None if it is too short for that."""
    if len(piece) < 2 * _LEAST:
        return None
    third = len(piece) // 3
    cut = quietest(samples, piece.start + third, piece.stop - third)
    return range(piece.start, cut), range(cut, piece.stop)


def quietest(samples: np.ndarray, start: int, end: int) -> int:
    energy = np.square(samples[start:end], dtype=np.int64).cumsum()
    return start + int((energy[_BREATH:] - energy[:-_BREATH]).argmin()) + _BREATH // 2
