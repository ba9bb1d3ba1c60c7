"""Whom a request comes from."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from dynamo_mm.protocol.fairness import Standing
from dynamo_mm.server.access.allowance import Allowance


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

    def salt(self, asked: str | None = None) -> str:
        """Requests share cached work only if this is equal."""
        if self.allowance:
            return json.dumps([self.tenant, asked or ""])
        return self.tenant or asked or ""

    def may_use(self, names: Collection[str]) -> bool:
        """`names` are those of one model."""
        allowed = self.allowance.key.models if self.allowance else None
        return allowed is None or any(name in allowed for name in names)

    @contextmanager
    def admitted(self) -> Iterator[None]:
        """Raises `OverLimitError`."""
        if self.allowance:
            self.allowance.enter()
        try:
            yield
        finally:
            if self.allowance:
                self.allowance.leave()
