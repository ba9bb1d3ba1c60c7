"""Reads of pages that are under way, with their deadlines."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from dynamo_mm.engine.reporter import Reporter
from dynamo_mm.transfer.interface import EMBEDDINGS, PageRead, Transport

Post = Callable[[Callable[[], None]], None]
_T = TypeVar("_T")


@dataclass(eq=False)
class _Read:
    started: float
    overdue: Callable[[], None]


class PendingReads:
    def __init__(
        self,
        transport: Transport,
        regions: dict[str, torch.Tensor],
        timeout: float,
        post: Post,
        reporter: Reporter,
    ) -> None:
        """`post` runs a function on the engine's thread."""
        self._transport = transport
        self._regions = regions
        self.timeout = timeout
        self.post = post
        self._reporter = reporter
        self._timed: dict[_Read, None] = {}  # oldest first

    def start(
        self,
        offer: bytes,
        region: str,
        first: int,
        pages: Sequence[int],
        ended: Callable[[bool], None],
        overdue: Callable[[], None],
    ) -> None:
        """Read what another worker has offered. See `watch`."""
        started, finished = time.monotonic(), 0.0

        def end(succeeded: bool) -> None:
            if succeeded:
                kind = "embedding" if region == EMBEDDINGS else "kv"
                size = len(pages) * self._regions[region][0].nbytes
                self._reporter.counters[f"{kind}_bytes_received"] += size
                self._reporter.transfer_seconds += finished - started
            ended(succeeded)

        def done(succeeded: bool) -> None:
            nonlocal finished
            finished = time.monotonic()
            post_end(succeeded)

        post_end = self.watch(region, end, overdue)
        self._transport.read(PageRead(offer, region, first, pages), done)

    def watch(
        self, region: str, ended: Callable[[_T], None], overdue: Callable[[], None]
    ) -> Callable[[_T], None]:
        """Call it before a read starts. Any thread may call what it returns, to pass on the end.

        `overdue` may come first; the pages are being written until `ended`, however late.
        """
        if self._regions[region].is_cuda:
            # A step that is still running may write to blocks that a finished sequence gave up.
            torch.cuda.current_stream().synchronize()
        read = _Read(time.monotonic(), overdue)
        self._timed[read] = None

        def end(result: _T) -> None:
            self._timed.pop(read, None)
            ended(result)

        return lambda result: self.post(lambda: end(result))

    def has_overdue(self) -> bool:
        oldest = next(iter(self._timed), None)
        return oldest is not None and time.monotonic() - oldest.started > self.timeout

    def expire(self) -> None:
        while self.has_overdue():
            read = next(iter(self._timed))
            del self._timed[read]
            read.overdue()
