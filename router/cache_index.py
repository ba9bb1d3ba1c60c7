"""Which workers hold which KV blocks and tiles. It is a hint: workers ask for what they lack."""

import heapq
from collections.abc import Container, Iterable

import numpy as np

from dynamo_mm.protocol.request import Tile


class CacheIndex:
    """A key's holders are the bits of one integer, so that a lookup covers all workers at once."""

    def __init__(self) -> None:
        self._holders: dict[bytes, int] = {}
        self._reported: list[set[bytes]] = []  # by slot
        self._free_slots: list[int] = []
        self._disks: dict[str, tuple[int, int]] = {}  # each one's slot, and its count of workers

    def join(self) -> int:
        if self._free_slots:
            return heapq.heappop(self._free_slots)
        self._reported.append(set())
        return len(self._reported) - 1

    def leave(self, slot: int) -> None:
        self.update(slot, (), list(self._reported[slot]))
        heapq.heappush(self._free_slots, slot)

    def join_disk(self, name: str) -> int:
        """The workers that share a disk all report to its one slot."""
        slot, workers = self._disks.get(name) or (self.join(), 0)
        self._disks[name] = slot, workers + 1
        return slot

    def leave_disk(self, name: str) -> None:
        slot, workers = self._disks.pop(name)
        if workers > 1:
            self._disks[name] = slot, workers - 1
        else:
            self.leave(slot)

    def reported(self, slot: int) -> Container[bytes]:
        """Without the keys that are only expected."""
        return self._reported[slot]

    def update(self, slot: int, stored: Iterable[bytes], evicted: Iterable[bytes]) -> None:
        self._reported[slot].update(stored)
        self._reported[slot].difference_update(evicted)
        self.expect(slot, stored)
        self.settle(slot, evicted)

    def expect(self, slot: int, keys: Iterable[bytes]) -> None:
        """Count keys as held until `settle`, so that requests that arrive together meet."""
        bit = 1 << slot
        for key in keys:
            self._holders[key] = self._holders.get(key, 0) | bit

    def settle(self, slot: int, keys: Iterable[bytes]) -> None:
        others, reported = ~(1 << slot), self._reported[slot]
        for key in keys:
            if key not in reported and (holders := self._holders.pop(key, 0) & others):
                self._holders[key] = holders

    def prefix_blocks(self, hashes: Iterable[bytes]) -> np.ndarray:
        """By slot, how many of the leading blocks it holds."""
        counts: dict[int, int] = {}
        holders = -1
        for block_hash in hashes:
            if not (holders := holders & self._holders.get(block_hash, 0)):
                break
            counts[holders] = counts.get(holders, 0) + 1
        return self._add_up(counts)

    def tile_rows(self, tiles: Iterable[Tile]) -> np.ndarray:
        """By slot, how many of the tiles' rows it holds."""
        counts: dict[int, int] = {}
        for tile in tiles:
            if holders := self._holders.get(tile.key):
                counts[holders] = counts.get(holders, 0) + tile.rows
        return self._add_up(counts)

    def _add_up(self, counts: dict[int, int]) -> np.ndarray:
        slots = len(self._reported)
        width = -(-slots // 8)
        packed = np.frombuffer(b"".join(h.to_bytes(width, "little") for h in counts), np.uint8)
        bits = np.unpackbits(packed.reshape(-1, width), axis=1, count=slots, bitorder="little")
        return np.einsum("k,ks->s", np.fromiter(counts.values(), np.int32), bits)
