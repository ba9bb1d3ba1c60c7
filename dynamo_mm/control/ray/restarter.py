"""Starts an actor, or the ranks of one worker, watches it, and replaces it with back-off."""

import asyncio
import logging
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError, RuntimeEnvSetupError

from dynamo_mm.control.ray import survivors
from dynamo_mm.control.ray.survivors import Survivor
from dynamo_mm.errors import ShortageError, StartupError
from dynamo_mm.hosting import Placement

logger = logging.getLogger(__name__)

PROBE_SECONDS = 1.0
_ANSWER_SECONDS = 5.0
_START_SECONDS = 3600.0  # a large model may have to be downloaded on its host
_PLACEMENT_NOTICE_SECONDS = 20.0
_BACKOFF_SECONDS = (0.5, 30.0)
_STEADY_SECONDS = 30.0


@dataclass(frozen=True)
class ActorPlan:
    """What to ask Ray for. The actors live and die together, and the first answers for all."""

    actors: Sequence[tuple[type, dict[str, Any]]]  # each one's class and options
    wants: str  # what a node must have, in words
    placement_group: Any = None


class Restarter:
    def __init__(
        self,
        name: str,
        silence_limit: float,
        on_change: Callable[[], None],
        plan: Callable[[], ActorPlan],
        start: Callable[[], Awaitable[str]],
        details: Callable[[], Any],
        survivor: Survivor | None,
        on_probe: Callable[[Any], None] = lambda _: None,
    ) -> None:
        """`start` makes the placed actors ready, and returns a description of them.

        It is also called for a `survivor`, which has the `details` that its first owner gave.
        """
        self.name = name
        self.state = "starting"
        self.actors: list[Any] = []
        self.actor_names: list[str] = []  # new for each start
        self.placements: list[Placement] = []  # empty until all have their place
        self._plan, self._start, self._on_probe = plan, start, on_probe
        self._group: Any = None
        self._is_moving = False
        self._silence_limit = silence_limit
        self._on_change, self._details = on_change, details
        self.is_adopted = survivor is not None  # until these actors are replaced
        if survivor:
            self.state, self._group = "ready", survivor.placement_group
            self.actor_names, self.placements = [*survivor.actor_names], [*survivor.placements]
            self.actors = survivors.handles(survivor)
        # If the first start fails, nothing is retried: the settings are at fault.
        self.first_start: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._task = asyncio.create_task(self._keep_alive())

    def set_state(self, state: str) -> None:
        self.state = state
        self._on_change()

    async def ask(self, method: str, *arguments: Any, takes: float = 0.0) -> Any:
        """None from an actor that is not ready, has died, or is late after what it `takes`."""
        if self.state == "ready" and self.actors:
            with suppress(RayError, TimeoutError):
                answer = getattr(self.actors[0], method).remote(*arguments)
                return await asyncio.wait_for(answer, takes + _ANSWER_SECONDS)
        return None

    async def stop(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        self.first_start.cancel()

    async def move(self, finish_work: Callable[[], Awaitable[None]]) -> None:
        """Let the actors finish their work, then start them again wherever there is room."""
        actors = self.actors
        logger.info("%s is leaving a node that stops", self.name)
        await finish_work()
        if actors and actors is self.actors:
            self._is_moving = True
            ray.kill(actors[0])

    async def _keep_alive(self) -> None:
        backoff = _BACKOFF_SECONDS[0]
        while True:
            ready_at, self._is_moving = float("inf"), False
            try:
                await asyncio.wait_for(self._launch(), _START_SECONDS)
                ready_at = time.monotonic()
                await self._watch()
            except Exception as error:
                cause, is_short = describe(error), _is_shortage(error)
            finally:
                for actor in self.actors:
                    ray.kill(actor)
                if self._group is not None:
                    ray.util.remove_placement_group(self._group)
                self.actors, self.placements, self._group = [], [], None
            was_adopted, self.is_adopted = self.is_adopted, False
            if self._is_moving or (was_adopted and not self.first_start.done()):
                continue
            if not self.first_start.done():
                kind = ShortageError if is_short else StartupError
                self.first_start.set_exception(kind(f"{self.name}: {cause}"))
                return
            if time.monotonic() - ready_at > _STEADY_SECONDS:
                backoff = _BACKOFF_SECONDS[0]
            logger.warning("%s is dead: %s. It restarts in %.1f s", self.name, cause, backoff)
            self.set_state("dead")
            await asyncio.sleep(backoff)
            backoff = min(2 * backoff, _BACKOFF_SECONDS[1])

    async def _launch(self) -> None:
        if self.is_adopted:
            if len(self.actors) < len(self.actor_names):
                raise StartupError("its process has ended")
            await asyncio.wait_for(self.actors[0].probe.remote(), self._silence_limit)
            logger.info("%s is adopted: %s", self.name, await self._start())
        else:
            await self._place()
            description = await self._start()
            facts = self.actor_names, self.placements, self._group, self._details()
            await survivors.leave_note(self.actors[0], Survivor(self.name, *facts))
            logger.info("%s is ready: %s", self.name, description)
        self.set_state("ready")
        if not self.first_start.done():
            self.first_start.set_result(None)

    async def _place(self) -> None:
        logger.info("%s is starting", self.name)
        self.set_state("starting")
        plan, unique = self._plan(), uuid.uuid4().hex[:8]
        self._group, self.actor_names = plan.placement_group, []
        for rank, (actor_class, options) in enumerate(plan.actors):
            name = f"{self.name}.{rank}" if rank else self.name
            self.actor_names.append(f"{name}-{unique}")
            options = {"name": self.actor_names[rank], "num_cpus": 0} | options
            remote = ray.remote(actor_class).options(lifetime=survivors.lifetime(), **options)
            self.actors.append(remote.remote(name, logger.getEffectiveLevel()))
        locating = asyncio.gather(*(actor.locate.remote() for actor in self.actors))
        locating.add_done_callback(lambda done: done.cancelled() or done.exception())
        if not (await asyncio.wait([locating], timeout=_PLACEMENT_NOTICE_SECONDS))[0]:
            logger.warning("%s is waiting for a node that has %s", self.name, plan.wants)
        self.placements = await locating
        self._on_change()

    async def _watch(self) -> None:
        while True:
            probe = asyncio.ensure_future(self.actors[0].probe.remote())
            try:
                # Counted in turns of our own, so that a pause of this process blames no actor.
                for _ in range(max(1, round(self._silence_limit / PROBE_SECONDS))):
                    if (await asyncio.wait([probe], timeout=PROBE_SECONDS))[0]:
                        break
                else:
                    raise StartupError(f"it has been silent for {self._silence_limit:.0f} s")
                self._on_probe(probe.result())
            finally:
                probe.cancel()
            await asyncio.sleep(PROBE_SECONDS)


def _is_shortage(error: Exception) -> bool:
    if isinstance(error, RayTaskError):
        return isinstance(error.cause, ShortageError)
    # Ray tells of an actor that its memory monitor has killed only in words.
    is_killed = isinstance(error, RayError) and "running low on memory" in str(error)
    return is_killed or isinstance(error, ShortageError)


def describe(error: Exception) -> str:
    if isinstance(error, RayTaskError):
        if not isinstance(error.cause, StartupError):
            logger.error("%s", error)
        error = error.cause
    if isinstance(error, StartupError):
        return str(error)
    if isinstance(error, TimeoutError):
        return f"it did not start in {_START_SECONDS:.0f} s"
    if isinstance(error, RuntimeEnvSetupError):
        return f"--runtime-env could not be set up: {str(error).strip().splitlines()[-1]}"
    if isinstance(error, RayError):
        return "its host ran out of memory" if _is_shortage(error) else "its process has ended"
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
