"""Finding and listing a tenant's files or batches, whose tables both have a `reply` in JSON."""

import json
import secrets
import time
from dataclasses import dataclass
from typing import Any, Self

from aiohttp import web

from dynamo_mm.errors import RequestError
from dynamo_mm.state.transaction import Transaction


@dataclass(frozen=True)
class PageChosen:
    limit: int
    after: str | None
    is_ascending: bool

    @classmethod
    def of(cls, request: web.Request, usual: int, most: int) -> Self:
        limit, after = request.query.get("limit", str(usual)), request.query.get("after")
        if not (limit.isascii() and limit.isdigit() and len(limit) < 9 and 0 < int(limit) <= most):
            raise RequestError(f"limit must be from 1 to {most}.", param="limit")
        if after and not after.isascii():
            raise RequestError("after must be an id from an earlier page.", param="after")
        if (order := request.query.get("order", "desc")) not in ("asc", "desc"):
            raise RequestError("order must be asc or desc.", param="order")
        return cls(int(limit), after or None, order == "asc")


@dataclass(frozen=True)
class Listing:
    kind: str
    table: str
    id_prefix: str

    def new_id(self) -> str:
        """Ids sort by age, so a list goes on after one that has since been deleted."""
        return f"{self.id_prefix}{time.time_ns():016x}{secrets.token_hex(8)}"

    def find(self, db: Transaction, tenant: str, key: str, param: str | None = None) -> Any:
        if not db.has(tenant, self.kind, key):
            reason = f"There is no {self.kind} {key[:80]!a}. It may be deleted or expired."
            raise RequestError(reason, 404, param=param)
        return self.read(db, key)

    def read(self, db: Transaction, key: str) -> Any:
        return json.loads(db.value(f"SELECT reply FROM {self.table} WHERE id = ?", key))

    def page(
        self, db: Transaction, tenant: str, chosen: PageChosen, purpose: str | None = None
    ) -> dict[str, Any]:
        beyond, order = (">", "ASC") if chosen.is_ascending else ("<", "DESC")
        rows = db.execute(
            f"SELECT reply FROM entries JOIN {self.table} USING (id) WHERE (kind, tenant) = (?, ?)"
            f" AND coalesce(expires_at > ?, 1) AND coalesce(id {beyond} ?, 1)"
            " AND (? IS NULL OR json_extract(reply, '$.purpose') = ?)"
            f" ORDER BY id {order} LIMIT ?",
            *(self.kind, tenant, time.time(), chosen.after, purpose, purpose, chosen.limit + 1),
        ).fetchall()
        data = [json.loads(reply) for (reply,) in rows[: chosen.limit]]
        first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
        ends = {"first_id": first, "last_id": last, "has_more": len(rows) > len(data)}
        return {"object": "list", "data": data, **ends}
