"""Runs the frontends and models of one server, and changes the models while it serves."""

import asyncio
import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Mapping, Sequence
from functools import partial
from typing import Any

from dynamo_mm.api.desks import Desks
from dynamo_mm.api.orders import ADMINISTRATION, ON_DEMAND, take_orders
from dynamo_mm.config.deployment import DeploymentConfig, adapter_name
from dynamo_mm.config.models import ModelTexts, check_names, read_requested_model
from dynamo_mm.config.values import read_value
from dynamo_mm.control.adapter_files import AdapterFiles, read_listed, read_requested
from dynamo_mm.control.changes import Changes, ModelChange
from dynamo_mm.control.chores import Chores
from dynamo_mm.control.frontends import ManagedFrontend
from dynamo_mm.control.on_demand import OnDemand
from dynamo_mm.control.pinning import is_trtllm, with_models_pinned
from dynamo_mm.control.ray import runtime
from dynamo_mm.control.ray.restarter import PROBE_SECONDS, Restarter
from dynamo_mm.control.restoration import Restoration
from dynamo_mm.control.served_model import ServedModel
from dynamo_mm.control.server_file import ServerFiles
from dynamo_mm.control.workers import ManagedWorker, WorkerPool
from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.protocol.link import listen
from dynamo_mm.protocol.status import WantedModel
from dynamo_mm.state.store import Store

logger = logging.getLogger(__name__)

_RETIRING_SECONDS = 3600.0  # that a replaced model's requests get to finish
_UNREACHABLE = "the frontend cannot reach the workers: is a firewall between them?"


class Supervisor:
    """Its methods for a frontend's orders raise `RequestError`."""

    def __init__(
        self, config: DeploymentConfig, command: DeploymentConfig, store: Store, on_demand: bool
    ) -> None:
        """`command` is `config` before its models were pinned."""
        self.frontends: list[ManagedFrontend] = []
        self.models: list[ServedModel] = []
        self._config = config
        self._desks = Desks(config.frontend, store)
        self._changes = Changes(store, command, on_demand)
        self._numbers = itertools.count(time.time_ns())  # none of the last supervisor's
        self._changing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)  # by model
        self._one_start = asyncio.Lock()  # or two would count on the same free memory
        self._has_started = False
        self._chores = Chores()
        self._orders = Chores()  # they go on during a drain
        self._listener: asyncio.Server | None = None
        self._on_demand = None
        if on_demand:
            self._on_demand = OnDemand(
                config, self.models, self.frontends, self._changing, self._add, self._withdraw
            )

    async def start(self, listed: Sequence[DeploymentConfig]) -> None:
        """Return once every frontend can serve. Call `stop` afterwards, also on failure."""
        talk = partial(take_orders, self._obey, self._orders.begin)
        self._listener, address = await listen(runtime.own_address(), talk)
        restoration = Restoration(self._config, listed, self._changes, bool(self._on_demand))
        await asyncio.to_thread(restoration.survey)
        first = [
            await self._prepare(config, listed or [config], number)
            for config, number in restoration.first_models()
        ]
        for model in first:
            model.is_serving, model.is_on_demand = True, bool(self._on_demand)
            model.is_awaited = not restoration.frontends
        check_names(name for model in first for name in model.names)
        await asyncio.to_thread(restoration.clear_the_way)
        self.models += map(restoration.adopt_for, first)
        shared = self.frontends, self.models, self._announce, address, bool(self._on_demand)
        self.frontends += [
            ManagedFrontend(self._config, number, restoration.frontends.get(number), *shared)
            for number in range(self._config.frontends)
        ]
        for frontend in self.frontends:
            frontend.is_restoring = restoration.is_needed
        await asyncio.gather(
            self._start_listed(), *(f.restarter.first_start for f in self.frontends)
        )
        for model in self.models:
            if not await model.connect():
                raise StartupError(_UNREACHABLE)
            model.is_awaited = False
            model.begin_planning()
        await restoration.finish(self.models, self._add, self._set_adapters)
        for frontend in self.frontends:
            frontend.is_restoring = False
        self._has_started = True
        await self._sync()
        if self._config.ray_address:
            self._chores.begin(self._clear_leaving_nodes())
        if self._on_demand:
            self._chores.begin(self._on_demand.keep_unloading())

    async def drain(self) -> None:
        await self._chores.end()
        await asyncio.gather(*(model.end_planning() for model in self.models))
        await asyncio.gather(*(each.drain() for each in self.frontends))

    async def stop(self) -> None:
        await self._chores.end()
        await asyncio.gather(*(each.restarter.stop() for each in self.frontends))
        if self._listener:
            self._listener.close()
        await self._orders.end()
        await self._desks.batches.close()
        await asyncio.gather(*(model.stop() for model in self.models))

    async def resize(self, counts: Mapping[str, int], name: str | None = None) -> None:
        async with self._changing[name := self._find(name).config.name]:
            try:
                await self._find(name).resize(counts)
                self._changes.of(name).counts = self._find(name).counts
                await self._changes.save()
            finally:
                await self._sync()  # or the reply could reach a frontend before the change does

    async def put_model(self, name: str, settings: ModelTexts) -> None:
        try:
            config = await asyncio.to_thread(read_requested_model, name, settings, self._config)
        except StartupError as error:
            raise RequestError(f"Nothing was changed: {error}") from None
        await self.deploy(config, settings)

    def follow(self, files: ServerFiles, server: DeploymentConfig) -> None:
        self._chores.begin(
            files.follow(server, self.deploy, partial(self.remove_model, from_file=True))
        )

    async def deploy(self, config: DeploymentConfig, settings: ModelTexts | None = None) -> None:
        """A model of that name serves until the new one is ready, and then finishes its work.

        It comes from a request with these `settings`, or else from the server's file.
        """
        name = config.name
        try:
            if is_trtllm(config) and not any(map(is_trtllm, self._config.models)):
                raise StartupError("a server that started without TensorRT-LLM cannot add it")
            new = await self._prepare(await asyncio.to_thread(with_models_pinned, config), [config])
        except StartupError as error:
            raise RequestError(f"Nothing was changed: {error}") from None
        async with self._changing[name]:
            old = next((m for m in self.models if m.is_serving and m.config.name == name), None)
            try:
                await self._put(new, old)
            except StartupError as error:
                raise RequestError(f"Nothing was changed: {error}", 409) from None
            self._changes.note_deployment(config, settings)
        logger.info("%s now serves as %r", config.model, name)
        await (self._saving(self._retire(old)) if old else self._changes.save())

    async def remove_model(self, name: str, *, from_file: bool = False) -> None:
        if self._changes.models.get(name, ModelChange()).settings and not any(
            name in model.names for model in self.models
        ):  # it could not be brought back
            self._changes.note_removal(name, from_file=from_file)
            return await self._changes.save()
        async with self._changing[name := self._find(name).config.name]:
            model = self._find(name)
            if sum(each.is_serving for each in self.models) == 1 and not self._on_demand:
                raise RequestError("A server needs a model. Add another, or replace this one.", 409)
            self._changes.note_removal(name, from_file=from_file)
        return await self._saving(self._withdraw(model))

    async def load_model(self, wanted: WantedModel) -> None:
        assert self._on_demand
        async with self._changing[wanted.name]:
            if not any(m.is_serving and wanted.name in m.names for m in self.models):
                await self._on_demand.load(wanted)
            await self._sync()  # or the reply could reach a frontend before the model does

    async def unload_expired(self) -> None:
        assert self._on_demand
        await self._on_demand.unload_expired()

    async def load_adapter(self, name: str, path: str, parent: str | None, replaces: bool) -> None:
        holders = [m for m in self.models if m.is_serving and name in m.adapters]
        takers = holders or [m for m in self.models if m.is_serving and m.config.allowed_lora_path]
        parent = parent or (takers[0].config.name if len(takers) == 1 else None)
        async with self._changing[parent := self._find(parent).config.name]:
            model = self._find(parent)
            try:
                name = read_value("lora_name", adapter_name, name)
                files = await asyncio.to_thread(
                    read_requested, path, model.config.allowed_lora_path
                )
                if name in model.adapters and not replaces:
                    raise StartupError("that name is taken; unload it, or send load_inplace")
                if name not in model.adapters:
                    check_names(
                        [name, *{n for m in self.models if not m.is_retiring for n in m.names}]
                    )
                await self._set_adapters(model, model.adapters | {name: files})
            except StartupError as error:
                raise RequestError(f"The adapter cannot be loaded: {error}.") from None
            self._changes.note_adapter(parent, name, files)
            await self._changes.save()

    async def unload_adapter(self, name: str) -> None:
        for holder in [m for m in self.models if m.is_serving and name in m.adapters]:
            async with self._changing[holder.config.name]:
                self._find(holder.config.name).adapters.pop(name, None)
                self._changes.note_adapter(holder.config.name, name, None)
                return await self._saving(self._sync())
        raise RequestError(f"No adapter is named {name[:80]!r}.", 404, param="lora_name")

    async def _obey(self, name: str, /, *arguments: Any) -> Any:
        if name not in (*ADMINISTRATION, *ON_DEMAND):
            return await self._desks.obey(name, *arguments)
        if not self._has_started:
            raise RequestError("The server is still starting.", 503)
        return await getattr(self, name)(*arguments)

    async def _saving(self, rest: Awaitable[None]) -> None:
        """The rest of a change, which may take long, is done even if it cannot be saved."""
        saving = asyncio.ensure_future(self._changes.save())
        await rest
        await saving

    def _find(self, name: str | None) -> ServedModel:
        serving = [model for model in self.models if model.is_serving]
        named = [m for m in serving if name is None or name in m.config.frontend.model_names]
        if len(named) == 1:
            return named[0]
        names = ", ".join(repr(model.config.name) for model in serving) or "none loaded"
        if name is None:
            raise RequestError(f"Say which model is meant: {names}.", param="model")
        raise RequestError(
            f"The model {name[:80]!r} does not exist. This server has {names}.", 404, param="model"
        )

    async def _prepare(
        self, config: DeploymentConfig, company: Sequence[DeploymentConfig], number: int = 0
    ) -> ServedModel:
        """`company` are the models that divide the GPUs between them."""
        adapters = {
            name: await asyncio.to_thread(read_listed, name, source)
            for name, source in config.lora_modules.items()
        }
        shared = self._announce, self._workers, self._frontends
        return ServedModel(
            WorkerPool(number or next(self._numbers), config, company, *shared), adapters
        )

    async def _start_listed(self) -> None:
        """In turn, so that each sees what memory the others have left."""
        for model in self.models:
            try:
                await model.start(
                    is_patient=True, at_most=self._changes.of(model.config.name).counts
                )
            except StartupError as error:
                if len(self.models) == 1:
                    raise
                raise StartupError(f"{model.config.name}: {error}") from None

    async def _add(self, config: DeploymentConfig) -> ServedModel:
        await self._put(new := await self._prepare(config, [config]), None)
        return new

    async def _put(self, new: ServedModel, old: ServedModel | None) -> None:
        """Raises `StartupError`, and then has changed nothing."""
        async with self._one_start:
            try:
                await self._start_beside(new, old)
            except StartupError:
                await self._discard(new)
                raise
            new.is_serving = True
            new.begin_planning()
            if old:
                old.is_serving, old.is_retiring = False, True
            await self._sync()

    async def _start_beside(self, new: ServedModel, old: ServedModel | None) -> None:
        loaded = (
            {n: f for n, f in old.adapters.items() if n not in old.config.lora_modules}
            if old
            else {}
        )
        if loaded and not (new.config.lora_modules or new.config.allowed_lora_path):
            raise StartupError(f"it has no allowed_lora_path, so first unload {', '.join(loaded)}")
        new.adapters = loaded | new.adapters
        others = {
            name for m in self.models if m is not old and not m.is_retiring for name in m.names
        }
        check_names([*others, *new.names])
        self.models.insert(self.models.index(old) if old else len(self.models), new)
        await self._sync(new)
        await new.start(is_patient=False)
        if not await new.connect():
            raise StartupError(_UNREACHABLE)

    async def _set_adapters(self, model: ServedModel, adapters: dict[str, AdapterFiles]) -> None:
        earlier, model.adapters = model.adapters, adapters
        try:
            await self._sync(model)
        except StartupError:
            model.adapters = earlier
            await self._sync()
            raise

    async def _withdraw(self, model: ServedModel) -> None:
        model.is_serving, model.is_retiring = False, True
        await self._sync()
        await self._retire(model)

    async def _retire(self, model: ServedModel) -> None:
        await model.end_planning()
        await asyncio.gather(*(f.drain_model(model, _RETIRING_SECONDS) for f in self.frontends))
        await self._discard(model)

    async def _discard(self, model: ServedModel) -> None:
        await model.stop()
        if model in self.models:
            self.models.remove(model)
        await self._sync()

    async def _sync(self, on_trial: ServedModel | None = None) -> None:
        """Raises `StartupError` unless a frontend has taken all of the model that is on trial."""
        outcomes = await asyncio.gather(*(each.sync() for each in self.frontends))
        taken = [faults for faults in outcomes if faults is not None]
        for faults in taken:
            if on_trial and on_trial in faults:
                raise faults[on_trial]
        if on_trial and not taken:
            raise StartupError("no frontend was there to check it")

    def _workers(self) -> list[ManagedWorker]:
        return [worker for model in self.models for worker in model.workers]

    def _frontends(self) -> list[Restarter]:
        return [frontend.restarter for frontend in self.frontends]

    def _announce(self) -> None:
        for frontend in self.frontends:
            frontend.tell()

    async def _clear_leaving_nodes(self) -> None:
        moves: dict[Restarter, asyncio.Task[None]] = {}
        while True:
            await asyncio.sleep(PROBE_SECONDS)
            leaving = await asyncio.to_thread(runtime.leaving_nodes)
            moves = {restarter: move for restarter, move in moves.items() if not move.done()}
            everyone: list[ManagedFrontend | ManagedWorker] = [*self.frontends, *self._workers()]
            for each in everyone:
                restarter = each.restarter
                nodes = {place.node_id for place in restarter.placements}
                if restarter.state == "ready" and nodes & leaving and restarter not in moves:
                    moves[restarter] = self._chores.begin(restarter.move(each.drain))
