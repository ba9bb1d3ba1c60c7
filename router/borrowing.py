"""Asks the worker that has a prompt's pages to lend them to the one that will compute it."""

import asyncio
from collections.abc import Callable

from dynamo_mm.protocol.messages import Failed, JobEvent, Lend, Offer
from dynamo_mm.router.peer import Peer, PeerJob
from dynamo_mm.router.policy import Demand

# A lender answers between two steps. After this wait the prompt goes ahead without it.
_PATIENCE_SECONDS = 2.0


class Borrowing:
    def __init__(
        self, lender: Peer, request_id: str, demand: Demand, then: Callable[[bytes], None]
    ) -> None:
        """`then` is called once, with the loan or with nothing, unless this is closed first."""
        self._then: Callable[[bytes], None] | None = then
        self._deadline = asyncio.get_running_loop().call_later(_PATIENCE_SECONDS, self._go_ahead)
        self._job = lender.open(self._on_event)
        # The last token is always computed, for its logits.
        hashes = demand.block_hashes[: (demand.tokens - 1) // lender.engine.block_size]
        tiles = tuple(tile.key for tile in demand.tiles)
        lender.send(Lend(self._job.id, request_id, tuple(hashes), tiles))

    def close(self) -> None:
        self._then = None
        self._deadline.cancel()
        self._job.peer.close(self._job)

    def _on_event(self, job: PeerJob, event: JobEvent) -> None:
        if isinstance(event, Offer | Failed):
            self._go_ahead(event.handoff if isinstance(event, Offer) else b"")

    def _go_ahead(self, loan: bytes = b"") -> None:
        then, self._then = self._then, None
        self._deadline.cancel()
        if not loan:
            self.close()
        if then:
            then(loan)
