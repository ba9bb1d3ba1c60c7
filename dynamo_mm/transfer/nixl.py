"""One-sided NIXL reads.

The owner keeps a stamp per lease in registered memory and clears it before it reuses the pages.
The reader fetches the stamp after the data. If it is still there, so was the data, throughout:
a lease is confirmed without waiting for the owner's engine.
"""

import itertools
import logging
import queue
import threading
import time
import uuid
from collections.abc import Callable, Generator, Mapping, Sequence
from importlib import import_module

import numpy as np
import torch

from dynamo_mm.protocol import codec
from dynamo_mm.transfer.interface import NixlOffer, PageRead, nixl_package

logger = logging.getLogger(__name__)
nixl = import_module(f"{nixl_package()}._bindings")

# Stamps take the slots in turn. A lease that outlives a whole turn only loses its read.
_STAMP_SLOTS = 1 << 18
_POLL_SECONDS = (0.0001, 0.02)
_IDLE_PEER_SECONDS = 600.0


def _describe(region: torch.Tensor, pages: Sequence[int]) -> np.ndarray:
    page_bytes = region.stride(0) * region.element_size()
    rows = np.empty((len(pages), 3), np.uint64)
    rows[:, 0] = region.data_ptr() + np.asarray(pages, np.uint64) * np.uint64(page_bytes)
    rows[:, 1:] = page_bytes, max(region.get_device(), 0)
    return rows


def _cut(pages: np.ndarray, runs: int, start: int, length: int) -> np.ndarray:
    rows = pages.repeat(runs, axis=0)
    run_numbers = np.tile(np.arange(runs, dtype=np.uint64), len(pages))
    rows[:, 0] += run_numbers * (rows[:, 1] // runs) + start
    rows[:, 1] = length
    return rows


def _segment(on_gpu: bool) -> object:
    return nixl.VRAM_SEG if on_gpu else nixl.DRAM_SEG


class NixlTransport:
    name = "nixl"

    def __init__(self, regions: Mapping[str, torch.Tensor]) -> None:
        self._regions = dict(regions)
        self._stamps = torch.zeros(_STAMP_SLOTS, dtype=torch.int64)
        self._fetched_stamps = torch.zeros(_STAMP_SLOTS, dtype=torch.int64)
        self._next_stamp = itertools.count(1)
        self._next_fetch = itertools.count()
        self._leases: dict[str, int] = {}
        self._peer_last_used: dict[str, float] = {}

        # NIXL's Python class fixes the progress thread's delay at 0, which spins a whole core.
        config = nixl.nixlAgentConfig()
        config.useProgThread = True
        config.useListenThread = False
        config.pthrDelay = 100_000
        # A peer refuses a known name at a new address, so each start has its own.
        self._name = uuid.uuid4().hex
        self._agent = nixl.nixlAgent(self._name, config)
        self._agent.createBackend("UCX", {})
        for tensor in (*self._regions.values(), self._stamps, self._fetched_stamps):
            whole = (tensor.data_ptr(), tensor.nbytes, max(tensor.get_device(), 0), "")
            self._agent.registerMem(nixl.nixlRegDList(_segment(tensor.is_cuda), [whole]), [])
        self._metadata = self._agent.getLocalMD()

        # The agent takes no lock, so from here on only this thread calls it.
        self._new_reads: queue.SimpleQueue[Generator[None, None, None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._drive_reads, name="nixl", daemon=True)
        self._thread.start()

    def offer(self, lease: str, region: str, pages: Sequence[int]) -> bytes:
        if lease not in self._leases:
            stamp = self._leases[lease] = next(self._next_stamp)
            self._stamps.numpy()[stamp % _STAMP_SLOTS] = stamp
        stamp = self._leases[lease]
        tensor = self._regions[region]
        address = self._stamps.data_ptr() + stamp % _STAMP_SLOTS * self._stamps.element_size()
        rows = _describe(tensor, pages)
        return codec.encode(
            NixlOffer(self._name, self._metadata, rows, tensor.is_cuda, address, stamp)
        )

    def revoke(self, lease: str) -> None:
        stamp = self._leases.pop(lease, None)
        stamps = self._stamps.numpy()
        if stamp is not None and stamps[stamp % _STAMP_SLOTS] == stamp:
            stamps[stamp % _STAMP_SLOTS] = 0

    def read(self, read: PageRead, done: Callable[[bool], None]) -> None:
        self._new_reads.put(self._read(codec.decode(read.offer), read, done))

    def close(self) -> None:
        self._new_reads.put(None)
        self._thread.join(timeout=5)

    def _drive_reads(self) -> None:
        for region in self._regions.values():
            if region.is_cuda:
                # UCX turns CUDA IPC off on a thread that has no device.
                torch.cuda.set_device(region.device)
        reads: list[Generator[None, None, None]] = []
        last_start = 0.0
        while True:
            # Poll quickly while reads are young, and cheaply while a frozen peer holds one up.
            pause = np.clip((time.monotonic() - last_start) / 20, *_POLL_SECONDS)
            try:
                new = self._new_reads.get(timeout=pause if reads else None)
                if new is None:
                    return
                reads.append(new)
                last_start = time.monotonic()
            except queue.Empty:
                pass
            reads = [read for read in reads if next(read, True) is None]

    def _read(
        self, offer: NixlOffer, read: PageRead, done: Callable[[bool], None]
    ) -> Generator[None, None, None]:
        slot = next(self._next_fetch) % _STAMP_SLOTS
        remote_pages = offer.pages[read.first : read.first + len(read.pages)].copy()
        remote_stamp = np.array([[offer.stamp_address, self._stamps.element_size(), 0]], np.uint64)
        target = self._regions[read.region]
        own_pages, own_stamp = (
            _describe(target, read.pages),
            _describe(self._fetched_stamps, [slot]),
        )
        if stripe := read.stripe:
            remote_pages = _cut(remote_pages, stripe.runs, stripe.source_start, stripe.length)
            own_pages = _cut(own_pages, stripe.runs, stripe.target_start, stripe.length)
        try:
            self._meet(offer)
            yield from self._copy(offer, remote_pages, offer.on_gpu, own_pages, target.is_cuda)
            yield from self._copy(offer, remote_stamp, False, own_stamp, False)
        except Exception as error:  # NIXL's errors share no base class
            logger.warning("A NIXL read failed: %s", error)
            self._peer_last_used.pop(offer.agent, None)
            done(False)
        else:
            done(int(self._fetched_stamps[slot]) == offer.stamp)

    def _meet(self, offer: NixlOffer) -> None:
        now = time.monotonic()
        if offer.agent not in self._peer_last_used:
            # Nobody tells us when a peer has left for good.
            for peer, last_used in list(self._peer_last_used.items()):
                if now - last_used > _IDLE_PEER_SECONDS:
                    del self._peer_last_used[peer]
                    self._agent.invalidateRemoteMD(peer)
            self._agent.loadRemoteMD(offer.metadata)
        self._peer_last_used[offer.agent] = now

    def _copy(
        self,
        offer: NixlOffer,
        source: np.ndarray,
        source_on_gpu: bool,
        target: np.ndarray,
        target_on_gpu: bool,
    ) -> Generator[None, None, None]:
        local = nixl.nixlXferDList(_segment(target_on_gpu), target)
        remote = nixl.nixlXferDList(_segment(source_on_gpu), source)
        handle = self._agent.createXferReq(nixl.NIXL_READ, local, remote, offer.agent)
        try:
            status = self._agent.postXferReq(handle, b"")
            while status == nixl.NIXL_IN_PROG:
                yield
                self._peer_last_used[offer.agent] = time.monotonic()
                status = self._agent.getXferStatus(handle)
            if status != nixl.NIXL_SUCCESS:
                raise ConnectionError(status)
        finally:
            self._agent.releaseXferReq(handle)
