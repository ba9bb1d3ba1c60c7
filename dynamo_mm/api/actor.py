"""The Ray actor around a frontend and its routers. The supervisor imports it, without torch."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING

from dynamo_mm.api.deferred_imports import import_processors
from dynamo_mm.api.orders import SupervisorLink
from dynamo_mm.config.deployment import DeploymentConfig
from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.config.models import chosen_settings
from dynamo_mm.hosting import BaseActor, importing
from dynamo_mm.protocol.link import Address
from dynamo_mm.protocol.status import Idleness, ModelState
from dynamo_mm.router.router import Router

if TYPE_CHECKING:
    from dynamo_mm.media.pipeline import MediaCommons
    from dynamo_mm.serving.service import Service


class FrontendActor(BaseActor):
    async def prepare(self, config: FrontendConfig, supervisor: Address, on_demand: bool) -> None:
        self._models: dict[int, tuple[Service, Router]] = {}
        self._version = -1
        with importing():
            import_processors()

            from dynamo_mm.api.app import Frontend
            from dynamo_mm.serving.catalog import Catalog
            from dynamo_mm.serving.library import Library

            self._supervisor = SupervisorLink(supervisor)
            order = self._supervisor.order
            self._catalog = Catalog(Library(partial(order, "load_model")) if on_demand else None)
            if config.otel_variables:
                from dynamo_mm.serving.tracing import Tracer

                self._catalog.tracer = Tracer(config.otel_variables)
            self._frontend = Frontend(config, self._catalog, order)

    async def listen(self) -> int:
        """Returns the port."""
        return await self._frontend.start()

    async def rejoin(self, supervisor: Address) -> dict[int, list[str]]:
        """With the next supervisor. Returns the adapters of each model that it has."""
        self._supervisor.move_to(supervisor)
        self._version = -1
        return {number: list(service.adapters) for number, (service, _) in self._models.items()}

    async def open_model(self, number: int, config: DeploymentConfig) -> str:
        """Returns its task. It takes requests once `set_states` says so."""
        if number in self._models:
            return self._models[number][0].task
        router, is_first = Router(config.router), not (self._models or self._catalog.library)
        try:
            service = await asyncio.to_thread(
                _open_service, config, router, self._catalog.media, is_first=is_first
            )
        except BaseException:
            await router.close()
            raise
        service.settings = chosen_settings(config)
        self._models[number] = service, router
        return service.task

    async def drain_model(self, number: int, timeout: float) -> None:
        if number in self._models:
            await self._models[number][0].activity.wait_idle(timeout)

    async def close_model(self, number: int) -> None:
        service, router = self._models.pop(number)
        await router.close()
        await service.media.close()

    async def put_adapter(self, number: int, name: str, config: bytes, weights: bytes) -> None:
        service = self._models[number][0]
        service.adapters[name] = await asyncio.to_thread(
            service.open_adapter, name, config, weights
        )

    async def drop_adapter(self, number: int, name: str) -> None:
        del self._models[number][0].adapters[name]

    async def set_states(
        self, version: int, states: Sequence[ModelState], is_restoring: bool
    ) -> None:
        # Ray does not keep the calls of an asynchronous actor in order.
        if version < self._version:
            return
        self._version, self._catalog.is_restoring = version, is_restoring
        known = [
            (state, *self._models[state.number]) for state in states if state.number in self._models
        ]
        for state, service, router in known:
            service.identity, service.numerics = state.identity, state.numerics
            service.is_awaited = state.is_awaited
            router.set_members(state.members)
        serving = [service for state, service, _ in known if state.is_serving]
        self._catalog.set_services([service for _, service, _ in known], serving)
        if serving and not self._catalog.library:
            names = [
                name for each in serving for name in (*each.config.model_names, *each.adapters)
            ]
            self._frontend.site.keys.expect(names)

    async def probe(self) -> dict[int, int]:
        """By model, how many workers it can send requests to."""
        return {
            number: sum(worker.state == "ready" for worker in router.workers())
            for number, (_, router) in self._models.items()
        }

    async def idleness(self) -> dict[int, Idleness]:
        """Of the models that no request uses or waits for."""
        awaited = +self._catalog.library.awaited if self._catalog.library else ()
        return {
            number: service.activity.idleness()
            for number, (service, _) in self._models.items()
            if service.activity.is_idle and service.name not in awaited
        }

    async def latency_totals(self, name: str) -> Mapping[str, float]:
        services = [service for service in self._catalog.serving if service.name == name]
        return self._catalog.metrics(services[0]).latency_totals() if services else {}

    async def drain(self, timeout: float) -> None:
        await self._frontend.drain(timeout)
        if self._catalog.tracer:
            await self._catalog.tracer.close()


def _open_service(
    config: DeploymentConfig, router: Router, media: "MediaCommons", *, is_first: bool
) -> "Service":
    # A later model is not frozen, so that it can be collected when it is replaced.
    with importing() if is_first else nullcontext():
        from dynamo_mm.models.download import fetch_model
        from dynamo_mm.models.registry import open_model
        from dynamo_mm.models.voices import is_voice, open_voice
        from dynamo_mm.serving.service import Service
        from dynamo_mm.serving.voice import VoiceService

        if is_voice(config.model):
            voice = open_voice(config.model, config.revision)
            return VoiceService(config.frontend, voice, router, media)
        folder = fetch_model(config.model, config.revision, config.mmproj, settings_only=True)
        model = open_model(folder, task=config.task, settings_only=True)
        return Service(config.frontend, model, router, media)
