"""Runs the vision tower over queued tiles, a slice of time at a call."""

import itertools
import logging
import time
from collections import deque
from collections.abc import Generator
from typing import NamedTuple

import numpy as np
import torch

from dynamo_mm.engine.pacer import Cores
from dynamo_mm.engine.reporter import Reporter
from dynamo_mm.engine.shares import Shares
from dynamo_mm.engine.tiles.embedding_cache import CachedTile
from dynamo_mm.models.interface import Tower
from dynamo_mm.models.loading.lora.bank import ALL_ROWS, AdapterBank
from dynamo_mm.protocol.fairness import Standing

logger = logging.getLogger(__name__)

# A CPU gains nothing from a batch larger than one usual tile, and its first result comes later.
_BATCH_PIXELS = {"cpu": 3 * 512 * 512, "cuda": 3 * 512 * 512 * 32}

Queued = tuple[CachedTile, np.ndarray]
Encoded = tuple[CachedTile, torch.Tensor | None]


class Owner(NamedTuple):
    request: str
    standing: Standing


class TileEncoder:
    def __init__(
        self,
        tower: Tower,
        bank: AdapterBank | None,
        device: torch.device,
        shares: Shares,
        reporter: Reporter,
        cores: Cores | None = None,
    ) -> None:
        self._cores = cores
        self._shares = shares
        self._reporter = reporter
        self._tower = tower
        self._bank = bank
        self._batch_pixels = _BATCH_PIXELS[device.type]
        self._queues: dict[Owner, deque[Queued]] = {}  # oldest first
        self._turns = itertools.count()
        self._batch: list[Queued] = []
        self._work: Generator[None, None, list[Encoded]] | None = None

    @property
    def busy(self) -> bool:
        return self._work is not None or bool(self._queues)

    def add(self, owner: Owner, entry: CachedTile, pixels: np.ndarray) -> None:
        self._queues.setdefault(owner, deque()).append((entry, pixels))

    def run(self, seconds: float) -> list[Encoded]:
        """Work until a batch is done or the next piece would overrun `seconds`.

        A tile comes back without an embedding if it failed, or if nobody wants it any more.
        """
        if self._work is None:
            self._batch = self._take_batch()
            self._work = self._encode(self._batch)
        self._reporter.working.update(job for entry, _ in self._batch for job in entry.holders)
        now = time.perf_counter()
        deadline, longest_piece = now + seconds, 0.0
        while True:
            if self._cores:  # a neighbour's step takes some, and soon gives them back
                self._cores.claim(for_prompts=True)
            try:
                next(self._work)
            except StopIteration as finished:
                self._work, self._batch = None, []
                return finished.value
            before, now = now, time.perf_counter()
            longest_piece = max(longest_piece, now - before)
            if now + longest_piece > deadline:
                return []

    def _take_batch(self) -> list[Queued]:
        batch: list[Queued] = []
        room = self._batch_pixels
        # The least work goes first, so a photo does not wait for a whole video.
        queues = self._queues
        for owner in self._shares.order(queues, lambda each: len(queues[each]), next(self._turns)):
            tiles = self._queues[owner]
            while tiles and (not batch or _joins(tiles[0], batch[0], room)):
                batch.append(tiles.popleft())
                room -= batch[-1][1].size
                self._shares.charge_tile(owner.standing, batch[-1][1].size)
            if tiles:
                break
            del self._queues[owner]
        return batch

    def _encode(self, batch: list[Queued]) -> Generator[None, None, list[Encoded]]:
        nothing: list[Encoded] = [(entry, None) for entry, _ in batch]
        try:
            if self._bank and any(entry.holders for entry, _ in batch):
                self._bank.choose([(batch[0][0].tile.adapter, ALL_ROWS)])
            work = self._tower([pixels for _, pixels in batch])
            while any(entry.holders for entry, _ in batch):
                next(work)
                yield
        except StopIteration as finished:
            return list(zip((entry for entry, _ in batch), finished.value, strict=True))
        except Exception:
            if len(batch) == 1:
                logger.exception("A tile could not be encoded")
                return nothing
            # Find the tile that is at fault, so that it harms no other.
            alone: list[Encoded] = []
            for queued in batch:
                alone += yield from self._encode([queued])
            return alone
        return nothing


def _joins(queued: Queued, first: Queued, room: int) -> bool:
    return queued[1].size <= room and queued[0].tile.adapter == first[0].tile.adapter
