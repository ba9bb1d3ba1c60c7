"""What an engine needs of a transport.

A region is a contiguous tensor whose first axis counts pages: KV blocks, recurrent states,
or runs of embedding rows. A page is the unit of transfer.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch

from dynamo_mm.protocol.codec import message

EMBEDDINGS = "embeddings"


def nixl_package() -> str:
    """NIXL has a build for each CUDA version, and any of them serves a CPU."""
    return f"nixl_cu{(torch.version.cuda or '13').partition('.')[0]}"


def cache_region(group: int) -> str:
    return f"cache {group}"


def cache_regions(pools: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
    return {cache_region(group): pool for group, pool in enumerate(pools)}


class Stripe(NamedTuple):
    """A part of every page: each side's page is `runs` equal runs, and these bytes of each move."""

    runs: int
    source_start: int
    target_start: int
    length: int


@message
class PageRead:
    """The offered pages, from number `first` on, go into our own `pages`."""

    offer: bytes
    region: str
    first: int
    pages: Sequence[int]
    stripe: Stripe | None = None


@message
class NixlOffer:
    """A worker may have to open one before it has imported NIXL."""

    agent: str
    metadata: bytes
    pages: np.ndarray  # uint64 rows of address, length and device
    on_gpu: bool
    stamp_address: int
    stamp: int


class Transport(Protocol):
    name: str

    def offer(self, lease: str, region: str, pages: Sequence[int]) -> bytes:
        """Let others read these pages, which must stay unchanged until `revoke(lease)`."""

    def revoke(self, lease: str) -> None:
        """After this the pages may be reused: a read that overlaps the reuse will fail."""

    def read(self, read: PageRead, done: Callable[[bool], None]) -> None:
        """Start to copy.

        `done(True)` means that all arrived while the lease held. It is called once, on another
        thread, and only when nothing more will be written; for a frozen owner that can be late.
        """

    def close(self) -> None: ...


class NoTransport:
    """For a worker that does everything itself. Whoever reads from it recomputes."""

    name = ""

    def offer(self, lease: str, region: str, pages: Sequence[int]) -> bytes:
        return b""

    def revoke(self, lease: str) -> None:
        pass

    def read(self, read: PageRead, done: Callable[[bool], None]) -> None:
        done(False)

    def close(self) -> None:
        pass


class LateTransport:
    """For a worker that may never lend or borrow. It starts the real one when it first does."""

    name = ""

    def __init__(self, start: Callable[[], Transport]) -> None:
        self._start = start
        self._started: Transport | None = None

    def offer(self, lease: str, region: str, pages: Sequence[int]) -> bytes:
        return self._own().offer(lease, region, pages)

    def revoke(self, lease: str) -> None:
        if self._started:
            self._started.revoke(lease)

    def read(self, read: PageRead, done: Callable[[bool], None]) -> None:
        self._own().read(read, done)

    def close(self) -> None:
        if self._started:
            self._started.close()

    def _own(self) -> Transport:
        self._started = self._started or self._start()
        return self._started


TransportFactory = Callable[[Mapping[str, torch.Tensor]], Transport]
