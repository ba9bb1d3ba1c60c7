"""Gets each asset that a worker asks for to it: as it came, or from a worker that has a tower."""

import asyncio
import contextvars
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from dynamo_mm.errors import RequestError
from dynamo_mm.protocol.messages import (
    Advanced,
    Encode,
    Failed,
    JobEvent,
    NeedAssets,
    Offer,
    SupplyOffer,
)
from dynamo_mm.protocol.request import AssetSource, PendingTile, Prompt, TileData, needs_tower
from dynamo_mm.router.connections import WorkerConnections
from dynamo_mm.router.peer import PeerJob
from dynamo_mm.router.policy import Policy

logger = logging.getLogger(__name__)

# A worker asks again after each read that failed.
_MAX_ASKS = 4

_Need = tuple[PeerJob, bytes]


class AssetRelay:
    def __init__(
        self,
        request_id: str,
        prompt: Prompt,
        data: Mapping[bytes, AssetSource],
        connections: WorkerConnections,
        policy: Policy,
        on_fault: Callable[[RequestError], None],
        context: contextvars.Context,
    ) -> None:
        """Pages are drawn in `context`, which says whose they are."""
        self.advanced_at = 0.0  # when a worker was last heard to be at the prompt or its media
        self._context = context
        self._standing = prompt.standing
        self.tiles = {tile.key: tile for item in prompt.items for tile in item.tiles}
        self.encoders: dict[str, None] = {}  # the ids of the workers that were sent pixels
        self.unplaced: list[_Need] = []  # they wait for a worker with a tower
        self._request_id = request_id
        self._data = data
        self._connections = connections
        self._policy = policy
        self._on_fault = on_fault
        self._sources: dict[_Need, PeerJob] = {}
        self._loading: dict[PeerJob, set[asyncio.Task[TileData]]] = {}
        self._asks: Counter[_Need] = Counter()

    def supply(self, asker: PeerJob, keys: Sequence[bytes]) -> None:
        for key in keys:
            data = self._data[key]
            if not needs_tower(data):
                self._send(asker, data)
            elif asker.peer.engine.has_tower:
                self.encoders[asker.peer.id] = None
                self._send(asker, data)
            elif self._asks[asker, key] < _MAX_ASKS:
                self._asks[asker, key] += 1
                self.unplaced.append((asker, key))
            else:
                self._on_fault(RequestError("An embedding could not be transferred.", 503))
                return
        self.place()

    def note_advance(self) -> None:
        self.advanced_at = time.monotonic()

    def note_token(self) -> None:
        """A later ask is for a preemption, and no sign of a failed read."""
        self._asks.clear()

    def place(self) -> None:
        if not self.unplaced:
            return
        serving = self._connections.serving
        if peers := serving.get("encode", serving.get("prefill")):
            asks, self.unplaced = self.unplaced, []
            for ask in asks:
                self.release(*ask)
                tile = self.tiles[ask[1]]
                peer = self._policy.for_tile(peers, tile)
                job = self._sources[ask] = peer.open(partial(self._on_event, ask))
                peer.expect(job, tile.rows, [tile.key])
                peer.send(Encode(job.id, self._request_id, tile, self._standing))

    def release(self, asker: PeerJob, key: bytes) -> None:
        if source := self._sources.pop((asker, key), None):
            source.peer.close(source)
            self._stop_loading(source)

    def forget(self, asker: PeerJob) -> None:
        self._stop_loading(asker)
        self.unplaced = [ask for ask in self.unplaced if ask[0] is not asker]
        for ask in [ask for ask in self._sources if ask[0] is asker]:
            self.release(*ask)

    def _send(self, asker: PeerJob, data: AssetSource) -> None:
        if not isinstance(data, PendingTile):
            asker.peer.supply(asker, data, self._standing)
            return

        def loaded(task: asyncio.Task[TileData]) -> None:
            tasks = self._loading.get(asker, set())
            error = None if task.cancelled() else task.exception()
            if task not in tasks:
                return
            tasks.remove(task)
            if isinstance(error, RequestError):
                self._on_fault(error)
            elif error or task.cancelled():
                logger.error("A tile could not be made", exc_info=error)
                self._on_fault(RequestError("The media could not be decoded.", 500))
            else:
                self.note_advance()
                asker.peer.supply(asker, task.result(), self._standing)

        task = asyncio.create_task(data.load(), context=self._context.copy())
        self._loading.setdefault(asker, set()).add(task)
        task.add_done_callback(loaded)

    def _stop_loading(self, asker: PeerJob) -> None:
        for task in self._loading.pop(asker, ()):
            task.cancel()

    def _on_event(self, ask: _Need, job: PeerJob, event: JobEvent) -> None:
        asker, key = ask
        match event:
            case NeedAssets():
                self.supply(job, event.keys)
            case Advanced():
                self.note_advance()
            case Offer():
                self.note_advance()
                job.peer.settle(job)
                asker.peer.send(SupplyOffer(asker.id, key, event.handoff))
            case Failed():
                self._on_fault(RequestError(event.reason, event.status))
