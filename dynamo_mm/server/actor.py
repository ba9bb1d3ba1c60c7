"""The Ray actor around a frontend and its router. The supervisor imports it, without torch."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ray.exceptions import ActorUnavailableError, RayActorError

from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.config.router import RouterConfig
from dynamo_mm.errors import RequestError
from dynamo_mm.hosting import BaseActor, importing
from dynamo_mm.protocol.status import Member
from dynamo_mm.router.router import Router
from dynamo_mm.server.deferred_imports import import_processors


class FrontendActor(BaseActor):
    async def start(
        self,
        model: str,
        revision: str | None,
        task: str,
        config: FrontendConfig,
        routing: RouterConfig,
    ) -> int:
        """Listen, and return the port."""
        self._router = Router(routing)
        self._version = -1
        self._resizes: asyncio.Queue[Mapping[str, int]] = asyncio.Queue()
        self._outcomes: asyncio.Queue[tuple[str, int] | None] = asyncio.Queue()
        self._one_resize = asyncio.Lock()
        with importing():
            import_processors()

            from dynamo_mm.models.loading.download import fetch_model
            from dynamo_mm.models.registry import open_model
            from dynamo_mm.server.http.app import Frontend

            folder = fetch_model(model, revision, settings_only=True)
            opened = open_model(folder, task=task, settings_only=True)
            self._frontend = Frontend(config, opened, self._router, self._resize)
        return await self._frontend.start()

    async def set_members(
        self, version: int, members: Sequence[Member], other_frontends: Sequence[Any]
    ) -> None:
        # Ray does not keep the calls of an asynchronous actor in order.
        if version > self._version:
            self._version = version
            self._router.set_members(members)
            self._frontend.store.siblings = [partial(_ask, actor) for actor in other_frontends]

    async def stored(self, question: str, tenant: str, ids: Sequence[str]) -> dict[str, Any]:
        return self._frontend.store.shelf.answer(question, tenant, ids)

    async def task(self) -> str:
        return self._frontend.task

    async def probe(self) -> int:
        """How many workers it can send requests to."""
        return sum(worker.state == "ready" for worker in self._router.workers())

    async def latency_totals(self) -> Mapping[str, float]:
        return self._frontend.metrics.latency_totals()

    async def next_resize(self) -> Mapping[str, int]:
        """The supervisor is no actor, so it asks for these and answers with `resized`."""
        return await self._resizes.get()

    async def resized(self, refusal: tuple[str, int] | None) -> None:
        self._outcomes.put_nowait(refusal)

    async def drain(self, timeout: float) -> None:
        await self._frontend.drain(timeout)

    async def _resize(self, counts: Mapping[str, int]) -> None:
        async with self._one_resize:
            self._resizes.put_nowait(counts)
            if refusal := await self._outcomes.get():
                raise RequestError(*refusal)


async def _ask(actor: Any, question: str, tenant: str, ids: Sequence[str]) -> dict[str, Any]:
    try:
        return await actor.stored.remote(question, tenant, ids)
    except ActorUnavailableError:
        raise TimeoutError from None
    except RayActorError:  # what it held has died with it
        return {}
