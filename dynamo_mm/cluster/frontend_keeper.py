"""Keeps one frontend on its port, and passes on the resizes that its clients ask for."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dynamo_mm.cluster.keeper import Keeper
from dynamo_mm.config.deployment import DeploymentConfig
from dynamo_mm.errors import RequestError
from dynamo_mm.frontend.actor import FrontendActor
from dynamo_mm.protocol.status import Member

# Decoding large media can keep a frontend busy, and replacing it drops its clients.
_SILENCE_SECONDS = 60.0
_CLOSING_SECONDS = 5.0


class FrontendKeeper(Keeper):
    def __init__(
        self,
        config: DeploymentConfig,
        number: int,
        on_change: Callable[[], None],
        resize: Callable[[Mapping[str, int]], Awaitable[None]],
    ) -> None:
        super().__init__(f"frontend-{number}", _SILENCE_SECONDS, on_change)
        self.port = config.frontend.port and config.frontend.port + number
        self._config = config
        self._resize = resize
        self._relaying: asyncio.Task[None] | None = None

    @property
    def url(self) -> str:
        host = self._config.frontend.host
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        return f"http://{f'[{host}]' if ':' in host else host}:{self.port}"

    def tell(self, version: int, members: Sequence[Member]) -> None:
        if self.state == "ready" and self.actor is not None:
            sent = asyncio.ensure_future(self.actor.set_members.remote(version, members))
            # If the actor has died, its keeper finds out by itself.
            sent.add_done_callback(lambda done: done.cancelled() or done.exception())

    async def reachable_workers(self) -> int:
        if self.state == "ready" and self.actor is not None:
            with suppress(RayError, TimeoutError):
                return await asyncio.wait_for(self.actor.probe.remote(), _CLOSING_SECONDS)
        return 0

    async def drain(self, timeout: float) -> None:
        if self.state == "ready" and self.actor is not None:
            with suppress(RayError, TimeoutError):
                await asyncio.wait_for(self.actor.drain.remote(timeout), timeout + _CLOSING_SECONDS)

    async def stop(self) -> None:
        if self._relaying:
            self._relaying.cancel()
        await super().stop()

    def _actor_class(self) -> tuple[type, dict[str, Any]]:
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        return FrontendActor, {"scheduling_strategy": here}

    async def _start(self) -> str:
        config = self._config
        frontend = replace(config.frontend, port=self.port)
        self.port = await self.actor.start.remote(config.model, frontend, config.router)
        self._relaying = asyncio.create_task(self._relay_resizes(self.actor))
        return self.url

    async def _relay_resizes(self, actor: Any) -> None:
        with suppress(RayError):
            while True:
                counts = await actor.next_resize.remote()
                try:
                    await self._resize(counts)
                except RequestError as error:
                    await actor.resized.remote((str(error), error.status))
                else:
                    await actor.resized.remote(None)
