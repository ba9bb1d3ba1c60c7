"""Runs the actors of one deployment, and tells every router who the workers are."""

import asyncio
import itertools
import time
from collections.abc import Mapping

from dynamo_mm.cluster.frontend_keeper import FrontendKeeper
from dynamo_mm.cluster.group_keeper import GroupKeeper
from dynamo_mm.cluster.keeper import Keeper
from dynamo_mm.cluster.worker_keeper import Crew, WorkerKeeper
from dynamo_mm.config.deployment import DeploymentConfig
from dynamo_mm.errors import RequestError, StartupError

_CONNECT_SECONDS = 30.0


class Supervisor:
    def __init__(self, config: DeploymentConfig) -> None:
        self.frontends: list[FrontendKeeper] = []
        self._config = config
        self._crew = Crew(config, self._announce)
        self._versions = itertools.count()
        self._one_resize = asyncio.Lock()

    @property
    def workers(self) -> list[WorkerKeeper]:
        return list(self._crew.workers.values())

    async def start(self) -> None:
        """Return once every frontend can serve. Call `stop` afterwards, also on failure."""
        config = self._config
        self.frontends = [
            FrontendKeeper(config, number, self._announce, self.resize)
            for number in range(config.frontends)
        ]
        for role, settings in config.roles.items():
            for _ in range(settings.count):
                self._add(role)
        await asyncio.gather(*(keeper.first_start for keeper in self._keepers()))
        if not await self._connect():
            raise StartupError("the frontend cannot reach the workers: is a firewall between them?")

    async def resize(self, counts: Mapping[str, int]) -> None:
        """New workers are ready before old ones drain. Raises `RequestError`."""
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
                present = [worker for worker in self.workers if worker.role == role]
                present.sort(key=lambda worker: (worker.state != "ready", worker.number))
                added += [self._add(role) for _ in range(count - len(present))]
                surplus += present[count:]
            try:
                await asyncio.gather(*(worker.first_start for worker in added))
            except StartupError as error:
                await asyncio.gather(*map(self._remove, added))
                raise RequestError(f"Nothing was changed, because of {error}", 409) from error
            await self._connect()
            await asyncio.gather(*map(self._remove, surplus))

    async def drain(self) -> None:
        await asyncio.gather(*(each.drain(self._config.drain_timeout) for each in self.frontends))

    async def stop(self) -> None:
        await asyncio.gather(*(keeper.stop() for keeper in self._keepers()))

    def _keepers(self) -> list[Keeper]:
        return [*self.frontends, *self.workers]

    def _add(self, role: str) -> WorkerKeeper:
        taken = {worker.number for worker in self.workers if worker.role == role}
        keeper = GroupKeeper if self._config.roles[role].ranks > 1 else WorkerKeeper
        worker = keeper(self._crew, role, min(set(range(len(taken) + 1)) - taken))
        self._crew.workers[worker.name] = worker
        return worker

    async def _remove(self, worker: WorkerKeeper) -> None:
        await worker.drain(self._config.drain_timeout)
        del self._crew.workers[worker.name]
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
