"""Drives a request to its end, moving it to other workers when one fails."""

import asyncio
import contextvars
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence

from dynamo_mm.config.router import RouterConfig
from dynamo_mm.errors import RequestError
from dynamo_mm.logs import REQUEST_ID, about
from dynamo_mm.protocol.blocks import BlockHashes
from dynamo_mm.protocol.request import (
    AssetSource,
    Findings,
    Inspection,
    Pool,
    Prompt,
    Token,
    needs_tower,
)
from dynamo_mm.router.asset_relay import AssetRelay
from dynamo_mm.router.attempt import Attempt, Continuation, Itinerary
from dynamo_mm.router.connections import WorkerConnections
from dynamo_mm.router.interface import Move, QueueTimeoutError, Trace
from dynamo_mm.router.peer import Peer
from dynamo_mm.router.policy import Demand, Pick, Policy

logger = logging.getLogger(__name__)


class RoutedRequest:
    def __init__(
        self,
        prompt: Prompt,
        inspection: Inspection | None,
        assets: Mapping[bytes, AssetSource],
        choices: Sequence[Continuation],
        config: RouterConfig,
        connections: WorkerConnections,
        policy: Policy,
        on_close: Callable[["RoutedRequest"], None],
    ) -> None:
        self.trace = Trace()
        self.findings: Findings | None = None
        self.standing = prompt.standing
        self._context = contextvars.copy_context()
        self._log_id = REQUEST_ID.get()
        self._id = f"{self._log_id}/{secrets.token_hex(8)}"  # one client's request may be several
        self._prompt = prompt
        self._inspection = inspection  # until its findings come
        self._assets = assets
        self._config = config
        self._connections = connections
        self._policy = policy
        self._on_close = on_close
        self._unfinished = {choice.index: choice for choice in choices}
        self._attempt: Attempt | None = None
        self._arrived: list[tuple[int, Token]] = []
        self._error: RequestError | None = None
        self._changed = asyncio.Event()
        self._submitted_at = self._progress_at = time.monotonic()

    async def __aiter__(self) -> AsyncIterator[list[tuple[int, Token]]]:
        while True:
            if self._arrived:
                arrived, self._arrived = self._arrived, []
                yield arrived
            elif self._error:
                raise self._error
            elif not (self._unfinished or self._inspection):
                return
            else:
                self._changed.clear()
                await self._changed.wait()

    def stop(self, choice: int, *, cancel: bool = True) -> None:
        if (stopped := self._unfinished.pop(choice, None)) and self._attempt:
            self._attempt.stop(stopped, cancel=cancel)
        if not self._unfinished:
            self.close()

    def close(self) -> None:
        self._unfinished.clear()
        self._inspection = None
        self._assets = {}  # a request of many inputs keeps each one's generation to its end
        self._give_up_attempt()
        self._changed.set()
        self._on_close(self)

    def place(self) -> None:
        """Start whatever waits for a worker, if there now is one."""
        if self._attempt:
            self._attempt.relay.place()
        elif (self._unfinished or self._inspection) and (route := self._route()):
            relay = AssetRelay(
                self._id,
                self._prompt,
                self._assets,
                self._connections,
                self._policy,
                self._on_fault,
                self._context,
            )
            choices = list(self._unfinished.values())
            listeners = self._on_token, self._on_findings, self._on_fault
            asked = self._id, self._prompt, self._inspection, choices
            self._attempt = Attempt(*asked, route, relay, self.trace, *listeners)

    def check_deadline(self, now: float) -> None:
        advanced_at = self._attempt.relay.advanced_at if self._attempt else 0.0
        waited = now - max(self._progress_at, advanced_at)
        if self._attempt is None or self._attempt.relay.unplaced:
            if waited > self._config.worker_wait_timeout:
                self.fail(RequestError(f"No worker became ready in {waited:.0f} s.", 503))
        elif waited > self._config.queue_timeout:
            self.fail(QueueTimeoutError(f"The request waited {waited:.0f} s for its turn.", 503))

    @property
    def has_begun(self) -> bool:
        return self.trace.decode_worker_id is not None

    def _route(self) -> Itinerary | None:
        serving, config = self._connections.serving, self._config
        stage = "decode" if self._unfinished else "prefill"
        role = stage if "decode" in serving else "aggregated"
        if not (peers := serving.get(role)):
            return None
        output = next((choice.output for choice in self._unfinished.values()), [])
        tokens, engine = self._prompt.length + len(output), peers[0].engine
        # An inspection makes no use of the cache, but for the tokens before a pooled span.
        asked = self._inspection
        reuses = engine.shares_blocks and (not asked or (isinstance(asked, Pool) and asked.start))
        distinct = {tile.key: tile for item in self._prompt.items for tile in item.tiles}
        tiles = [tile for key, tile in distinct.items() if needs_tower(self._assets[key])]
        hashes = BlockHashes(self._prompt, engine.block_size).extend(output) if reuses else []
        demand = Demand(tokens, hashes, tiles, self._prompt.adapter)
        keys = [*demand.block_hashes, *(tile.key for tile in demand.tiles)]
        keys += filter(None, [demand.adapter])
        decode = self._pick(role, peers, demand)
        if role != "decode" or (
            config.disaggregation_strategy == "decode_first"
            and decode.uncached_tokens <= config.max_local_prefill_tokens
            and not decode.uncached_rows
        ):
            return Itinerary(decode, None, demand, keys)
        if not (peers := serving.get("prefill")):
            return None
        return Itinerary(decode, self._pick("prefill", peers, demand), demand, keys)

    def _pick(self, role: str, peers: Sequence[Peer], demand: Demand) -> Pick:
        """A decode worker borrows nothing: a prefill worker would pass it on anyway."""
        transport, lenders = peers[0].engine.lends_by, []
        if transport and role != "decode":
            serving = self._connections.serving
            roles = (own for name, own in serving.items() if name != "encode")
            lenders = [peer for own in roles for peer in own if peer.engine.lends_by == transport]
        pick = self._policy.for_prompt(role, peers, demand, lenders)
        return pick if pick.peer.engine.lends_by == transport else pick._replace(lender=None)

    def _on_token(self, choice: Continuation, token: Token) -> None:
        if self.trace.decode_worker_id is None and self._attempt:
            self._attempt.describe(self._submitted_at)
        self._progress_at = time.monotonic()
        if self.trace.moves and self._attempt and not self.trace.moves[-1].worker_id:
            self.trace.moves[-1].arrive(self._attempt.decode_worker_id)
        choice.output.append(token.token_id)
        self._arrived.append((choice.index, token))
        self._changed.set()
        if token.finish_reason:
            self.stop(choice.index, cancel=False)

    def _on_findings(self, findings: Findings) -> None:
        self.findings, self._inspection = findings, None
        if not self._unfinished and self._attempt:
            self._attempt.describe(self._submitted_at)
            self.close()

    def _on_fault(self, error: RequestError) -> None:
        limit = self._config.migration_limit
        if error.status != 503:
            self.fail(error)
        elif self.trace.migrations >= limit:
            self.fail(RequestError(f"{error} The request has been moved {limit} times.", 503))
        else:
            logger.info("The request moves: %s", error, extra=about(self._log_id))
            self.trace.moves.append(Move(str(error), time.perf_counter()))
            self._progress_at = time.monotonic()
            self._give_up_attempt()
            self.place()

    def fail(self, error: RequestError) -> None:
        self._error = error
        self.close()

    def _give_up_attempt(self) -> None:
        attempt, self._attempt = self._attempt, None
        if attempt:
            attempt.close()
