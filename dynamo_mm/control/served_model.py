"""One start of one model: its workers, and how their number changes."""

import asyncio
import logging
import time
from collections.abc import Mapping

from dynamo_mm.control.adapter_files import AdapterFiles
from dynamo_mm.control.chores import Chores
from dynamo_mm.control.planner_loop import PlannerLoop
from dynamo_mm.control.ray.survivors import Survivor
from dynamo_mm.control.workers import ManagedWorker, WorkerPool
from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.protocol.status import ModelState

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 30.0
_NUMERICS = ("dtype", "quantization", "kv_cache_config.dtype")  # in a worker's fingerprint
# How long a change waits for room: on one host, and where an autoscaler may add nodes.
_ROOM_SECONDS = (60.0, 900.0)


class ServedModel:
    def __init__(self, pool: WorkerPool, adapters: dict[str, AdapterFiles]) -> None:
        self.number = pool.number
        self.config = pool.config
        self.workers = pool.workers
        self.adapters = adapters
        self.task = ""  # once a frontend has opened it
        self.is_serving = False
        self.is_awaited = False
        self.is_retiring = False
        self.is_on_demand = False  # it may be unloaded when it is idle
        self._pool = pool
        self._chores = Chores()

    @property
    def names(self) -> list[str]:
        return [*self.config.frontend.model_names, *self.adapters]

    def state(self) -> ModelState:
        members = tuple(worker.member() for worker in self.workers)
        agreed = {name: value for name, (value, _) in self._pool.fingerprint.items()}
        # A context that is left to the workers follows their free memory, so it is not counted.
        limits = (role.engine.max_seq_len for role in self.config.roles.values())
        numerics = [*map(agreed.get, _NUMERICS), min(filter(None, limits), default=None)]
        identity = agreed.get("model", "")
        return ModelState(
            self.number, members, self.is_serving, identity, str(numerics), self.is_awaited
        )

    @property
    def counts(self) -> dict[str, int]:
        return {role: len(self._best_first(role)) for role in self.config.roles}

    def adopt(self, survivor: Survivor) -> None:
        note = survivor.details
        self.workers.append(ManagedWorker(self._pool, note.role, note.number, survivor))

    async def start(self, *, is_patient: bool, at_most: Mapping[str, int] = {}) -> None:
        """Raises `StartupError`. If it is patient, it waits for room without a limit."""
        for role, present in self.counts.items():
            count = self.config.roles[role].count
            for _ in range(min(count, at_most.get(role, count)) - present):
                self._add(role)
        await asyncio.gather(
            *(w.restarter.first_start if is_patient else self._await_start(w) for w in self.workers)
        )

    def begin_planning(self) -> None:
        if self.config.is_planned:
            self._chores.begin(PlannerLoop(self._pool, self._aim).run())

    async def end_planning(self) -> None:
        await self._chores.end()

    async def stop(self) -> None:
        await self._chores.end()
        await asyncio.gather(*(each.stop() for each in self.workers))

    async def connect(self) -> bool:
        """Wait until every frontend that runs has reached every ready worker."""
        deadline = time.monotonic() + _CONNECT_SECONDS
        while time.monotonic() < deadline:
            probes = await asyncio.gather(*(each.ask("probe") for each in self._pool.frontends()))
            reached = [counts.get(self.number, 0) for counts in probes if counts is not None]
            ready = sum(worker.state == "ready" for worker in self.workers)
            if min(reached, default=-1) >= ready:
                return True
            await asyncio.sleep(0.02)
        return False

    async def resize(self, counts: Mapping[str, int]) -> None:
        """New workers are ready before old ones drain. Raises `RequestError`."""
        if self.config.is_planned:
            raise RequestError("The planner sizes this deployment: it has --max-workers.", 409)
        for role, count in counts.items():
            if count and role not in self.config.roles:
                raise RequestError(
                    f"This deployment has no {role} workers; its roles are "
                    f"{', '.join(self.config.roles)}. For another topology, use `dynamo-mm deploy`."
                )
            if count < 1 and role in self.config.roles:
                raise RequestError(f"This deployment needs at least one {role} worker.")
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
        await self.connect()
        await asyncio.gather(*map(self._remove, surplus))

    def _aim(self, role: str, count: int) -> None:
        """Unlike `resize` it does not wait, so a lack of nodes holds up no later decision."""
        present = self._best_first(role)
        for _ in range(count - len(present)):
            self._chores.begin(self._drop_if_it_fails(self._add(role)))
        for worker in present[count:]:
            worker.retiring = True
            self._chores.begin(self._remove(worker))

    def _best_first(self, role: str) -> list[ManagedWorker]:
        present = [each for each in self.workers if each.role == role and not each.retiring]
        return sorted(present, key=lambda worker: (worker.state != "ready", worker.number))

    async def _await_start(self, worker: ManagedWorker) -> None:
        seconds = _ROOM_SECONDS[self.config.ray_address is not None]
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
        await worker.stop()
        logger.info("%s has stopped", worker.name)
        self.workers.remove(worker)
        self._pool.on_change()
