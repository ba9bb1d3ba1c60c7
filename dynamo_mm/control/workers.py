"""Gives each worker its share of its host, and admits it only if it fits the others."""

import asyncio
import itertools
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dynamo_mm.config.deployment import DeploymentConfig
from dynamo_mm.control.ray.resources import (
    check_own_host,
    count_actors,
    gpus_per_actor,
    listed_devices,
    plan_worker,
)
from dynamo_mm.control.ray.restarter import PROBE_SECONDS, ActorPlan, Restarter
from dynamo_mm.control.ray.survivors import Survivor
from dynamo_mm.errors import StartupError
from dynamo_mm.protocol.status import EngineInfo, Member, WorkerAddress, WorkerStats, WorkerStatus
from dynamo_mm.workers.spec import WorkerSpec

logger = logging.getLogger(__name__)

_WRITING_SECONDS = 4.0
# The rest is for the frontend and for Ray, whose monitor kills workers at 95%.
_WORKERS_MEMORY_SHARE = 0.85
_NEIGHBOUR_WAIT_SECONDS = 5.0


@dataclass
class WorkerPool:
    """The workers of a model, and what they have in common."""

    number: int  # of the model's start
    config: DeploymentConfig
    company: Sequence[DeploymentConfig]  # the models that divide the GPUs, with this one
    on_change: Callable[[], None]
    everyone: Callable[[], list["ManagedWorker"]]  # the workers of all models
    frontends: Callable[[], list[Restarter]]
    workers: list["ManagedWorker"] = field(default_factory=list)
    # By node, the most that was ever seen free: later our own workers have taken some of it.
    room: dict[str, int] = field(default_factory=dict)
    # By field, its value and the worker that first had it.
    fingerprint: dict[str, tuple[str, str]] = field(default_factory=dict)
    notes: set[str] = field(default_factory=set)

    def admit(self, worker: str, engine: EngineInfo) -> None:
        for name, value in engine.fingerprint:
            agreed, first = self.fingerprint.setdefault(name, (value, worker))
            if value != agreed:
                raise StartupError(f"its {name} is {value}, but {first}'s is {agreed}")
        for note in engine.notes:
            if note not in self.notes:
                self.notes.add(note)
                logger.warning("%s", note)

    def promised_on(self, node: str) -> int:
        """What other models' caches may still take, and their mapped weights, which look free."""
        others = [
            (rank, other.endpoint.engine)
            for other in self.everyone()
            for rank, place in enumerate(other.restarter.placements)
            if other.endpoint and other not in self.workers and place.node_id == node
        ]
        files = {(rank, *file) for rank, engine in others for file in engine.mapped_files}
        return sum(engine.cache_bytes for _, engine in others) + sum(size for *_, size in files)

    async def count_actors_on(self, node: str) -> int:
        deadline = time.monotonic() + _NEIGHBOUR_WAIT_SECONDS
        while time.monotonic() < deadline and any(  # noqa: ASYNC110
            each.state == "starting" and not each.restarter.placements for each in self.workers
        ):
            await asyncio.sleep(0.02)
        # On a cluster, what has no place by now is waiting for another node.
        if self.config.ray_address is None:
            return sum(count_actors(each.config) for each in self.workers)
        places = [place for each in self.workers for place in each.restarter.placements]
        return sum(place.node_id == node for place in places)


class WorkerNote(NamedTuple):
    """What the next supervisor needs to adopt a worker."""

    model_number: int
    model: DeploymentConfig
    role: str
    number: int
    endpoint: WorkerAddress | None
    threads: int
    gpus: float
    room: dict[str, int]


class ManagedWorker:
    def __init__(
        self, pool: WorkerPool, role: str, number: int, survivor: Survivor | None = None
    ) -> None:
        taken = {worker.name for worker in pool.everyone()}
        self.name: str = next(
            name for n in itertools.count() if (name := f"{role}-{n}") not in taken
        )
        self.role = role
        self.number = number  # among those of its model and role
        self.config = pool.config.roles[role]
        self.retiring = False  # it is being removed for good
        self.stats = WorkerStats()
        self.endpoint: WorkerAddress | None = None
        self._pool = pool
        self._gpus = 0.0  # of each of its actors
        self._routers = self._threads = 0
        if survivor:
            self.name = survivor.name
            *_, self.endpoint, self._threads, self._gpus, room = survivor.details
            pool.room |= room
            pool.admit(self.name, survivor.details.endpoint.engine)
        silence_limit = pool.config.router.worker_silence_timeout
        steps = pool.on_change, self._plan, self._start, self._note
        self.restarter = Restarter(self.name, silence_limit, *steps, survivor, self._on_probe)

    @property
    def state(self) -> str:
        return self.restarter.state

    def member(self) -> Member:
        place = next(iter(self.restarter.placements), None)
        endpoint = self.endpoint if self.state in ("ready", "draining") else None
        status = WorkerStatus(
            self.name,
            self.role,
            self.state,
            node=place.address if place else "",
            pid=place.pid if place else 0,
            threads=self._threads,
            transport=endpoint.engine.transport if endpoint else "",
            network=endpoint.network if endpoint else "",
        )
        return Member(status, endpoint)

    async def drain(self) -> None:
        """Requests that outlast the timeout move to other workers."""
        if self.state == "ready":
            logger.info("%s is draining", self.name)
            self._routers = 1
            self.restarter.set_state("draining")
        deadline = time.monotonic() + self._pool.config.drain_timeout
        while self.state == "draining" and self._routers and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(PROBE_SECONDS / 10)

    async def stop(self) -> None:
        await self.restarter.ask("finish_writing", _WRITING_SECONDS)
        await self.restarter.stop()

    def _plan(self) -> ActorPlan:
        pool = self._pool
        gpus = gpus_per_actor(pool.company, self.config)
        if pool.config.ray_address is None:
            others = [each for each in pool.everyone() if each is not self and not each.retiring]
            taken = [each._gpus for each in others for _ in range(count_actors(each.config))]
            check_own_host(self.config, gpus, taken)
        self._gpus = gpus
        return plan_worker(pool.config, self.config, gpus)

    def _on_probe(self, answer: tuple[WorkerStats, int]) -> None:
        self.stats, self._routers = answer

    def _note(self) -> WorkerNote:
        pool, own = self._pool, (self.endpoint, self._threads, self._gpus)
        return WorkerNote(pool.number, pool.config, self.role, self.number, *own, pool.room)

    async def _start(self) -> str:
        if self.restarter.is_adopted and self.endpoint:
            return self.endpoint.engine.description
        leader, *followers = self.restarter.actors
        leading, *following = [await self._spec(rank) for rank in range(1 + len(followers))]
        (endpoint, self._threads), *_ = await asyncio.gather(
            leader.start.remote(leading),
            *(each.follow.remote(spec) for each, spec in zip(followers, following, strict=True)),
        )
        if followers:
            await leader.watch.remote(followers)
        self._pool.admit(self.name, endpoint.engine)
        self.endpoint = endpoint
        transport = f"; transfers by {endpoint.engine.transport}" * bool(endpoint.engine.transport)
        return f"{endpoint.engine.description}; up to {self._threads} threads{transport}"

    async def _spec(self, rank: int) -> WorkerSpec:
        pool, config, place = self._pool, self._pool.config, self.restarter.placements[rank]
        node = place.node_id
        on_node = await pool.count_actors_on(node)
        pool.room[node] = max(pool.room.get(node, 0), place.free_bytes - pool.promised_on(node))
        devices = listed_devices(self.config, self.number, rank)
        on_same_devices = sum(
            listed_devices(other.config, other.number, actor) == devices
            for other in pool.workers
            for actor in range(count_actors(other.config))
        )
        # CUDA's two ways of naming no device are "" and "-1".
        is_listed = devices not in (None, "", "-1")
        return WorkerSpec(
            actor_name=self.restarter.actor_names[rank],
            role=self.role,
            roles=tuple(config.roles),
            model=config.model,
            revision=config.revision,
            mmproj=config.mmproj,
            task=config.task,
            engine=self.config.engine,
            text_only=config.frontend.text_only,
            threads=self.config.threads,
            devices=devices,
            gpu_share=1 / on_same_devices if is_listed else min(self._gpus, 1.0),
            host_bytes=int(pool.room[node] * _WORKERS_MEMORY_SHARE / on_node),
            has_neighbours=on_node > 1,
            rank=rank,
            group=self.restarter.actor_names[0],
        )
