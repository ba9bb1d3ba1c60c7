"""Counts running requests, so that a model or a frontend can wait for their end."""

import asyncio
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dynamo_mm.protocol.status import Idleness


class Activity:
    def __init__(self) -> None:
        self._count = 0
        self._idle = asyncio.Event()
        self._idle.set()
        self._used_at = time.monotonic()
        self._keep_seconds = math.inf

    @property
    def is_idle(self) -> bool:
        return not self._count

    def idleness(self) -> Idleness:
        return Idleness(self.is_idle * (time.monotonic() - self._used_at), self._keep_seconds)

    def keep_for(self, seconds: float | None) -> None:
        """How long a model that was loaded on demand may stay idle. None changes nothing."""
        if seconds is not None:
            self._keep_seconds, self._used_at = seconds, time.monotonic()

    @contextmanager
    def running(self) -> Iterator[None]:
        self._count += 1
        self._idle.clear()
        try:
            yield
        finally:
            self._count -= 1
            self._used_at = time.monotonic()
            if not self._count:
                self._idle.set()

    async def wait_idle(self, timeout: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._idle.wait(), timeout)
