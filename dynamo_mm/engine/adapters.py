"""The adapters that a worker holds. It asks for one that it lacks, and a job waits until then."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from dynamo_mm.engine.assets import MissingAssets
from dynamo_mm.engine.reporter import Reporter
from dynamo_mm.errors import RequestError
from dynamo_mm.models.loading.lora.bank import AdapterBank
from dynamo_mm.protocol import codec
from dynamo_mm.protocol.fairness import Ledger, Standing
from dynamo_mm.protocol.request import AdapterData

logger = logging.getLogger(__name__)


class _Waiter(NamedTuple):
    job: str
    key: bytes
    standing: Standing
    start: Callable[[], None]


class AdapterCache:
    def __init__(
        self,
        size: int,
        banks: Sequence[AdapterBank],
        missing: MissingAssets,
        reporter: Reporter,
        fail: Callable[[str, RequestError], None],
    ) -> None:
        # Those that are loaded or on their way, with their jobs; stalest first.
        self.held: OrderedDict[bytes, dict[str, None]] = OrderedDict()
        self.waiting: dict[str, _Waiter] = {}
        self._size = size
        self._banks = banks
        self._missing = missing
        self._reporter = reporter
        self._fail = fail

    def acquire(self, job: str, key: bytes, standing: Standing, start: Callable[[], None]) -> None:
        """`start` is called once the adapter is there. It then stays until `release`."""
        if not key:
            start()
        elif self._banks:
            self.waiting[job] = _Waiter(job, key, standing, start)
        else:
            raise RequestError("This worker was started without --enable-lora.", 500)

    def release(self, job: str) -> None:
        self.waiting.pop(job, None)
        for key, jobs in list(self.held.items()):
            jobs.pop(job, None)
            if not jobs and self._missing.drop(key):
                del self.held[key]

    def admit(self, ledger: Ledger) -> bool:
        """Returns whether any job started.

        While one waits for room, the stalest adapter takes no new job, so that it comes free.
        """
        leaving, waiting = None, len(self.waiting)
        for job, key, _, start in ledger.order(self.waiting.values()):
            if key not in self.held and not (leaving or self._make_room_for(key)):
                leaving = next(iter(self.held))
            if key in self.held and (key != leaving or job in self.held[key]):
                self.held[key][job] = None
                if key not in self._missing:
                    del self.waiting[job]
                    self.held.move_to_end(key)
                    start()
        return len(self.waiting) < waiting

    def take(self, adapter: AdapterData) -> None:
        if not self._missing.drop(key := adapter.key):
            return
        try:
            layers = codec.decode(adapter.layers)
            for bank in self._banks:
                bank.load(key, layers)
        except Exception:
            logger.exception("An adapter could not be loaded")
            for job in self._drop(key):
                self._fail(job, RequestError("A worker could not load the adapter.", 500))
        else:
            self._reporter.cache_changes[key] = True
            self._reporter.counters["adapters_loaded"] += 1

    def _make_room_for(self, key: bytes) -> bool:
        if len(self.held) >= self._size:
            if not (idle := next((key for key, jobs in self.held.items() if not jobs), None)):
                return False
            self._drop(idle)
        self._missing.want(key, self.held.setdefault(key, {}))
        return True

    def _drop(self, key: bytes) -> dict[str, None]:
        self._reporter.cache_changes[key] = False
        for bank in self._banks:
            bank.drop(key)
        return self.held.pop(key)
