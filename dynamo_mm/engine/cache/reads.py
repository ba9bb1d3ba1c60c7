"""Reads from other workers that are under way, with their deadlines."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from dynamo_mm.engine.reporter import Reporter
from dynamo_mm.transfer.interface import EMBEDDINGS, PageRead, Transport

Post = Callable[[Callable[[], None]], None]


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
        self._timeout = timeout
        self._post = post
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
        """`overdue` may come first; the pages are being written until `ended`, however late."""
        tensor = self._regions[region]
        if tensor.is_cuda:
            # A step that is still running may write to blocks that a finished sequence gave up.
            torch.cuda.current_stream().synchronize()
        read = _Read(time.monotonic(), overdue)
        self._timed[read] = None

        def end(succeeded: bool, finished: float) -> None:
            self._timed.pop(read, None)
            if succeeded:
                kind = "embedding" if region == EMBEDDINGS else "kv"
                self._reporter.counters[f"{kind}_bytes_received"] += len(pages) * tensor[0].nbytes
                self._reporter.transfer_seconds += finished - read.started
            ended(succeeded)

        def done(succeeded: bool) -> None:
            finished = time.monotonic()
            self._post(lambda: end(succeeded, finished))

        self._transport.read(PageRead(offer, region, first, pages), done)

    def has_overdue(self) -> bool:
        oldest = next(iter(self._timed), None)
        return oldest is not None and time.monotonic() - oldest.started > self._timeout

    def expire(self) -> None:
        while self.has_overdue():
            read = next(iter(self._timed))
            del self._timed[read]
            read.overdue()
