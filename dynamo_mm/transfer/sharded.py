"""Moves KV between workers whose heads are spread over different numbers of ranks.

Each rank reads its own heads straight from the ranks that hold them. Between workers of one size
that is still one whole block at a time. Every rank holds all of a state that has no heads.
"""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch

from dynamo_mm.protocol import codec
from dynamo_mm.transfer.interface import EMBEDDINGS, Stripe, TransportFactory


@codec.message
class ShardedOffer:
    """A worker of one rank makes its transport's plain offer."""

    parts: tuple[bytes, ...]  # by rank


class OtherRanks(Protocol):
    def __len__(self) -> int: ...

    def offer(self, lease: str, region: str, blocks: Sequence[int]) -> list[bytes]: ...

    def revoke(self, lease: str) -> None: ...

    def read(
        self,
        offer: bytes,
        region: str,
        first: int,
        blocks: Sequence[int],
        done: Callable[[bool], None],
    ) -> None: ...


class ShardedTransport:
    def __init__(
        self,
        connect: TransportFactory,
        regions: Mapping[str, torch.Tensor],
        rank: int = 0,
        size: int = 1,
        others: OtherRanks | None = None,
    ) -> None:
        """Rank 0 passes each call about a cache on to `others`. The embeddings are its alone."""
        self._own = connect(regions)
        self.name = self._own.name
        self._regions = regions
        self._rank = rank
        self._size = size
        self._others = others

    def offer(self, lease: str, region: str, pages: Sequence[int]) -> bytes:
        own = self._own.offer(lease, region, pages)
        if region == EMBEDDINGS or not self._others:
            return own
        return codec.encode(ShardedOffer((own, *self._others.offer(lease, region, pages))))

    def revoke(self, lease: str) -> None:
        self._own.revoke(lease)
        if self._others:
            self._others.revoke(lease)

    def read(
        self,
        offer: bytes,
        region: str,
        first: int,
        pages: Sequence[int],
        done: Callable[[bool], None],
        stripe: Stripe | None = None,
    ) -> None:
        if region == EMBEDDINGS or not offer:
            self._own.read(offer, region, first, pages, done, stripe)
            return
        opened = codec.decode(offer)
        parts = opened.parts if isinstance(opened, ShardedOffer) else (offer,)
        sources = self._sources(parts, self._regions[region])
        done = _when_all(len(sources) + len(self._others or ()), done)
        if self._others:
            self._others.read(offer, region, first, pages, done)
        for part, part_stripe in sources:
            self._own.read(part, region, first, pages, done, part_stripe)

    def close(self) -> None:
        self._own.close()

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


def _when_all(count: int, done: Callable[[bool], None]) -> Callable[[bool], None]:
    results: list[bool] = []
    lock = threading.Lock()

    def one_done(succeeded: bool) -> None:
        with lock:
            results.append(succeeded)
            if len(results) == count:
                done(all(results))

    return one_done
