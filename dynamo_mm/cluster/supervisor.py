"""Runs the actors of one deployment, and tells every router who the workers are."""

import asyncio
import itertools
import logging
import time
from collections.abc import Coroutine, Mapping
from typing import Any

from dynamo_mm.cluster.frontends import ManagedFrontend
from dynamo_mm.cluster.planner_loop import PlannerLoop
from dynamo_mm.cluster.ray import runtime
from dynamo_mm.cluster.restarter import PROBE_SECONDS, Restarter
from dynamo_mm.cluster.workers import ManagedWorker, WorkerPool
from dynamo_mm.config.deployment import DeploymentConfig
from dynamo_mm.errors import RequestError, StartupError

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 30.0
# How long a resize waits for room: on one host, and where an autoscaler may add nodes.
_ROOM_SECONDS = (60.0, 900.0)


class Supervisor:
    def __init__(self, config: DeploymentConfig) -> None:
        self.frontends: list[ManagedFrontend] = []
        self._config = config
        self.workers: list[ManagedWorker] = []
        self._pool = WorkerPool(config, self._announce, self.workers)
        self._versions = itertools.count()
        self._one_resize = asyncio.Lock()
        self._chores: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        """Return once every frontend can serve. Call `stop` afterwards, also on failure."""
        config = self._config
        self.frontends += [
            ManagedFrontend(config, number, self.frontends, self._announce, self.resize)
            for number in range(config.frontends)
        ]
        for role, settings in config.roles.items():
            for _ in range(settings.count):
                self._add(role)
        await asyncio.gather(*(each.restarter.first_start for each in self._everyone()))
        if not await self._connect():
            raise StartupError("the frontend cannot reach the workers: is a firewall between them?")
        if config.ray_address:
            self._begin(self._clear_leaving_nodes())
        if config.is_planned:
            self._begin(PlannerLoop(self._pool, self.frontends, self._aim).run())

    async def resize(self, counts: Mapping[str, int]) -> None:
        """New workers are ready before old ones drain. Raises `RequestError`."""
        if self._config.is_planned:
            raise RequestError("The planner sizes this deployment: it has --max-workers.", 409)
        for role, count in counts.items():
            if count and role not in self._config.roles:
                raise RequestError(
                    f"This deployment has no {role} workers; its roles are "
                    f"{', '.join(self._config.roles)}. Another topology needs a restart."
                )
            if count < 1 and role in self._config.roles:
                raise RequestError(f"This deployment needs at least one {role} worker.")
        async with self._one_resize:
            added, surplus = [], []
            for role, count in counts.items():
                present = self._best_first(role)
                added += [self._add(role) for _ in range(count - len(present))]
                surplus += present[count:]
            try:
                await asyncio.gather(*map(self._await_start, added))
            except StartupError as error:
                await asyncio.gather(*map(self._remove, added))
                raise RequestError(f"Nothing was changed, because of {error}", 409) from error
            await self._connect()
            await asyncio.gather(*map(self._remove, surplus))

    async def drain(self) -> None:
        await self._end_chores()
        await asyncio.gather(*(each.drain() for each in self.frontends))

    async def stop(self) -> None:
        await self._end_chores()
        stops = [each.stop() for each in self.frontends]
        await asyncio.gather(*stops, *(each.restarter.stop() for each in self.workers))

    def _everyone(self) -> list[ManagedFrontend | ManagedWorker]:
        return [*self.frontends, *self.workers]

    def _begin(self, chore: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def end(task: asyncio.Task[None]) -> None:
            self._chores.discard(task)
            if not task.cancelled() and task.exception():
                logger.error("The supervisor has failed at a task", exc_info=task.exception())

        task = asyncio.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(end)
        return task

    async def _end_chores(self) -> None:
        for chore in self._chores:
            chore.cancel()
        await asyncio.gather(*self._chores, return_exceptions=True)

    async def _clear_leaving_nodes(self) -> None:
        moves: dict[Restarter, asyncio.Task[None]] = {}
        while True:
            await asyncio.sleep(PROBE_SECONDS)
            leaving = await asyncio.to_thread(runtime.leaving_nodes)
            moves = {restarter: move for restarter, move in moves.items() if not move.done()}
            for each in self._everyone():
                restarter = each.restarter
                nodes = {place.node_id for place in restarter.placements}
                if restarter.state == "ready" and nodes & leaving and restarter not in moves:
                    moves[restarter] = self._begin(restarter.move(each.drain))

    def _aim(self, role: str, count: int) -> None:
        """Unlike `resize` it does not wait, so a lack of nodes holds up no later decision."""
        present = self._best_first(role)
        for _ in range(count - len(present)):
            self._begin(self._drop_if_it_fails(self._add(role)))
        for worker in present[count:]:
            worker.retiring = True
            self._begin(self._remove(worker))

    def _best_first(self, role: str) -> list[ManagedWorker]:
        present = [each for each in self.workers if each.role == role and not each.retiring]
        return sorted(present, key=lambda worker: (worker.state != "ready", worker.number))

    async def _await_start(self, worker: ManagedWorker) -> None:
        seconds = _ROOM_SECONDS[self._config.ray_address is not None]
        started, _ = await asyncio.wait([worker.restarter.first_start], timeout=seconds)
        if not started and not worker.restarter.placements:
            raise StartupError(f"{worker.name}: no node had room for it within {seconds:.0f} s")
        await worker.restarter.first_start

    async def _drop_if_it_fails(self, worker: ManagedWorker) -> None:
        try:
            await asyncio.shield(worker.restarter.first_start)
        except StartupError as error:
            logger.warning("The planner could not add %s", error)
            if not worker.retiring:
                worker.retiring = True
                await self._remove(worker)

    def _add(self, role: str) -> ManagedWorker:
        taken = {worker.number for worker in self.workers if worker.role == role}
        worker = ManagedWorker(self._pool, role, min(set(range(len(taken) + 1)) - taken))
        self.workers.append(worker)
        return worker

    async def _remove(self, worker: ManagedWorker) -> None:
        await worker.drain()
        await worker.restarter.stop()
        logger.info("%s has stopped", worker.name)
        self.workers.remove(worker)
        self._announce()

    def _announce(self) -> None:
        version, members = next(self._versions), [worker.member() for worker in self.workers]
        for frontend in self.frontends:
            frontend.tell(version, members)

    async def _connect(self) -> bool:
        """Wait until every frontend has reached every ready worker."""
        deadline = time.monotonic() + _CONNECT_SECONDS
        while time.monotonic() < deadline:
            reached = await asyncio.gather(*(each.reachable_workers() for each in self.frontends))
            if min(reached) >= sum(worker.state == "ready" for worker in self.workers):
                return True
            await asyncio.sleep(0.02)
        return False
