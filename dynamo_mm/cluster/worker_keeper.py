"""Places one worker, gives it its share of its host, and admits it only if it fits the others."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ray

from dynamo_mm.cluster.keeper import PROBE_SECONDS, Keeper
from dynamo_mm.config.deployment import DeploymentConfig, RoleConfig
from dynamo_mm.errors import StartupError
from dynamo_mm.protocol.status import Endpoint, EngineInfo, Member, WorkerStats, WorkerStatus
from dynamo_mm.workers.actor import WorkerActor
from dynamo_mm.workers.spec import WorkerSpec

logger = logging.getLogger(__name__)

# The rest is for the frontend and for Ray, whose monitor kills workers at 95%.
_WORKERS_MEMORY_SHARE = 0.85
_NEIGHBOUR_WAIT_SECONDS = 5.0
# Enough to keep a worker off a node that offers no CPUs.
_TOKEN_CPUS = 0.01


@dataclass
class Crew:
    """What the workers of a deployment have in common."""

    config: DeploymentConfig
    on_change: Callable[[], None]
    workers: dict[str, "WorkerKeeper"] = field(default_factory=dict)
    # By node, the most that was ever seen free: later our own workers have taken some of it.
    room: dict[str, int] = field(default_factory=dict)
    # By field, its value and the worker that first had it.
    fingerprint: dict[str, tuple[str, str]] = field(default_factory=dict)
    notes: set[str] = field(default_factory=set)


class WorkerKeeper(Keeper):
    def __init__(self, crew: Crew, role: str, number: int) -> None:
        silence_limit = crew.config.router.worker_silence_timeout
        super().__init__(f"{role}-{number}", silence_limit, crew.on_change)
        self.role = role
        self.number = number
        self.retiring = False  # it is being removed for good
        self.stats = WorkerStats()
        self.endpoint: Endpoint | None = None
        self._crew = crew
        self._config = crew.config.roles[role]
        self._routers = self._threads = 0

    def member(self) -> Member:
        place = self.placement
        endpoint = self.endpoint if self.state in ("ready", "draining") else None
        status = WorkerStatus(
            self.name,
            self.role,
            self.state,
            node=place.address if place else "",
            pid=place.pid if place else 0,
            threads=self._threads,
            transport=endpoint.engine.transport if endpoint else "",
        )
        return Member(status, endpoint)

    async def drain(self, timeout: float) -> None:
        """Requests that outlast `timeout` move to other workers."""
        await self._finish_work(timeout)
        await self.stop()
        logger.info("%s has stopped", self.name)

    async def _finish_work(self, timeout: float) -> None:
        if self.state == "ready":
            logger.info("%s is draining", self.name)
            self._routers = 1
            self._set_state("draining")
        deadline = time.monotonic() + timeout
        while self.state == "draining" and self._routers and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(PROBE_SECONDS / 10)

    def _actor_class(self) -> tuple[type, dict[str, Any]]:
        self._gpus = 0.0 if self._config.devices is not None else self._gpus_wanted()
        options = {"num_gpus": self._gpus, "scheduling_strategy": "SPREAD"}
        wants = {"num_cpus": self._cpus_wanted(), "label_selector": dict(self._config.labels)}
        return WorkerActor, options | wants

    def _describe_wants(self, options: dict[str, Any]) -> str:
        labels = "".join(f", the label {key}={value}" for key, value in self._config.labels.items())
        return f"{math.ceil(options['num_cpus'])} CPUs and {self._gpus:g} GPUs free{labels}"

    async def _start(self) -> str:
        endpoint, self._threads = await self._start_engine()
        self._admit(endpoint.engine)
        self.endpoint = endpoint
        transport = f"; transfers by {endpoint.engine.transport}" * bool(endpoint.engine.transport)
        return f"{endpoint.engine.description}; up to {self._threads} threads{transport}"

    async def _start_engine(self) -> tuple[Endpoint, int]:
        return await self.actor.start.remote(await self._spec())

    async def _spec(self, rank: int = 0) -> WorkerSpec:
        crew, config, place = self._crew, self._crew.config, self.placements[rank]
        assert place is not None
        node = place.node_id
        neighbours = await self._count_neighbours(node)
        crew.room[node] = max(crew.room.get(node, 0), place.free_bytes)
        devices = listed_device(self._config, self.number, rank)
        on_same_device = [
            listed_device(config.roles[other.role], other.number, each) == devices
            for other in crew.workers.values()
            for each in range(len(other.placements))
        ]
        return WorkerSpec(
            actor_name=self.actor_name,
            role=self.role,
            roles=tuple(config.roles),
            model=config.model,
            revision=config.revision,
            engine=self._config.engine,
            text_only=config.frontend.text_only,
            threads=self._config.threads,
            devices=devices,
            gpu_share=1 / sum(on_same_device) if devices else min(self._gpus, 1.0),
            host_bytes=int(crew.room[node] * _WORKERS_MEMORY_SHARE / (1 + neighbours)),
            has_neighbours=neighbours > 0,
        )

    def _observe(self, answer: tuple[WorkerStats, int]) -> None:
        self.stats, self._routers = answer

    def _cpus_wanted(self) -> float:
        """Ray's autoscaler adds a node only for an actor that asks for more than is free."""
        if self._crew.config.ray_address is None:
            return 0
        return self._config.threads or _TOKEN_CPUS

    def _gpus_wanted(self) -> float:
        if self._config.gpus is not None:
            return self._config.gpus
        available = ray.cluster_resources().get("GPU", 0)
        if available and self._config.ranks > 1:
            return self._config.ranks
        # Ranks cannot share a GPU, so the other workers divide what is left.
        roles = self._crew.config.roles.values()
        groups = [role for role in roles if role.ranks > 1 and role.gpus != 0]
        taken = sum(role.largest_count * role.ranks for role in groups)
        available = max(available - taken, available > 0)
        workers = sum(role.largest_count for role in roles if role.ranks == 1)
        # Ray counts in ten-thousandths, and a third that is rounded up would not fit three times.
        return math.floor(1e4 / math.ceil(workers / available)) / 1e4 if available else 0.0

    async def _count_neighbours(self, node: str) -> int:
        others = [other for other in self._crew.workers.values() if other is not self]
        deadline = time.monotonic() + _NEIGHBOUR_WAIT_SECONDS
        while time.monotonic() < deadline and any(  # noqa: ASYNC110
            other.state == "starting" and None in other.placements for other in others
        ):
            await asyncio.sleep(0.02)
        places = [place for worker in (self, *others) for place in worker.placements]
        # On a cluster, what has no place by now is waiting for another node.
        one_host = self._crew.config.ray_address is None
        return sum(place.node_id == node if place else one_host for place in places) - 1

    def _admit(self, engine: EngineInfo) -> None:
        crew = self._crew
        for name, value in engine.fingerprint:
            agreed, first = crew.fingerprint.setdefault(name, (value, self.name))
            if value != agreed:
                raise StartupError(f"its {name} is {value}, but {first}'s is {agreed}")
        for note in engine.notes:
            if note not in crew.notes:
                crew.notes.add(note)
                logger.warning("%s", note)


def listed_device(config: RoleConfig, number: int, rank: int) -> str | None:
    """The workers of a role, and their ranks, take the listed devices in turn."""
    if config.devices is None:
        return None
    listed = config.devices.split(",")
    return listed[(number * config.ranks + rank) % len(listed)]
