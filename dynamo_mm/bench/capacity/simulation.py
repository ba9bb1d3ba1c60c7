"""Sends a load through the real router to simulated workers."""

import asyncio
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch

from dynamo_mm.bench.capacity.clock import VirtualClock, in_virtual_time
from dynamo_mm.bench.capacity.profile import StepProfile
from dynamo_mm.bench.capacity.traffic import Specimen
from dynamo_mm.bench.capacity.worker import SimulatedWorker, stand_in_pixels
from dynamo_mm.bench.figures import meets
from dynamo_mm.bench.plan import TimedReply
from dynamo_mm.bench.results import Targets
from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.config.router import RouterConfig
from dynamo_mm.engine.cache.memory import PAGE_ROWS
from dynamo_mm.engine.loading import Loaded
from dynamo_mm.errors import RequestError
from dynamo_mm.kernels import select_kernels
from dynamo_mm.models.registry import Model
from dynamo_mm.protocol.request import Prompt, Sampling, TileData
from dynamo_mm.protocol.status import Member, WorkerAddress, WorkerStatus
from dynamo_mm.router.interface import Trace
from dynamo_mm.router.router import Router
from dynamo_mm.workers.spec import parts_for

# It stands for the routers of all frontends.
_ROUTING = RouterConfig(max_requests=1 << 30)

Fleet = Mapping[str, int]  # workers by role


@dataclass
class FleetRun:
    """Of the requests that count, until the run ended or was given up."""

    replies: list[TimedReply] = field(default_factory=list)
    misses: Counter[str] = field(default_factory=Counter)  # by the role that is most to blame
    busy: dict[str, float] = field(default_factory=dict)  # by role, a share of the time


@dataclass(frozen=True)
class Simulator:
    model: Model
    config: EngineConfig
    profile: StepProfile
    specimens: Sequence[Specimen]
    output_tokens: int
    targets: Targets
    network_gbps: float

    def run(
        self, fleet: Fleet, starts: Sequence[float], skipped: int = 0, patience: float = math.inf
    ) -> FleetRun:
        """The first `skipped` requests only fill the queues. It ends after `patience` misses."""
        return in_virtual_time(partial(self._run, fleet, starts, skipped, patience))

    @property
    def tower_seconds(self) -> float:
        """For a request, on average."""
        tiles = (tile for each in self.specimens for tile in each.tiles.values())
        values = sum(tile.pixels.size for tile in tiles if tile.pixels is not None)
        return values * self.profile.seconds_per_value / len(self.specimens)

    @cached_property
    def _loaded(self) -> Loaded:
        """All workers share it, since nothing is read from it."""
        profile, cpu = self.profile, torch.device("cpu")
        pools = tuple(torch.empty(pool, dtype=torch.uint8, device="meta") for pool in profile.pools)
        return Loaded(
            self.model,
            replace(self.config, drafts=False),
            select_kernels(cpu, torch.float32),
            decoder=None,
            tower=None,
            pools=pools,
            embeddings=torch.empty(profile.embedding_pages, PAGE_ROWS, 1),
            max_seq_len=profile.max_seq_len,
            graphs=None,
            overlap=False,
        )

    async def _run(
        self,
        fleet: Fleet,
        starts: Sequence[float],
        skipped: int,
        patience: float,
        clock: VirtualClock,
    ) -> FleetRun:
        workers, members = dict[str, Any](), []
        speed = self.network_gbps * 1e9 / 8
        make = partial(SimulatedWorker, self._loaded, self.profile, clock, bytes_per_second=speed)
        for role, count in fleet.items():
            for name in (f"{role}-{number}" for number in range(count)):
                workers[name] = worker = make(has_tower=parts_for(role, fleet)[1])
                address = WorkerAddress(name, 0, b"", worker.engine.info)
                members.append(Member(WorkerStatus(name, role, "ready"), address))

        def busy_seconds() -> dict[str, float]:
            seconds = dict.fromkeys(fleet, 0.0)
            for row in router.workers():
                seconds[row.role] += row.stats.busy_seconds / fleet[row.role]
            return seconds

        router = Router(_ROUTING, lambda name, *_: asyncio.sleep(0, workers[name]))
        router.set_members(members)
        await asyncio.sleep(1)
        run, zero, before, requests = FleetRun(), clock.now, busy_seconds(), []
        for number, start in enumerate(starts):
            await asyncio.sleep(zero + start - clock.now)
            if number == skipped:
                before = busy_seconds()
            if run.misses.total() > patience:
                break
            counted = run if number >= skipped else FleetRun()
            requests.append(asyncio.create_task(self._ask(router, clock, number, counted)))
        else:
            if not skipped:  # a steady load is measured without its end, as without its start
                await asyncio.gather(*requests)
            busy, seconds = busy_seconds(), clock.now - zero - starts[skipped]
            run.busy = {role: min((busy[role] - before[role]) / seconds, 1) for role in fleet}
            await asyncio.gather(*requests)
        for request in requests:
            request.cancel()
        await router.close()
        return run

    async def _ask(self, router: Router, clock: VirtualClock, number: int, run: FleetRun) -> None:
        reply, kind = TimedReply(0, sent=clock.now), number % len(self.specimens)
        await asyncio.sleep(self.profile.frontend_seconds[kind])
        prompt, tiles = _as_new(self.specimens[kind], number)
        request = router.submit(prompt, tiles, [Sampling(self.output_tokens)])
        try:
            async for _ in request:
                reply.token_times.append(clock.now)
        except RequestError as error:
            reply.error = str(error)
        reply.finished, reply.output_tokens = clock.now, self.output_tokens
        run.replies.append(reply)
        if not meets(reply, self.targets):
            run.misses[self._at_fault(reply, request.trace)] += 1

    def _at_fault(self, reply: TimedReply, trace: Trace) -> str:
        """A role, or "" for a request that never got an answer."""
        worker = trace.decode_worker_id
        if (
            reply.token_times
            and reply.token_times[0] - reply.sent > self.targets.first_token_ms / 1000
        ):
            _, worker = max(
                (trace.encode_seconds, next(iter(trace.encode_worker_ids), worker)),
                (trace.queue_seconds + trace.prefill_seconds, trace.prefill_worker_id),
                (trace.transfer_seconds, worker),
            )
        return (worker or "").partition("-")[0]


def _as_new(specimen: Specimen, number: int) -> tuple[Prompt, dict[bytes, TileData]]:
    """No cache knows it."""
    items, tiles, mark = [], {}, number.to_bytes(8, "little")
    for item in specimen.prompt.items:
        own = tuple(replace(tile, key=tile.key + mark) for tile in item.tiles)
        items.append(replace(item, tiles=own))
        for old, new in zip(item.tiles, own, strict=True):
            pixels = specimen.tiles[old.key].pixels
            assert pixels is not None
            tiles[new.key] = TileData(new.key, stand_in_pixels(new.rows, pixels.size))
    return replace(specimen.prompt, items=tuple(items), salt=str(number)), tiles
