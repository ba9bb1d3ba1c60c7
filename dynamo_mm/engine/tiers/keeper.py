"""Copies pages to a store on a thread of its own, and reads them back as a `PageSource`.

A page that waits to be copied holds no room. If its slots are reused first, it is dropped.
"""

import logging
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from dynamo_mm.engine.tiers.page_bytes import PageBytes
from dynamo_mm.engine.tiers.source import Page, PageName, ReadRate
from dynamo_mm.engine.tiers.stores import PageStore
from dynamo_mm.transfer.interface import EMBEDDINGS
from dynamo_mm.transfer.sharded import when_all

logger = logging.getLogger(__name__)

# While the engine computes on the same cores, copying takes this part of the time.
_SHARE_WHILE_BUSY = 0.01
_LONGEST_PAUSE_SECONDS = 0.25
_TIDY_SECONDS = 600.0
_READERS, _RUNS = 8, 4


class Keeper:
    def __init__(self, store: PageStore, memory: PageBytes, on_kept: Callable[[], None]) -> None:
        """`on_kept` is called on its own thread, whenever it has caught up."""
        self.store, self.tier, self.rate = store, store.tier, ReadRate()
        self.bytes_written = 0
        self._memory = memory
        self._most_waiting = -1
        self._on_kept = on_kept
        self._waiting: OrderedDict[PageName, Page] = OrderedDict()
        self._waiting_bytes = 0
        self._changed = threading.Condition()
        self._is_closed = self._has_warned = False
        self._readers = ThreadPoolExecutor(_READERS, thread_name_prefix=f"{self.tier} reads")
        self._thread = threading.Thread(target=self._work, name=f"{self.tier} writes", daemon=True)
        self._thread.start()

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def holds(self, name: PageName) -> bool:
        return self.store.takes(name[0]) and self.store.holds(name)

    def read(self, pages: Sequence[Page], done: Callable[[Sequence[Page]], None]) -> None:
        """In several runs at once: a pool's memory is slow to fill for the first time."""
        started, arrived = time.perf_counter(), list[Page]()

        def load(run: Sequence[Page]) -> None:
            for page in run:
                if self._try(partial(self._memory.fill, page, partial(self.store.load, page.name))):
                    arrived.append(page)
            one_ended(True)

        def ended(_: bool) -> None:
            self.rate.observe(arrived, time.perf_counter() - started)
            done(arrived)

        size = -(-len(pages) // _RUNS)
        runs = [pages[start : start + size] for start in range(0, len(pages), size)]
        one_ended = when_all(len(runs), ended)
        for run in runs:
            self._readers.submit(load, run)

    def keep(self, pages: Iterable[Page]) -> None:
        """They must stay unchanged until `lose`."""
        room = self.store.capacity // 2  # or a long prompt's end would push out its start
        with self._changed:
            for page in pages:
                if self.store.takes(page.region) and page.name not in self._waiting:
                    if (room := room - page.nbytes) < 0:
                        break
                    self._waiting[page.name] = page
                    self._waiting_bytes += page.nbytes
                    # A tile is small for what it cost.
                    self._waiting.move_to_end(page.name, last=page.region != EMBEDDINGS)
            self._changed.notify()

    def lose(self, name: PageName) -> None:
        with self._changed:
            if page := self._waiting.pop(name, None):
                self._waiting_bytes -= page.nbytes

    def pace(self, most_waiting: int) -> None:
        """It goes at full speed only while more bytes than these wait."""
        self._most_waiting = most_waiting
        if self._waiting and self._may_hurry():
            with self._changed:
                self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._readers.shutdown(wait=False, cancel_futures=True)

    def _work(self) -> None:
        tidy_at = pause = 0.0
        while not self._is_closed:
            if time.monotonic() >= tidy_at:
                self._try(self.store.tidy)
                tidy_at = time.monotonic() + _TIDY_SECONDS
                self._on_kept()
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._is_closed, _TIDY_SECONDS)
                self._changed.wait_for(self._may_hurry, pause)
                page = next(iter(self._waiting.values()), None)
            if page:
                started = time.thread_time()
                self._try(partial(self._copy, page))
                spent = time.thread_time() - started
                pause = min(spent / _SHARE_WHILE_BUSY, _LONGEST_PAUSE_SECONDS)
                with self._changed:
                    if self._waiting.get(page.name) is page:
                        self.lose(page.name)
                if not self._waiting:
                    self._on_kept()

    def _may_hurry(self) -> bool:
        return self._is_closed or self._waiting_bytes > self._most_waiting

    def _copy(self, page: Page) -> None:
        if not self.store.renew(page.name):
            parts = self._memory.get(page)
            if self.store.save(page.name, parts, lambda: self._waiting.get(page.name) is page):
                self.bytes_written += sum(part.nbytes for part in parts)

    def _try(self, work: Callable[[], bool | None]) -> bool:
        try:
            return bool(work())
        except Exception as error:  # whatever goes wrong costs only the cache
            if not (self._has_warned or self._is_closed):
                logger.warning("The %s cache is missing pages: %s", self.tier, error)
            self._has_warned = True
            return False
