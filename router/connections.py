"""Keeps a connection to every worker that the supervisor lists."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

import psutil

from dynamo_mm.protocol.link import Link
from dynamo_mm.protocol.status import Member, WorkerAddress, WorkerStatus
from dynamo_mm.router.cache_index import CacheIndex
from dynamo_mm.router.peer import Peer

logger = logging.getLogger(__name__)

_RECONNECT_SECONDS = 0.5
_GREETING_SECONDS = 10.0
# Silence alone may be a busy host. A process that is seen stopped gets this part of the wait.
_PATIENCE_WHEN_STOPPED = 0.1

Connect = Callable[[str, int, bytes], Awaitable[Link]]


class WorkerConnections:
    def __init__(self, on_change: Callable[[], None], connect: Connect = Link.connect) -> None:
        self.index = CacheIndex()
        # The connected workers that take new jobs. A role without any has an empty list.
        self.serving: dict[str, list[Peer]] = {}
        self.max_seq_len = 0
        self.towers_on_gpu = False
        self._on_change = on_change
        self._connect = connect
        self._members: dict[str, Member] = {}
        self._peers: dict[str, Peer] = {}
        self._listening: dict[WorkerAddress, asyncio.Task[None]] = {}

    def set_members(self, members: Sequence[Member]) -> None:
        self._members = {member.status.id: member for member in members}
        listed = {member.endpoint: member.status.id for member in members if member.endpoint}
        for gone in self._listening.keys() - listed.keys():
            self._listening.pop(gone).cancel()
        for new in listed.keys() - self._listening.keys():
            self._listening[new] = asyncio.create_task(self._stay_connected(listed[new], new))
        if lengths := [endpoint.engine.max_seq_len for endpoint in listed]:
            self.max_seq_len = min(filter(None, lengths), default=self.max_seq_len)
        # While they all restart it stays as it was, so that a picture keeps its tiles.
        if towers := [endpoint.engine for endpoint in listed if endpoint.engine.has_tower]:
            self.towers_on_gpu = all(engine.on_gpu for engine in towers)
        self._refresh()

    def statuses(self) -> list[WorkerStatus]:
        rows = []
        for worker_id, member in self._members.items():
            if peer := self._peers.get(worker_id):
                rows.append(replace(member.status, stats=peer.stats))
            elif member.status.state == "ready":
                rows.append(replace(member.status, state="unreachable"))
            else:
                rows.append(member.status)
        return rows

    def beat(self, silence_limit: float) -> None:
        for peer in self._peers.values():
            is_stopped = peer.link.silent_beats and self._is_stopped(peer)
            peer.link.beat(None, silence_limit * (_PATIENCE_WHEN_STOPPED if is_stopped else 1))
            # A draining worker is stopped once every router has hung up.
            if not peer.jobs and self._state(peer.id) == "draining":
                peer.link.close()

    async def close(self) -> None:
        connections = list(self._listening.values())
        self.set_members([])
        await asyncio.gather(*connections, return_exceptions=True)

    def _is_stopped(self, peer: Peer) -> bool:
        member = self._members.get(peer.id)
        if not member or not peer.link.is_local:
            return False
        try:
            return psutil.Process(member.status.pid).status() == psutil.STATUS_STOPPED
        except psutil.Error:
            return False

    def _state(self, worker_id: str) -> str:
        member = self._members.get(worker_id)
        return member.status.state if member else "dead"

    def _refresh(self) -> None:
        self.serving = {member.status.role: [] for member in self._members.values()}
        for worker_id, member in self._members.items():
            if member.status.state == "ready" and worker_id in self._peers:
                self.serving[member.status.role].append(self._peers[worker_id])
        self._on_change()

    async def _stay_connected(self, worker_id: str, endpoint: WorkerAddress) -> None:
        while True:
            try:
                if self._state(worker_id) == "ready":
                    await self._listen(worker_id, endpoint)
            except OSError:
                pass
            except Exception:
                logger.exception("The connection to %s failed", worker_id)
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _listen(self, worker_id: str, endpoint: WorkerAddress) -> None:
        link = await self._connect(endpoint.host, endpoint.port, endpoint.secret)
        peer = Peer(worker_id, endpoint.engine, link, self.index, secrets.token_hex(8))
        try:
            # The kernel accepts a connection for a frozen worker too.
            peer.take(await asyncio.wait_for(link.receive(), _GREETING_SECONDS))
            self._peers[worker_id] = peer
            self._refresh()
            while True:
                peer.take(await link.receive())
        finally:
            if self._peers.get(worker_id) is peer:
                del self._peers[worker_id]
                self._refresh()
            peer.lose()
