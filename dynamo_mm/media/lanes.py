"""Thread pools by size of job, so that a small image never waits for a large clip."""

import asyncio
import copy
import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from dynamo_mm.config.frontend import MB
from dynamo_mm.errors import RequestError
from dynamo_mm.media.requester import requester
from dynamo_mm.protocol.fairness import FairQueue, Ledger, Standing

_T = TypeVar("_T")
# A long job calls this often. It raises once nobody waits for the result.
Checkpoint = Callable[[], None]
_HALF_LIFE_SECONDS = 30


class _Abandoned(Exception):
    pass


class _Call(Future[_T]):
    def __init__(self, job: Callable[[], _T], standing: Standing) -> None:
        super().__init__()
        self.job, self.standing = job, standing


class Lane:
    def __init__(self, name: str, threads: int, seconds: float) -> None:
        self._pool = ThreadPoolExecutor(threads, f"media-{name}")
        self._seconds = seconds
        self._lock = threading.Lock()
        self._ledger = Ledger(_HALF_LIFE_SECONDS)
        self._queue: FairQueue[_Call[Any]] = FairQueue(self._ledger)

    def within(self, seconds: float) -> "Lane":
        """The same threads and queue, with another deadline."""
        lane = copy.copy(self)
        lane._seconds = seconds
        return lane

    async def run(self, job: Callable[[Checkpoint], _T]) -> _T:
        over = threading.Event()

        def checkpoint() -> None:
            if over.is_set():
                raise _Abandoned

        future = _Call(partial(job, checkpoint), requester().standing)
        with self._lock:
            self._queue.add(future)
        self._pool.submit(self._run_next)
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
            with self._lock:
                self._queue.discard(future)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        with self._lock:
            while self._queue:
                self._queue.take().cancel()

    def _run_next(self) -> None:
        with self._lock:
            if not self._queue:
                return
            future = self._queue.take()
        if not future.set_running_or_notify_cancel():
            return
        started = time.monotonic()
        try:
            future.set_result(future.job())
        except BaseException as error:
            future.set_exception(error)
        with self._lock:
            self._ledger.charge(future.standing, time.monotonic() - started)
        del future  # or a failure's traceback would hold the job's file until a collection


def open_lanes() -> dict[str, Lane]:
    """The thread counts also bound the memory that decoding takes."""
    cores = os.cpu_count() or 1
    threads = {
        "small": max(2, min(cores, 16)),
        "large": max(2, min(cores // 2, 8)),
        "huge": 1,
        "video": max(2, min(cores // 4, 8)),
        "audio": max(2, min(cores // 4, 8)),
        "bulk": 2,
        "pages": max(8, min(2 * cores, 32)),  # they mostly wait
    }
    return {name: Lane(name, count, math.inf) for name, count in threads.items()}


class Lanes:
    """A frontend's lanes, with one model's deadline."""

    def __init__(self, shared: Mapping[str, Lane], seconds: float) -> None:
        self._lanes = {name: lane.within(seconds) for name, lane in shared.items()}
        self.video, self.pages = self._lanes["video"], self._lanes["pages"]

    def for_reading(self, size: int) -> Lane:
        """For copying and hashing, which take time but little memory."""
        return self._lanes["small" if size <= 16 * MB else "bulk"]

    def for_decoding(self, size: int, pixels: int = 0) -> Lane:
        if size <= 4 * MB and pixels <= 4_500_000:
            return self._lanes["small"]
        return self._lanes["large" if size <= 64 * MB and pixels <= 2**26 else "huge"]

    def for_audio(self, size: int) -> Lane:
        return self._lanes["large" if size <= 4 * MB else "audio"]
