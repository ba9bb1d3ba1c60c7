"""Keeps one frontend on its node and port, and passes on its clients' resizes."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from dynamo_mm.cluster.ray import network, runtime
from dynamo_mm.cluster.restarter import ActorPlan, Restarter
from dynamo_mm.config.deployment import DeploymentConfig
from dynamo_mm.errors import RequestError
from dynamo_mm.protocol.status import Member
from dynamo_mm.server.actor import FrontendActor

# Decoding large media can keep a frontend busy, and replacing it drops its clients.
_SILENCE_SECONDS = 60.0
_ANSWER_SECONDS = 5.0
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class ManagedFrontend:
    def __init__(
        self,
        config: DeploymentConfig,
        number: int,
        siblings: Sequence["ManagedFrontend"],
        on_change: Callable[[], None],
        resize: Callable[[Mapping[str, int]], Awaitable[None]],
    ) -> None:
        self.port = config.frontend.port
        self.task = ""  # of the model, once it has started
        self._node: str | None = None
        self._address = ""  # where its node is not ours
        self._siblings = siblings
        self._config = config
        self._resize = resize
        self._relaying: asyncio.Task[None] | None = None
        name = f"frontend-{number}"
        self.restarter = Restarter(name, _SILENCE_SECONDS, on_change, self._plan, self._start)

    @property
    def url(self) -> str:
        host = self._config.frontend.host
        host = self._address or _LOOPBACK_OF_WILDCARD.get(host, host)
        scheme = "https" if self._config.frontend.ssl_certfile else "http"
        return f"{scheme}://{network.join_address(host, self.port)}"

    @property
    def _ready_actors(self) -> list[Any]:
        return self.restarter.actors if self.restarter.state == "ready" else []

    def tell(self, version: int, members: Sequence[Member]) -> None:
        others = [a for each in self._siblings if each is not self for a in each._ready_actors]
        for actor in self._ready_actors:
            sent = asyncio.ensure_future(actor.set_members.remote(version, members, others))
            # If the actor has died, its restarter finds out by itself.
            sent.add_done_callback(lambda done: done.cancelled() or done.exception())

    async def reachable_workers(self) -> int:
        return await self.restarter.ask("probe", timeout=_ANSWER_SECONDS) or 0

    async def latency_totals(self) -> Mapping[str, float]:
        return await self.restarter.ask("latency_totals", timeout=_ANSWER_SECONDS) or {}

    async def drain(self) -> None:
        seconds = self._config.drain_timeout
        await self.restarter.ask("drain", seconds, timeout=seconds + _ANSWER_SECONDS)

    async def stop(self) -> None:
        if self._relaying:
            self._relaying.cancel()
        await self.restarter.stop()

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
        frontend = replace(config.frontend, port=self.port)
        self.port = await actor.start.remote(
            config.model, config.revision, config.task, frontend, config.router
        )
        self.task = await actor.task.remote()
        self._relaying = asyncio.create_task(self._relay_resizes(actor))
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
