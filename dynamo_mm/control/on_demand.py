"""Loads this machine's models when requests name them, and unloads them to make room."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import psutil

from dynamo_mm.config.deployment import DeploymentConfig
from dynamo_mm.control.frontends import ManagedFrontend
from dynamo_mm.control.pinning import with_models_pinned
from dynamo_mm.control.served_model import ServedModel
from dynamo_mm.errors import RequestError, ShortageError, StartupError
from dynamo_mm.protocol.status import Idleness, WantedModel

logger = logging.getLogger(__name__)

_LEAST_CONTEXT = 8192  # for less than this, an idle model has to give way
_BUSY_SECONDS = 300.0  # that a load waits for another model's requests to end
_EXIT_SECONDS = 10.0


@dataclass
class OnDemand:
    server: DeploymentConfig  # each model takes its settings
    models: Sequence[ServedModel]
    frontends: Sequence[ManagedFrontend]
    changing: Mapping[str, asyncio.Lock]  # by model
    add: Callable[[DeploymentConfig], Awaitable[ServedModel]]
    remove: Callable[[ServedModel], Awaitable[None]]

    async def load(self, wanted: WantedModel) -> None:
        """Raises `RequestError`."""
        logger.info("Loading %s", wanted.name)
        deadline = time.monotonic() + _BUSY_SECONDS
        try:
            config = await asyncio.to_thread(with_models_pinned, self._config_for(wanted))
            while not await self._try(config, wanted):
                await self._make_room(wanted.name, deadline)
        except StartupError as error:
            message = f"The model {wanted.name!r} cannot be loaded: {error}"
            raise RequestError(message, 409, param="model") from None

    async def unload_expired(self) -> None:
        """One at a time, since another may be in use again by then."""
        while expired := [m for m, idle in await self._idle() if idle.seconds >= idle.keep_seconds]:
            await self._unload(expired[0])

    async def keep_unloading(self) -> None:
        while True:
            await asyncio.sleep(1)
            await self.unload_expired()

    def _config_for(self, wanted: WantedModel) -> DeploymentConfig:
        """What the server's flags ask for, as far as this model can have it."""
        roles = {}
        for name, role in self.server.roles.items():
            limit = role.engine.max_seq_len
            engine = replace(role.engine, max_seq_len=limit and min(limit, wanted.context))
            if name != "encode" or wanted.takes_media:
                roles[name] = replace(role, engine=engine)
        frontend = replace(self.server.frontend, served_model_name=wanted.name)
        config = replace(self.server, model=wanted.source, revision=wanted.revision)
        return replace(config, frontend=frontend, roles=roles)

    async def _try(self, config: DeploymentConfig, wanted: WantedModel) -> bool:
        """False if another model has to leave first."""
        try:
            model = await self.add(config)
        except ShortageError:  # a worker says so before it reads any weights
            if self._held() and wanted.size < psutil.virtual_memory().total:
                return False
            raise
        contexts = [each.endpoint.engine.max_seq_len for each in model.workers if each.endpoint]
        asked = [role.engine.max_seq_len or wanted.context for role in config.roles.values()]
        is_cramped = min(filter(None, contexts), default=0) < min(*asked, _LEAST_CONTEXT)
        is_sized = any(
            r.engine.kv_max_tokens or r.engine.kv_max_bytes for r in config.roles.values()
        )
        if is_cramped and not is_sized and await self._idle():
            await self._unload(model)
            return False
        model.is_on_demand = True
        return True

    async def _make_room(self, name: str, deadline: float) -> None:
        held = self._held()
        while held and all(model in self.models for model in held):
            if idle := await self._idle():
                await self._unload(max(idle, key=lambda each: each[1].seconds)[0])
            elif time.monotonic() > deadline:
                raise RequestError(f"Busy models hold the memory that {name!r} needs.", 503)
            else:
                await asyncio.sleep(0.25)

    def _held(self) -> list[ServedModel]:
        return [model for model in self.models if model.is_on_demand]

    async def _idle(self) -> list[tuple[ServedModel, Idleness]]:
        """Each as the frontend that used it last has it. A silent frontend may be using any."""
        if not self._held():
            return []
        reports = await asyncio.gather(*(f.restarter.ask("idleness") for f in self.frontends))
        return [
            (model, min((each[model.number] for each in reports), key=lambda each: each.seconds))
            for model in self._held()
            if model.is_serving and not self.changing[model.config.name].locked()
            if all(each and model.number in each for each in reports)
        ]

    async def _unload(self, model: ServedModel) -> None:
        """Returns once its memory is free."""
        if not model.is_serving:
            return
        logger.info("Unloading %s", model.config.name)
        processes = []
        for place in (place for each in model.workers for place in each.restarter.placements):
            with suppress(psutil.Error):
                processes.append(psutil.Process(place.pid))
        await self.remove(model)
        await asyncio.to_thread(psutil.wait_procs, processes, _EXIT_SECONDS)
