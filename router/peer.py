"""A live connection to one worker, and the jobs that it carries."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dynamo_mm.protocol.fairness import FairQueue, Ledger, Standing
from dynamo_mm.protocol.link import Link
from dynamo_mm.protocol.messages import Cancel, Command, Failed, JobEvent, Report, Supply
from dynamo_mm.protocol.request import Asset
from dynamo_mm.protocol.status import EngineInfo, WorkerStats
from dynamo_mm.router.cache_index import CacheIndex

# In units of one prompt token.
_RUNNING_JOB_COST = 64.0
# A job that found no room waits for a whole answer to end, and so would the next.
_WAITING_JOB_COST = 512.0
_HALF_LIFE_ASSETS = 1024
# Of reading a token's KV. The least keeps a prefix from being copied to every idle worker.
_ASSUMED_READ_COST, _LEAST_READ_COST = 0.1, 0.05


@dataclass(eq=False, slots=True)
class PeerJob:
    id: str
    peer: "Peer"
    on_event: Callable[["PeerJob", JobEvent], None]
    cost: float = 0.0  # of the prompt work that it still has to do
    expected: Sequence[bytes] = ()  # the cache keys that it will bring to its worker


@dataclass(eq=False)
class _Parcel:
    command: Supply
    standing: Standing


def _ignore(job: PeerJob, event: JobEvent) -> None:
    pass


class Peer:
    def __init__(
        self, worker_id: str, engine: EngineInfo, link: Link, index: CacheIndex, job_prefix: str
    ) -> None:
        self.id = worker_id
        self.engine = engine
        self.link = link
        self.slot = index.join()
        self.disk_slot = index.join_disk(engine.disk) if engine.disk else self.slot
        self.read_costs = {"disk": _ASSUMED_READ_COST, "peer": _ASSUMED_READ_COST}
        self.stats = WorkerStats()
        self.jobs: dict[str, PeerJob] = {}
        self.load = 0.0  # kept up to date, since every decision reads every peer's
        self._backlog = 0.0
        self._index = index
        self._job_ids = (f"{job_prefix}.{number}" for number in itertools.count())
        self._sent = Ledger(_HALF_LIFE_ASSETS)
        self._assets = FairQueue[_Parcel](self._sent)
        self._sending: asyncio.Task[None] | None = None

    def open(self, on_event: Callable[[PeerJob, JobEvent], None]) -> PeerJob:
        """From now on the job counts as load. The caller sends its command, now or later."""
        job = PeerJob(next(self._job_ids), self, on_event)
        self.jobs[job.id] = job
        self._reweigh(0.0)
        return job

    def expect(self, job: PeerJob, cost: float, keys: Sequence[bytes]) -> None:
        job.cost, job.expected = cost, keys
        self._reweigh(cost)
        self._index.expect(self.slot, keys)

    def settle(self, job: PeerJob) -> None:
        """The job's prompt work is over."""
        self._reweigh(-job.cost)
        self._index.settle(self.slot, job.expected)
        job.cost, job.expected = 0.0, ()

    def close(self, job: PeerJob, *, cancel: bool = True) -> None:
        if self.jobs.pop(job.id, None):
            self.settle(job)
            job.on_event = _ignore  # or only the collector would free its request
            if cancel:
                self.send(Cancel(job.id))

    def send(self, command: Command) -> None:
        self.link.send(command)

    def supply(self, job: PeerJob, asset: Asset, standing: Standing) -> None:
        """Assets leave one by one, so that a long video holds up neither tokens nor commands."""
        self._assets.add(_Parcel(Supply(job.id, asset), standing))
        if self._sending is None:
            self._sending = asyncio.create_task(self._send_assets())

    def take(self, report: Report) -> None:
        if stats := report.stats:
            self.stats = stats
            self._reweigh(0.0)
        if report.stored or report.evicted:
            self._index.update(self.slot, report.stored, report.evicted)
        if report.disk_stored or report.disk_evicted:
            self._index.update(self.disk_slot, report.disk_stored, report.disk_evicted)
        for tier, cost in report.read_costs:
            self.read_costs[tier] = max(cost, _LEAST_READ_COST)
        for event in report.events:
            if job := self.jobs.get(event.job):
                job.on_event(job, event)

    def lose(self) -> None:
        self.link.close()
        for job in list(self.jobs.values()):
            if job.id in self.jobs:
                on_event = job.on_event
                self.close(job, cancel=False)
                on_event(job, Failed(job.id, "A worker was lost.", 503))
        self._index.leave(self.slot)
        if self.engine.disk:
            self._index.leave_disk(self.engine.disk)

    def _reweigh(self, added_backlog: float) -> None:
        self._backlog += added_backlog
        # Its own report counts the jobs of other routers too.
        jobs = max(len(self.jobs), self.stats.running + self.stats.waiting)
        queue = _WAITING_JOB_COST * self.stats.waiting
        self.load = self._backlog + _RUNNING_JOB_COST * jobs + queue

    async def _send_assets(self) -> None:
        while self._assets:
            if (parcel := self._assets.take()).command.job in self.jobs:
                self._sent.charge(parcel.standing, 1)
                self.send(parcel.command)
                await self.link.drain()
                await asyncio.sleep(0)
        self._sending = None
