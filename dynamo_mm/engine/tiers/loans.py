"""Lets another worker read what this one has cached.

A loan holds no room, so two workers never wait for each other's. If a page of it is reused, its
lease is revoked, and the read fails.
"""

import itertools
import logging
import time
from collections.abc import Callable, Sequence

from dynamo_mm.engine.tiers.source import Page, PageName, ReadRate
from dynamo_mm.protocol import codec
from dynamo_mm.transfer.interface import PageRead, Transport
from dynamo_mm.transfer.sharded import when_all

logger = logging.getLogger(__name__)


@codec.message
class LentRegion:
    region: str
    offer: bytes
    keys: tuple[bytes, ...]
    counts: tuple[int, ...]  # of each key's slots


class Lender:
    def __init__(self, transport: Transport) -> None:
        self.loans: dict[str, set[PageName]] = {}  # by job
        self._transport = transport

    def lend(self, job: str, pages: Sequence[Page]) -> bytes:
        self.loans[job] = {page.name for page in pages}
        lent = []
        for region in dict.fromkeys(page.region for page in pages):
            own = [page for page in pages if page.region == region]
            offer = self._transport.offer(job, region, [slot for p in own for slot in p.slots])
            keys, counts = tuple(p.key for p in own), tuple(len(p.slots) for p in own)
            lent.append(LentRegion(region, offer, keys, counts))
        return codec.encode(lent)

    def lose(self, name: PageName) -> None:
        for job in [job for job, names in self.loans.items() if name in names]:
            self.forget(job)

    def forget(self, job: str) -> None:
        if self.loans.pop(job, None):
            self._transport.revoke(job)


class BorrowedPages:
    """The `PageSource` that another worker's `Lender.lend` describes."""

    tier = "peer"

    def __init__(self, description: bytes, transport: Transport, rate: ReadRate) -> None:
        self.rate = rate
        self._transport = transport
        self._places: dict[PageName, tuple[bytes, int]] = {}
        for lent in codec.decode(description):
            starts = itertools.accumulate(lent.counts, initial=0)
            for key, start in zip(lent.keys, starts, strict=False):
                self._places[lent.region, key] = lent.offer, start

    def holds(self, name: PageName) -> bool:
        return name in self._places

    def read(self, pages: Sequence[Page], done: Callable[[Sequence[Page]], None]) -> None:
        runs: list[tuple[bytes, str, int, list[int]]] = []
        for page in pages:
            offer, start = self._places[page.name]
            if not (
                runs and runs[-1][1] == page.region and start == runs[-1][2] + len(runs[-1][3])
            ):
                runs.append((offer, page.region, start, []))
            runs[-1][3].extend(page.slots)
        started = time.perf_counter()

        def ended(succeeded: bool) -> None:
            arrived = pages if succeeded else ()
            self.rate.observe(arrived, time.perf_counter() - started)
            done(arrived)

        one_ended = when_all(len(runs), ended)
        for run in runs:
            try:
                self._transport.read(PageRead(*run), one_ended)
            except Exception as error:  # the transport may only now be started
                logger.warning("Nothing could be read from another worker: %r", error)
                one_ended(False)
