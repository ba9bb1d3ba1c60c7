"""The backend that a frontend submits requests to."""

import asyncio
import time
from collections.abc import Mapping, Sequence

from dynamo_mm.config.router import RouterConfig
from dynamo_mm.errors import RequestError
from dynamo_mm.protocol.fairness import Ledger, Standing
from dynamo_mm.protocol.link import HEARTBEAT_SECONDS, Link
from dynamo_mm.protocol.request import AssetSource, Inspection, Prompt, Sampling
from dynamo_mm.protocol.status import Member, WorkerStatus
from dynamo_mm.router.attempt import Continuation
from dynamo_mm.router.connections import Connect, WorkerConnections
from dynamo_mm.router.policy import Policy
from dynamo_mm.router.request import RoutedRequest


class Router:
    """Make it, and call it, on one event loop."""

    def __init__(self, config: RouterConfig, connect: Connect = Link.connect) -> None:
        self._config = config
        self._connections = WorkerConnections(self._place_requests, connect)
        self._policy = Policy(config.router_mode, self._connections.index)
        self._requests: dict[RoutedRequest, None] = {}  # oldest first
        self._watching = asyncio.create_task(self._watch())

    @property
    def ready(self) -> bool:
        return bool(self._connections.serving) and all(self._connections.serving.values())

    @property
    def max_seq_len(self) -> int:
        if not self._connections.max_seq_len:
            raise RequestError("The workers are still starting.", 503)
        return self._connections.max_seq_len

    @property
    def towers_on_gpu(self) -> bool:
        return self._connections.towers_on_gpu

    def set_members(self, members: Sequence[Member]) -> None:
        self._connections.set_members(members)

    def workers(self) -> list[WorkerStatus]:
        return self._connections.statuses()

    def submit(
        self,
        prompt: Prompt,
        assets: Mapping[bytes, AssetSource],
        choices: Sequence[Sampling],
        written: Sequence[int] = (),
        inspection: Inspection | None = None,
    ) -> RoutedRequest:
        if len(self._requests) >= self._config.max_requests:
            reason = f"The server is full, with {len(self._requests)} requests. Try again shortly."
            if (victim := self._to_shed(prompt.standing)) is None:
                raise RequestError(reason, 429)
            victim.fail(RequestError(reason, 429))
        begun = [Continuation(index, each, list(written)) for index, each in enumerate(choices)]
        parts = self._config, self._connections, self._policy
        request = RoutedRequest(prompt, inspection, assets, begun, *parts, self._forget)
        self._requests[request] = None
        request.place()
        return request

    async def close(self) -> None:
        self._watching.cancel()
        for request in list(self._requests):
            request.fail(RequestError("The model has stopped.", 503))
        await self._connections.close()

    def _to_shed(self, own: Standing) -> RoutedRequest | None:
        """The newest that still waits, of a party that has more than its share of the places."""
        places = Ledger.counting(self._requests)
        fair = places.used(own, 1)
        others = (r for r in self._requests if r.standing.party != own.party and not r.has_begun)
        over = [request for request in others if places.used(request.standing, -1) >= fair]
        return places.last(over) if over else None

    def _forget(self, request: RoutedRequest) -> None:
        self._requests.pop(request, None)

    def _place_requests(self) -> None:
        for request in list(self._requests):
            request.place()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            self._connections.beat(self._config.worker_silence_timeout)
            now = time.monotonic()
            for request in list(self._requests):
                request.check_deadline(now)
