"""The memory that a frontend's requests hold together, in bodies and in decoded media."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from dynamo_mm.errors import RequestError
from dynamo_mm.protocol.fairness import Ledger, Standing

_WAIT_SECONDS = 600
# Large needs leave a quarter free. Small ones pass them within it, so neither kind starves.
_LARGE, _LARGE_FILL = 1 / 16, 3 / 4


@dataclass(eq=False)
class _Need:
    claim: "Claim"
    standing: Standing
    size: int
    granted: asyncio.Future[None]


@dataclass(eq=False)
class MemoryBudget:
    """Used from one event loop. One request may go beyond it, where otherwise none could go on."""

    capacity: int
    used: int = 0
    _needs: list[_Need] = field(default_factory=list)
    _holders: set["Claim"] = field(default_factory=set)
    _ledger: Ledger = field(default_factory=Ledger)

    async def take(self, claim: "Claim", size: int) -> None:
        need = _Need(claim, claim.standing, size, asyncio.get_running_loop().create_future())
        self._needs.append(need)
        self._grant()
        try:
            async with asyncio.timeout(_WAIT_SECONDS):
                await need.granted
        except TimeoutError:
            reason = f"Other requests held the memory for {_WAIT_SECONDS} s (--request-memory-mb)."
            raise RequestError(reason, 429) from None
        finally:
            if need in self._needs:
                self._needs.remove(need)
                self._grant()

    def change(self, claim: "Claim", size: int) -> None:
        self._count(claim, size)
        self._grant()

    def _count(self, claim: "Claim", size: int) -> None:
        claim.held += size
        self.used += size
        self._ledger.charge(claim.standing, size)
        (self._holders.add if claim.held else self._holders.discard)(claim)

    def _grant(self) -> None:
        while self._needs and (need := self._next()):
            self._needs.remove(need)
            self._count(need.claim, need.size)
            need.granted.set_result(None)

    def _next(self) -> _Need | None:
        needs = [need for need in self._needs if not need.granted.done()]
        # Those that hold some go first, since finishing them frees it.
        needs = self._ledger.order(sorted(needs, key=lambda need: not need.claim.held))
        room, is_passing = float(self.capacity - self.used), False
        for need in needs:
            if need.size <= self.capacity * _LARGE:
                if need.size <= room:
                    return need
            elif not is_passing:
                if self.used + min(need.size, self.capacity / 2) <= self.capacity * _LARGE_FILL:
                    return need
                small = sum(c.held for c in self._holders if c.held <= self.capacity * _LARGE)
                room, is_passing = min(room, self.capacity * (1 - _LARGE_FILL) - small), True
        waiting = {need.claim for need in needs if not need.claim.decoding}
        if needs and self._holders <= waiting:
            return max(needs, key=lambda need: need.claim.held)
        return None


class Claim:
    """One request's part. Its owner must call `release`."""

    def __init__(self, budget: MemoryBudget, standing: Standing) -> None:
        self.standing = standing
        self.held = self.decoding = 0
        self._budget = budget
        self._body = 0

    async def hold_body(self, size: int) -> None:
        """A slow upload, however large, leaves half of the budget to others."""
        if (size := min(size, self._budget.capacity // 2)) > self._body:
            await self._budget.take(self, size - self._body)
            self._body = size

    def drop_body(self) -> None:
        size, self._body = self._body, 0
        self._budget.change(self, -size)

    @asynccontextmanager
    async def room(self, size: int) -> AsyncIterator[None]:
        """For decoding, whose result's size is known only afterwards."""
        await self._budget.take(self, size)
        self.decoding += 1
        try:
            yield
        finally:
            self.decoding -= 1
            self._budget.change(self, -size)

    def hold_media(self, size: int) -> None:
        self._budget.change(self, size)

    def another(self) -> "Claim":
        """An empty one, for work that ends before its request."""
        return Claim(self._budget, self.standing)

    def copy(self) -> "Claim":
        """For work that outlives its request."""
        kept = self.another()
        kept.hold_media(self.held)
        return kept

    def release(self) -> None:
        self._body = 0
        self._budget.change(self, -self.held)
