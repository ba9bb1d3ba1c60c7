"""Keeps one actor alive: starts it, watches it, and replaces it with back-off."""

import asyncio
import logging
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from dynamo_mm.errors import StartupError
from dynamo_mm.hosting import Placement

logger = logging.getLogger(__name__)

PROBE_SECONDS = 1.0
_START_SECONDS = 3600.0  # a large model may have to be downloaded on its host
_PLACEMENT_NOTICE_SECONDS = 20.0
_BACKOFF_SECONDS = (0.5, 30.0)
_STEADY_SECONDS = 30.0


class Keeper(ABC):
    def __init__(self, name: str, silence_limit: float, on_change: Callable[[], None]) -> None:
        self.name = name
        self.state = "starting"
        self.actor: Any = None
        self.actor_name = ""
        self.placement: Placement | None = None
        self._moved: Any = None
        self._silence_limit = silence_limit
        self._on_change = on_change
        # If the first start fails, nothing is retried: the settings are at fault.
        self.first_start: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._keep())

    @property
    def placements(self) -> list[Placement | None]:
        """Of each of its processes."""
        return [self.placement]

    async def stop(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        self.first_start.cancel()

    async def move(self, timeout: float) -> None:
        """Let the actor finish its work, then start it again wherever there is room."""
        actor = self.actor
        logger.info("%s is leaving a node that stops", self.name)
        await self._finish_work(timeout)
        if actor is not None and actor is self.actor:
            self._moved = actor
            ray.kill(actor)

    @abstractmethod
    async def _finish_work(self, timeout: float) -> None: ...

    @abstractmethod
    def _actor_class(self) -> tuple[type, dict[str, Any]]:
        """With its options for Ray."""

    @abstractmethod
    async def _start(self) -> str:
        """Make the placed actor ready, and return a description of it."""

    def _observe(self, answer: Any) -> None:  # noqa: B027
        """Take the answer to a probe."""

    def _release(self) -> None:  # noqa: B027
        """Give up whatever was taken along with the actor."""

    def _describe_wants(self, options: dict[str, Any]) -> str:
        return str(options)

    def _set_state(self, state: str) -> None:
        self.state = state
        self._on_change()

    async def _keep(self) -> None:
        backoff = _BACKOFF_SECONDS[0]
        while True:
            ready_at = float("inf")
            try:
                await asyncio.wait_for(self._launch(), _START_SECONDS)
                ready_at = time.monotonic()
                await self._watch()
            except Exception as error:
                cause = _describe(error)
            finally:
                moved = self.actor is not None and self.actor is self._moved
                if self.actor is not None:
                    ray.kill(self.actor)
                self.actor = self.placement = None
                self._release()
            if moved:
                continue
            if not self.first_start.done():
                self.first_start.set_exception(StartupError(f"{self.name}: {cause}"))
                return
            if time.monotonic() - ready_at > _STEADY_SECONDS:
                backoff = _BACKOFF_SECONDS[0]
            logger.warning("%s is dead: %s. It restarts in %.1f s", self.name, cause, backoff)
            self._set_state("dead")
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, _BACKOFF_SECONDS[1])

    async def _launch(self) -> None:
        logger.info("%s is starting", self.name)
        self._set_state("starting")
        actor_class, options = self._actor_class()
        self.actor_name = f"{self.name}-{uuid.uuid4().hex[:8]}"
        remote = ray.remote(actor_class).options(name=self.actor_name, **{"num_cpus": 0} | options)
        self.actor = remote.remote(self.name, logger.getEffectiveLevel())
        locating = asyncio.ensure_future(self.actor.locate.remote())
        if not (await asyncio.wait([locating], timeout=_PLACEMENT_NOTICE_SECONDS))[0]:
            wants = self._describe_wants(options)
            logger.warning("%s is waiting for a node that has %s", self.name, wants)
        self.placement = await locating
        self._on_change()
        description = await self._start()
        logger.info("%s is ready: %s", self.name, description)
        self._set_state("ready")
        if not self.first_start.done():
            self.first_start.set_result(None)

    async def _watch(self) -> None:
        while True:
            probe = asyncio.ensure_future(self.actor.probe.remote())
            try:
                # Counted in turns of our own, so that a pause of this process blames no actor.
                for _ in range(max(1, round(self._silence_limit / PROBE_SECONDS))):
                    if (await asyncio.wait([probe], timeout=PROBE_SECONDS))[0]:
                        break
                else:
                    raise StartupError(f"it has been silent for {self._silence_limit:.0f} s")
                self._observe(probe.result())
            finally:
                probe.cancel()
            await asyncio.sleep(PROBE_SECONDS)


def _describe(error: Exception) -> str:
    if isinstance(error, RayTaskError):
        if not isinstance(error.cause, StartupError):
            logger.error("%s", error)
        error = error.cause
    if isinstance(error, StartupError):
        return str(error)
    if isinstance(error, TimeoutError):
        return f"it did not start in {_START_SECONDS:.0f} s"
    if isinstance(error, RayError):
        out_of_memory = "running low on memory" in str(error)
        return "its host ran out of memory" if out_of_memory else "its process has ended"
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
