"""How many requests are at the server at once."""

import asyncio

FIRST_SIZE = 32
_MAX_BYTES = 256 * 1024 * 1024
# A request that takes longer than the first has mostly been queueing, so the workers are full.
# The second is well within the server's queue timeout.
_GROW_BELOW_SECONDS, _SHRINK_ABOVE_SECONDS = 60, 180
_SMALLEST_FULL_SIZE = 8


class SendWindow:
    """Two cores are full with a few requests and a GPU needs hundreds, so it finds its size."""

    def __init__(self, largest: int, first: int = FIRST_SIZE) -> None:
        self.size = min(first, largest)
        self._largest = largest
        self._requests = self._bytes = 0
        self._left = asyncio.Event()

    async def enter(self, size_bytes: int) -> None:
        """For one caller. A request of any size may be alone in the window."""
        while self._requests and (
            self._requests >= self.size or self._bytes + size_bytes > _MAX_BYTES
        ):
            self._left.clear()
            await self._left.wait()
        self._requests += 1
        self._bytes += size_bytes

    def leave(self, size_bytes: int) -> None:
        self._requests -= 1
        self._bytes -= size_bytes
        self._left.set()

    def answered(self, seconds: float) -> None:
        if seconds < _GROW_BELOW_SECONDS:
            self.size = min(self.size + 1, self._largest)
        elif seconds > _SHRINK_ABOVE_SECONDS and self.size > _SMALLEST_FULL_SIZE:
            self.size -= 1

    def turned_away(self) -> None:
        self.size = max(1, self.size - 1)
