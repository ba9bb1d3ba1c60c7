"""Chooses workers. Costs are in units of one prompt token."""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from dynamo_mm.protocol.request import Tile
from dynamo_mm.router.cache_index import CacheIndex
from dynamo_mm.router.peer import Peer

_ENCODED_ROW_COST = 4.0
_WEIGHTS = np.array([1, _ENCODED_ROW_COST])
_READ_ROW_COST = 0.1
# A lender answers only after its step.
_LOAN_COST = 128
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
    lender: Peer | None = None  # whose pages count as cached

    @property
    def cost(self) -> float:
        return self.uncached_tokens + _ENCODED_ROW_COST * self.uncached_rows


class Policy:
    def __init__(self, mode: str, index: CacheIndex) -> None:
        self._mode = mode
        self._index = index
        self._turns: Counter[str] = Counter()

    def for_prompt(
        self, role: str, peers: Sequence[Peer], demand: Demand, lenders: Sequence[Peer] = ()
    ) -> Pick:
        if len(peers) == 1 and not (demand.block_hashes or demand.tiles):
            return Pick(peers[0], demand.tokens, 0)  # as for each of a request's thousands of texts
        slots = np.fromiter([peer.slot for peer in peers], np.intp)
        blocks = self._index.prefix_blocks(demand.block_hashes)
        held = np.stack([blocks * peers[0].engine.block_size, self._index.tile_rows(demand.tiles)])
        wanted = np.array([[demand.tokens], [sum(tile.rows for tile in demand.tiles)]])
        # Each has a row of tokens and one of embeddings, and a column for each peer.
        own = held[:, slots]
        had, reading, borrows, lender = own, np.zeros(len(peers)), np.zeros(len(peers), bool), None
        if held.any():
            on_disk = held[:, np.fromiter([peer.disk_slot for peer in peers], np.intp)]
            had, reading = _with_reads(peers, "disk", own, on_disk)
            if lenders:
                lender, lent = self._best_lender(lenders, held, demand)
                more, borrowing = _with_reads(peers, "peer", had, lent)
                borrows = _WEIGHTS @ (more - had) > borrowing + _LOAN_COST
                had = np.where(borrows, more, had)
                reading = reading + borrows * (borrowing + _LOAN_COST)
        tokens, rows = wanted - had
        if role == "decode":
            work = _RECEIVED_TOKEN_COST * (tokens + reading)
        else:
            work = _OWN_WORK_WEIGHT * (tokens + _ENCODED_ROW_COST * rows + reading)
        if demand.adapter:
            work = work - self._index.tile_rows([Tile(demand.adapter, _ADAPTER_COST)])[slots]
        best = self._cheapest(role, peers, work)
        pick = Pick(peers[best], int(tokens[best]), int(rows[best]))
        return pick._replace(lender=lender) if borrows[best] else pick

    def for_tile(self, peers: Sequence[Peer], tile: Tile) -> Peer:
        """In every mode a worker that holds the tile wins: nothing is encoded twice."""
        held = self._index.tile_rows([tile])
        holders = [peer for peer in peers if held[peer.slot]]
        peers = holders or peers
        return peers[self._cheapest("held tile" if holders else "tile", peers, 0.0)]

    def _best_lender(
        self, lenders: Sequence[Peer], held: np.ndarray, demand: Demand
    ) -> tuple[Peer, np.ndarray]:
        """With what it has now: a worker cannot lend what it is still to compute."""
        slots = np.fromiter([peer.slot for peer in lenders], np.intp)
        lender = lenders[int((_WEIGHTS @ held[:, slots]).argmax())]
        has = self._index.reported(lender.slot).__contains__
        tokens = lender.engine.block_size * len(list(takewhile(has, demand.block_hashes)))
        return lender, np.array([[tokens], [sum(t.rows for t in demand.tiles if has(t.key))]])

    def _cheapest(self, queue: str, peers: Sequence[Peer], work: np.ndarray | float) -> int:
        turn = self._turns[queue] % len(peers)
        self._turns[queue] += 1
        if self._mode == "round-robin":
            return turn
        loads = np.fromiter([peer.load for peer in peers], np.float64)
        costs = loads + work if self._mode == "kv" else loads
        # Equals take turns.
        return (turn + int(np.roll(costs, -turn).argmin())) % len(peers)


def _with_reads(
    peers: Sequence[Peer], tier: str, had: np.ndarray, there: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """What each would have if it read from there what is quicker to read, and that read's cost."""
    costs = np.fromiter([peer.read_costs[tier] for peer in peers], np.float64)
    tokens, rows = gained = np.maximum(there - had, 0)
    tokens *= costs < 1
    return had + gained, tokens * costs + rows * _READ_ROW_COST
