"""Chooses workers. Costs are in units of one prompt token."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dynamo_mm.protocol.request import Tile
from dynamo_mm.router.cache_index import CacheIndex
from dynamo_mm.router.peer import Peer

_ENCODED_ROW_COST = 4.0
# Work that a cache would have spared delays this request, and then all that queue behind it.
_OWN_WORK_WEIGHT = 2.0
# A decode worker reads the KV that it lacks, which is far cheaper than computing it.
_RECEIVED_TOKEN_COST = 0.25
# Loading one pauses a worker's streams, and may push another out.
_ADAPTER_COST = 256


class Demand(NamedTuple):
    tokens: int
    block_hashes: Sequence[bytes]
    tiles: Sequence[Tile]  # distinct, and without those that came as embeddings
    adapter: bytes = b""


class Pick(NamedTuple):
    peer: Peer
    uncached_tokens: int
    uncached_rows: int

    @property
    def cost(self) -> float:
        return self.uncached_tokens + _ENCODED_ROW_COST * self.uncached_rows


class Policy:
    def __init__(self, mode: str, index: CacheIndex) -> None:
        self._mode = mode
        self._index = index
        self._turns: Counter[str] = Counter()

    def for_prompt(self, role: str, peers: Sequence[Peer], demand: Demand) -> Pick:
        slots = np.fromiter([peer.slot for peer in peers], np.intp)
        blocks = self._index.prefix_blocks(demand.block_hashes)[slots]
        tokens = demand.tokens - blocks * peers[0].engine.block_size
        rows = sum(tile.rows for tile in demand.tiles) - self._index.tile_rows(demand.tiles)[slots]
        if role == "decode":
            work = _RECEIVED_TOKEN_COST * tokens
        else:
            work = _OWN_WORK_WEIGHT * (tokens + _ENCODED_ROW_COST * rows)
        if demand.adapter:
            work = work - self._index.tile_rows([Tile(demand.adapter, _ADAPTER_COST)])[slots]
        best = self._cheapest(role, peers, work)
        return Pick(peers[best], int(tokens[best]), int(rows[best]))

    def for_tile(self, peers: Sequence[Peer], tile: Tile) -> Peer:
        """In every mode a worker that holds the tile wins: nothing is encoded twice."""
        held = self._index.tile_rows([tile])
        holders = [peer for peer in peers if held[peer.slot]]
        peers = holders or peers
        return peers[self._cheapest("held tile" if holders else "tile", peers, 0.0)]

    def _cheapest(self, queue: str, peers: Sequence[Peer], work: np.ndarray | float) -> int:
        turn = self._turns[queue] % len(peers)
        self._turns[queue] += 1
        if self._mode == "round-robin":
            return turn
        loads = np.fromiter([peer.load for peer in peers], np.float64)
        costs = loads + work if self._mode == "kv" else loads
        # Equals take turns.
        return (turn + int(np.roll(costs, -turn).argmin())) % len(peers)
