"""Whom a request comes from."""

import json
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass

from dynamo_mm.protocol.fairness import Standing
from dynamo_mm.serving.allowance import Allowance


@dataclass(frozen=True)
class Caller:
    standing: Standing
    allowance: Allowance | None = None  # where a file of keys says who it is
    trace_headers: tuple[tuple[str, str], ...] = ()  # W3C's, of the trace that it continues

    @property
    def tenant(self) -> str:
        return self.standing.tenant

    @property
    def is_admin(self) -> bool:
        return self.allowance is not None and self.allowance.key.admin

    @property
    def is_limited(self) -> bool:
        return self.allowance is not None and self.allowance.key.models is not None

    def as_json(self) -> str:
        """For work that outlives its request. `Keys.recall` reads it."""
        own = self.allowance
        key = own and {"sha256": own.digest.hex(), **asdict(own.key)}
        trace = dict(self.trace_headers)
        return json.dumps({"standing": asdict(self.standing), "key": key, "trace": trace})

    def salt(self, asked: str | None = None) -> str:
        """Requests share cached work only if this is equal."""
        return json.dumps([self.tenant, asked or ""]) if self.tenant or asked else ""

    def may_see(self, tenant: str) -> bool:
        return self.allowance is None or self.is_admin or tenant == self.tenant

    def may_use(self, names: Collection[str]) -> bool:
        """`names` are those of one model."""
        allowed = self.allowance.key.models if self.allowance else None
        return allowed is None or any(name in allowed for name in names)

    async def admitted(self, *, leaves_half: bool = False) -> AbstractContextManager[None]:
        """Raises `OverLimitError`. Enter it with no pause."""
        if self.allowance:
            await self.allowance.admit(leaves_half=leaves_half)
        return self.running()

    def running(self) -> AbstractContextManager[None]:
        return self.allowance.running() if self.allowance else nullcontext()
