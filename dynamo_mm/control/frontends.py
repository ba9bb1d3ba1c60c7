"""Keeps one frontend on its node and port, and gives it the models."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayActorError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dynamo_mm.api.actor import FrontendActor
from dynamo_mm.config.deployment import DeploymentConfig
from dynamo_mm.control.adapter_files import AdapterFiles
from dynamo_mm.control.ray import network, runtime
from dynamo_mm.control.ray.restarter import ActorPlan, Restarter, describe
from dynamo_mm.control.ray.survivors import Survivor
from dynamo_mm.control.served_model import ServedModel
from dynamo_mm.errors import StartupError
from dynamo_mm.protocol.link import Address

# Decoding large media can keep a frontend busy, and replacing it drops its clients.
_SILENCE_SECONDS = 60.0
_UNKNOWN = AdapterFiles(b"", b"")
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class FrontendNote(NamedTuple):
    """What the next supervisor needs to adopt a frontend."""

    server: DeploymentConfig
    number: int
    port: int
    on_demand: bool


class ManagedFrontend:
    def __init__(
        self,
        config: DeploymentConfig,
        number: int,
        survivor: Survivor | None,
        siblings: Sequence["ManagedFrontend"],
        models: Sequence[ServedModel],
        on_change: Callable[[], None],
        supervisor: Address,
        on_demand: bool,
    ) -> None:
        self.port = survivor.details.port if survivor else config.frontend.port
        self.is_restoring = False  # the server has yet to bring back what was changed
        self._node = survivor.placements[0].node_id if survivor else None
        self._address = ""  # where its node is not ours
        self._siblings = siblings
        self._config = config
        self._models = models
        self._supervisor, self._on_demand = supervisor, on_demand
        self._actor: Any = None  # from when it can be given models
        self._opened: dict[ServedModel, dict[str, AdapterFiles]] = {}
        self._one_sync = asyncio.Lock()
        self._versions = itertools.count()
        self._held: dict[int, list[str]] = {}  # by model, the adapters that a survivor came with

        def note() -> FrontendNote:
            return FrontendNote(config, number, self.port, on_demand)

        steps = on_change, self._plan, self._start, note
        self.restarter = Restarter(f"frontend-{number}", _SILENCE_SECONDS, *steps, survivor)

    @property
    def url(self) -> str:
        host = self._config.frontend.host
        host = self._address or _LOOPBACK_OF_WILDCARD.get(host, host)
        scheme = "https" if self._config.frontend.ssl_certfile else "http"
        return f"{scheme}://{network.join_address(host, self.port)}"

    def tell(self) -> None:
        if self._actor in self.restarter.actors:
            sent = asyncio.ensure_future(self._send_states(self._actor))
            # If the actor has died, its restarter finds out by itself.
            sent.add_done_callback(lambda done: done.cancelled() or done.exception())

    async def sync(self) -> dict[ServedModel, StartupError] | None:
        """Give it the models and adapters. Returns what it refused, or None if it is gone."""
        async with self._one_sync:
            with suppress(RayActorError):
                if (actor := self._actor) in self.restarter.actors:
                    return await self._sync(actor, self._opened)
        return None

    async def drain_model(self, model: ServedModel, seconds: float) -> None:
        await self.restarter.ask("drain_model", model.number, seconds, takes=seconds)

    async def drain(self) -> None:
        seconds = self._config.drain_timeout
        await self.restarter.ask("drain", seconds, takes=seconds)

    def _plan(self) -> ActorPlan:
        if labels := self._config.frontend_labels:
            # Every node has one of each such resource, and Ray's autoscaler knows that.
            port = f"{ray._raylet.IMPLICIT_RESOURCE_PREFIX}port-{self._config.frontend.port}"
            options = {"label_selector": dict(labels), "resources": {port: 1}}
            wants = ", ".join(f"the label {key}={value}" for key, value in labels.items())
            return ActorPlan([(FrontendActor, options)], f"{wants} and no frontend yet")
        nodes = self._eligible_nodes()
        if self._node not in nodes:
            self._choose_place(nodes)
        strategy = NodeAffinitySchedulingStrategy(self._node, soft=False)
        return ActorPlan([(FrontendActor, {"scheduling_strategy": strategy})], "room")

    def _eligible_nodes(self) -> list[str]:
        """Ours comes first. It is the only one where --host names a single address."""
        here = ray.get_runtime_context().get_node_id()
        if self._config.frontend.host not in _LOOPBACK_OF_WILDCARD:
            return [here]
        unfit = runtime.leaving_nodes() | {here}
        nodes = sorted(ray.nodes(), key=lambda node: node["NodeManagerAddress"])
        return [here, *(n["NodeID"] for n in nodes if n["Alive"] and n["NodeID"] not in unfit)]

    def _choose_place(self, nodes: Sequence[str]) -> None:
        """The node with the fewest frontends, and there the first free port from --port on."""
        hosts = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
        others = [each for each in self._siblings if each is not self and each._node in hosts]
        crowd = Counter(hosts[each._node] for each in others)
        self._node = min(nodes, key=lambda node: crowd[hosts[node]])
        taken = {each.port for each in others if hosts[each._node] == hosts[self._node]}
        first = self._config.frontend.port
        self.port = first and next(port for port in itertools.count(first) if port not in taken)

    async def _start(self) -> str:
        config, (actor,), (place,) = self._config, self.restarter.actors, self.restarter.placements
        is_here = place.node_id == ray.get_runtime_context().get_node_id()
        self._address = "" if is_here else place.address
        held: dict[int, list[str]] = {}
        if self.restarter.is_adopted:
            held = await actor.rejoin.remote(self._supervisor)
        else:
            settings = replace(config.frontend, port=self.port)
            await actor.prepare.remote(settings, self._supervisor, self._on_demand)
        self._actor, self._opened, self._held = actor, {}, held
        for model, fault in (await self.sync() or {}).items():
            if model.is_serving:
                raise fault
        if not self.restarter.is_adopted:
            self.port = await actor.listen.remote()
        return self.url

    def _send_states(self, actor: Any) -> Awaitable[None]:
        states = [model.state() for model in self._models]
        return actor.set_states.remote(next(self._versions), states, self.is_restoring)

    async def _sync(
        self, actor: Any, opened: dict[ServedModel, dict[str, AdapterFiles]]
    ) -> dict[ServedModel, StartupError]:
        faults = {}
        for model in [each for each in self._models if not each.is_retiring]:
            try:
                if model not in opened:
                    model.task = await _asking(actor.open_model.remote(model.number, model.config))
                    opened[model] = dict.fromkeys(self._held.pop(model.number, ()), _UNKNOWN)
                await _sync_adapters(actor, model, opened[model])
            except StartupError as error:
                faults[model] = error
        gone = [model for model in opened if model not in self._models]
        await self._send_states(actor)
        for model in gone:
            del opened[model]
            await actor.close_model.remote(model.number)
        while self._held:
            await actor.close_model.remote(self._held.popitem()[0])
        return faults


async def _sync_adapters(actor: Any, model: ServedModel, given: dict[str, AdapterFiles]) -> None:
    for name in given.keys() - model.adapters.keys():
        await actor.drop_adapter.remote(model.number, name)
        del given[name]
    for name, files in list(model.adapters.items()):
        if given.get(name) is not files:
            call = actor.put_adapter.remote(model.number, name, files.config, files.weights)
            await _asking(call, f"the adapter {name!r}: ")
            given[name] = files


async def _asking(call: Awaitable[Any], lead: str = "") -> Any:
    try:
        return await call
    except RayTaskError as error:
        raise StartupError(lead + describe(error)) from None
