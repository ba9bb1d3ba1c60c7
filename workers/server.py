"""Connects routers to an engine, which runs on a thread of its own."""

import asyncio
import dataclasses
import logging
import threading
import time
from collections.abc import Callable

from dynamo_mm.engine.interface import Engine
from dynamo_mm.logs import about
from dynamo_mm.protocol.link import HEARTBEAT_SECONDS, Link, SharedLink, listen
from dynamo_mm.protocol.messages import (
    Advanced,
    Cancel,
    Command,
    Compute,
    Encode,
    Failed,
    JobEvent,
    Lend,
    Output,
    Report,
)
from dynamo_mm.protocol.status import WorkerAddress, WorkerStats
from dynamo_mm.workers.cores import CoreShare

logger = logging.getLogger(__name__)

# A router renews all of its jobs and leases with each heartbeat. After this silence they end.
_LEASE_SECONDS = 30.0
_STUCK_STEP_SECONDS = 600.0
_IDLE_WAKE_SECONDS = 0.25


class WorkerServer:
    def __init__(self, load: Callable[[], Engine], cores: CoreShare | None = None) -> None:
        """`load` runs on the engine's thread: a second thread would bring a second OpenMP team."""
        self.stats = WorkerStats()
        self.broken = asyncio.Event()  # the engine has crashed or is stuck
        self._load = load
        self._cores = cores
        self._routing = threading.Lock()  # for the next three, since the engine's thread reports
        self._links: set[Link] = set()
        self._link_of: dict[str, Link] = {}  # by job
        self._request_of: dict[str, str] = {}
        self._last_turn = time.monotonic()
        self._stopping = False
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)

    @property
    def routers(self) -> int:
        return len(self._links)

    async def start(self, host: str) -> WorkerAddress:
        self._loop = asyncio.get_running_loop()
        self._loaded: asyncio.Future[Engine] = self._loop.create_future()
        self._thread.start()
        self._engine = await self._loaded
        self._listener, address = await listen(host, self._talk, SharedLink)
        self._beating = asyncio.create_task(self._beat())
        return WorkerAddress(*address, self._engine.info)

    async def close(self) -> None:
        self._hang_up()
        self._stopping = True
        self._engine.submit(Cancel(""))
        await asyncio.to_thread(self._thread.join, _LEASE_SECONDS)

    def _hang_up(self) -> None:
        self._beating.cancel()
        self._listener.close()
        for link in self._links:
            link.close()

    def _work(self) -> None:
        post = self._loop.call_soon_threadsafe
        try:
            engine = self._load()
        except Exception as error:
            post(self._loaded.set_exception, error)
            return
        self.stats = engine.stats()
        self._last_turn = time.monotonic()
        post(self._loaded.set_result, engine)
        try:
            while not self._stopping:
                self._last_turn = time.monotonic()
                if self._wait_for_work(engine):
                    report, stats = engine.step(), engine.stats()
                    # The frontend can then pass it on before the next step needs every core.
                    with self._routing:
                        self._deliver(report, stats)
        except Exception:
            logger.exception("The engine has crashed")
            post(self._break)
        finally:
            engine.close()

    def _wait_for_work(self, engine: Engine) -> bool:
        if engine.wait(0):
            return True
        if self._cores:  # which the engine claims
            self._cores.release()
        return engine.wait(_IDLE_WAKE_SECONDS)

    def _deliver(self, report: Report, stats: WorkerStats) -> None:
        changes = report.stored, report.evicted, report.disk_stored, report.disk_evicted
        changed = stats != self.stats or any(changes)
        self.stats = stats
        events: dict[Link, list[JobEvent]] = {link: [] for link in self._links}
        for event in report.events:
            if link := self._link_of.get(event.job):
                events[link].append(event)
                if type(event) is Failed or (type(event) is Output and event.token.finish_reason):
                    self._end(event.job, event if type(event) is Failed else None)
        for link, own in events.items():
            if own or changed:
                link.send(dataclasses.replace(report, events=tuple(own), stats=stats))

    async def _talk(self, link: Link) -> None:
        try:
            with self._routing:
                self._links.add(link)
                held = self._engine.cached_keys()
                on_disk = self._engine.disk_keys() if self._engine.info.disk else ()
                link.send(Report((), self.stats, stored=held, disk_stored=on_disk))
            while True:
                if command := await link.receive():
                    with self._routing:
                        self._pass_on(command, link)
        finally:
            with self._routing:
                self._links.discard(link)
                for job in [job for job, owner in self._link_of.items() if owner is link]:
                    self._pass_on(Cancel(job), link)

    def _pass_on(self, command: Command, link: Link) -> None:
        if isinstance(command, Compute | Encode | Lend):
            self._link_of[command.job] = link
            request = self._request_of[command.job] = command.request.partition("/")[0]
            logger.debug("A job has come: %s", type(command).__name__, extra=about(request))
        elif isinstance(command, Cancel) and command.job in self._link_of:
            self._end(command.job)
        self._engine.submit(command)

    def _end(self, job: str, fault: Failed | None = None) -> None:
        del self._link_of[job]
        extra = about(self._request_of.pop(job))
        if fault and fault.status >= 500:
            logger.warning("A job has failed: %s", fault.reason, extra=extra)
        else:
            logger.debug("A job has ended", extra=extra)

    async def _beat(self) -> None:
        while time.monotonic() - self._last_turn < _STUCK_STEP_SECONDS:
            advanced = self._engine.advanced()
            for link in self._links:
                own = (Advanced(job) for job in advanced if self._link_of.get(job) is link)
                link.beat(Report(tuple(own)), _LEASE_SECONDS)
            await asyncio.sleep(HEARTBEAT_SECONDS)
        logger.error("A step has not ended in %.0f s", _STUCK_STEP_SECONDS)
        self._break()

    def _break(self) -> None:
        self._hang_up()
        self.broken.set()
