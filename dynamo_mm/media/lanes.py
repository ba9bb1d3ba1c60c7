"""Thread pools by size of job, so that a small image never waits for a large clip."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from dynamo_mm.config.frontend import MB
from dynamo_mm.errors import RequestError

_T = TypeVar("_T")
# A long job calls this often. It raises once nobody waits for the result.
Checkpoint = Callable[[], None]


class _Abandoned(Exception):
    pass


class Lane:
    def __init__(self, name: str, threads: int, seconds: float) -> None:
        self._pool = ThreadPoolExecutor(threads, f"media-{name}")
        self._seconds = seconds

    async def run(self, job: Callable[[Checkpoint], _T]) -> _T:
        over = threading.Event()

        def checkpoint() -> None:
            if over.is_set():
                raise _Abandoned

        future = self._pool.submit(job, checkpoint)
        try:
            async with asyncio.timeout(self._seconds):
                return await asyncio.wrap_future(future)
        except TimeoutError:
            limit = f"{self._seconds:g} seconds (--media-decode-timeout)"
            if future.cancel():
                raise RequestError(f"Other media kept this waiting for {limit}.", 429) from None
            raise RequestError(f"The media was not decoded within {limit}.") from None
        finally:
            over.set()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


class Lanes:
    """The thread counts also bound the memory that decoding takes."""

    def __init__(self, seconds: float) -> None:
        cores = os.cpu_count() or 1
        self._small = Lane("small", max(2, min(cores, 16)), seconds)
        self._large = Lane("large", max(2, min(cores // 2, 8)), seconds)
        self._huge = Lane("huge", 1, seconds)
        self.video = Lane("video", max(2, min(cores // 4, 8)), seconds)
        self._long_audio = Lane("audio", max(2, min(cores // 4, 8)), seconds)
        self._bulk = Lane("bulk", 2, seconds)
        self.pages = Lane("pages", max(8, min(2 * cores, 32)), seconds)  # they mostly wait

    def for_reading(self, size: int) -> Lane:
        """For copying and hashing, which take time but little memory."""
        return self._small if size <= 16 * MB else self._bulk

    def for_decoding(self, size: int, pixels: int = 0) -> Lane:
        if size <= 4 * MB and pixels <= 4_500_000:
            return self._small
        return self._large if size <= 64 * MB and pixels <= 2**26 else self._huge

    def for_audio(self, size: int) -> Lane:
        return self._large if size <= 4 * MB else self._long_audio

    def close(self) -> None:
        for lane in (
            self._small,
            self._large,
            self._huge,
            self.video,
            self._long_audio,
            self._bulk,
            self.pages,
        ):
            lane.close()
