"""Moves KV between workers whose heads are spread over different numbers of ranks.

Each rank reads its own heads straight from the ranks that hold them. Between workers of one size
that is still one whole block at a time. Every rank holds all of a state that has no heads.
"""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from dynamo_mm.protocol import codec
from dynamo_mm.transfer.interface import EMBEDDINGS, PageRead, Stripe, TransportFactory


@codec.message
class ShardedOffer:
    """A worker of one rank makes its transport's plain offer."""

    parts: tuple[bytes, ...]  # by rank


class ShardedTransport:
    def __init__(
        self,
        connect: TransportFactory,
        regions: Mapping[str, torch.Tensor],
        rank: int = 0,
        size: int = 1,
    ) -> None:
        self._own = connect(regions)
        self.name = self._own.name
        self._regions = regions
        self._rank = rank
        self._size = size

    def offer(self, lease: str, region: str, pages: Sequence[int]) -> bytes:
        return self._own.offer(lease, region, pages)

    def revoke(self, lease: str) -> None:
        self._own.revoke(lease)

    def close(self) -> None:
        self._own.close()

    def read(self, read: PageRead, done: Callable[[bool], None]) -> None:
        if read.region == EMBEDDINGS or not read.offer:
            self._own.read(read, done)
            return
        opened = codec.decode(read.offer)
        parts = opened.parts if isinstance(opened, ShardedOffer) else (read.offer,)
        sources = self._sources(parts, self._regions[read.region])
        done = when_all(len(sources), done)
        for part, stripe in sources:
            self._own.read(replace(read, offer=part, stripe=stripe), done)

    def _sources(
        self, parts: Sequence[bytes], kv: torch.Tensor
    ) -> list[tuple[bytes, Stripe | None]]:
        if len(parts) == self._size or kv.ndim == 3:
            return [(parts[self._rank % len(parts)], None)]
        # A run is the heads of one layer's keys, values or states. Offsets count through the whole
        # model's.
        runs = math.prod(kv.shape[1:3]) if kv.ndim == 6 else kv.shape[1]
        own_bytes = kv[0].nbytes // runs
        their_bytes = own_bytes * self._size // len(parts)
        own_start = self._rank * own_bytes
        sources: list[tuple[bytes, Stripe | None]] = []
        for rank, part in enumerate(parts):
            their_start = rank * their_bytes
            start = max(own_start, their_start)
            length = min(own_start + own_bytes, their_start + their_bytes) - start
            if length > 0:
                stripe = Stripe(runs, start - their_start, start - own_start, length)
                sources.append((part, stripe))
        return sources


def when_all(count: int, done: Callable[[bool], None]) -> Callable[[bool], None]:
    results: list[bool] = []
    lock = threading.Lock()

    def one_done(succeeded: bool) -> None:
        with lock:
            results.append(succeeded)
            if len(results) == count:
                done(all(results))

    return one_done
