"""What an engine needs of a place that holds pages, and how quickly such a place is read."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

# What opening a file or starting a transfer costs, as the bytes that take as long.
_OVERHEAD_BYTES = 64 << 10
_ASSUMED_BYTES_PER_SECOND = 1e9
# A read of this size counts as much as all that came before it.
_MEMORY_BYTES = 32 << 20
# A source that was found slow is left alone, so only age can give it another try.
_FORGOTTEN_SECONDS = 300.0

PageName = tuple[str, bytes]  # a region, and a block's hash or a tile's key


class Page(NamedTuple):
    """A block, a recurrent state or a tile's embedding, and where it lies in this worker."""

    region: str
    key: bytes
    slots: Sequence[int]
    nbytes: int  # a tile may not fill its last slot

    @property
    def name(self) -> PageName:
        return self.region, self.key


class ReadRate:
    def __init__(self) -> None:
        self._measured, self._measured_at = 0.0, -_FORGOTTEN_SECONDS

    def seconds(self, nbytes: float, pages: int = 1) -> float:
        return (nbytes + pages * _OVERHEAD_BYTES) * self._seconds_per_byte()

    def observe(self, pages: Sequence[Page], seconds: float) -> None:
        if size := sum(page.nbytes + _OVERHEAD_BYTES for page in pages):
            earlier = self._seconds_per_byte() * _MEMORY_BYTES
            self._measured = (earlier + seconds) / (_MEMORY_BYTES + size)
            self._measured_at = time.monotonic()

    def _seconds_per_byte(self) -> float:
        is_recent = time.monotonic() - self._measured_at < _FORGOTTEN_SECONDS
        return self._measured if is_recent else 1 / _ASSUMED_BYTES_PER_SECOND


class PageSource(Protocol):
    tier: str
    rate: ReadRate

    def holds(self, name: PageName) -> bool:
        """A hint, which may take long: the read decides."""

    def read(self, pages: Sequence[Page], done: Callable[[Sequence[Page]], None]) -> None:
        """Start to fill the pages' slots.

        `done` gets those that arrived whole. It is called once, on any thread, and only when
        nothing more will be written.
        """
