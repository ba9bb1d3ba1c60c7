"""Finds markers in text that arrives in pieces."""

from bisect import bisect_right
from collections.abc import Iterable


class Scanner:
    """Holds back exactly the text that could still become a marker."""

    def __init__(self, markers: Iterable[str]) -> None:
        self._markers = tuple(sorted(set(markers)))
        self._initials = frozenset(marker[0] for marker in self._markers)
        self._held = ""

    def feed(self, text: str, *, final: bool = False, match: bool = True) -> tuple[str, str, str]:
        """Return the text before the leftmost marker, the marker, and the text after it.

        Without a marker, the last two are empty. `match=False` passes over complete markers.
        """
        if not self._held and self._initials.isdisjoint(text):
            return text, "", ""
        seen, text, self._held = len(self._held), self._held + text, ""
        hold = len(text)
        for start, character in enumerate(text):
            if character not in self._initials:
                continue
            if match and text.startswith(self._markers, start):
                for marker in self._markers:
                    end = start + len(marker)
                    if end > seen and text.startswith(marker, start):
                        return text[:start], marker, text[end:]
            if start < hold and not final and self._could_grow(text[start:]):
                hold = start
        self._held = text[hold:]
        return text[:hold], "", ""

    def _could_grow(self, tail: str) -> bool:
        following = bisect_right(self._markers, tail)
        return following < len(self._markers) and self._markers[following].startswith(tail)
