"""The adapters that a worker holds. It asks for one that it lacks, and a job waits until then."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from dynamo_mm.engine.reporter import Reporter
from dynamo_mm.errors import RequestError
from dynamo_mm.protocol import codec
from dynamo_mm.protocol.messages import NeedAssets
from dynamo_mm.protocol.request import LowRank

logger = logging.getLogger(__name__)


class Holder(Protocol):
    def load(self, key: bytes, adapter: Sequence[LowRank]) -> None: ...

    def drop(self, key: bytes) -> None: ...


class _Waiter(NamedTuple):
    key: bytes
    start: Callable[[], None]


class AdapterCache:
    def __init__(
        self,
        size: int,
        holders: Sequence[Holder],
        reporter: Reporter,
        fail: Callable[[str, RequestError], None],
    ) -> None:
        self.loaded: OrderedDict[bytes, set[str]] = OrderedDict()  # with their jobs; stalest first
        self.waiting: dict[str, _Waiter] = {}
        self._size = size
        self._holders = holders
        self._reporter = reporter
        self._fail = fail
        self._asked: dict[bytes, str] = {}  # the job through which each is on its way

    def acquire(self, job: str, key: bytes, start: Callable[[], None]) -> None:
        """`start` is called once the adapter is there. It then stays until `release`."""
        if not key:
            start()
        elif self._holders:
            self.waiting[job] = _Waiter(key, start)
        else:
            raise RequestError("This worker was started without --enable-lora.", 500)

    def release(self, job: str) -> None:
        if (waiter := self.waiting.pop(job, None)) and self._asked.get(waiter.key) == job:
            del self._asked[waiter.key]
        for jobs in self.loaded.values():
            jobs.discard(job)

    def admit(self) -> bool:
        """Returns whether any job started.

        While one waits for room, the stalest adapter takes no new job, so that it comes free.
        """
        leaving, is_full, waiting = None, False, len(self.waiting)
        for job, (key, start) in list(self.waiting.items()):
            if key in self.loaded:
                if key != leaving:
                    del self.waiting[job]
                    self.loaded[key].add(job)
                    self.loaded.move_to_end(key)
                    start()
            elif key not in self._asked and not is_full:
                if is_full := not self._make_room():
                    leaving = next(iter(self.loaded), None)
                else:
                    self._asked[key] = job
                    self._reporter.events.append(NeedAssets(job, (key,)))
        return len(self.waiting) < waiting

    def take(self, key: bytes, content: bytes) -> None:
        if self._asked.pop(key, None) is None:
            return
        jobs = [job for job, waiter in self.waiting.items() if waiter.key == key]
        try:
            adapter = codec.decode(content)
            for holder in self._holders:
                holder.load(key, adapter)
        except Exception:
            logger.exception("An adapter could not be loaded")
            self._drop(key)
            for job in jobs:
                self._fail(job, RequestError("A worker could not load the adapter.", 500))
            return
        self.loaded[key] = set(jobs)
        self._reporter.cache_changes[key] = True
        self._reporter.counters["adapters_loaded"] += 1
        for job in jobs:
            self.waiting.pop(job).start()

    def _make_room(self) -> bool:
        if len(self.loaded) + len(self._asked) < self._size:
            return True
        if key := next((key for key, jobs in self.loaded.items() if not jobs), None):
            self._drop(key)
        return key is not None

    def _drop(self, key: bytes) -> None:
        self.loaded.pop(key, None)
        self._reporter.cache_changes[key] = False
        for holder in self._holders:
            holder.drop(key)
