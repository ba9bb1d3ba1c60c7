"""The responses of a server, kept by its supervisor so that every frontend has the same.

A background response's client gets only events that are committed here. So whichever frontend
takes it over, also after a restart, goes on from exactly what clients may have seen.
"""

import asyncio
import json
import math
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from dynamo_mm.api.http.wording import each_joined, json_text
from dynamo_mm.api.responses import shelf
from dynamo_mm.api.responses.growing import GrowingResponse
from dynamo_mm.api.responses.shelf import Record, record_of
from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.errors import RequestError
from dynamo_mm.protocol.fairness import Standing
from dynamo_mm.protocol.request import Token
from dynamo_mm.state.store import RESPONSE, Store
from dynamo_mm.state.transaction import Transaction

LEASE_SECONDS = 5.0
READ_SECONDS = 10.0
_MOST_VAIN_MOVES = 5
_RUNS_AT_ONCE = 256
# Until it ends, a background response is an entry of this kind, which is never trimmed.
_RUNNING = "running"


class Progress(NamedTuple):
    turn: int  # it changes when the response is taken over
    tokens: Sequence[Token]
    events: Sequence[str]
    usage: Mapping[str, Any]  # up to these events
    ending: tuple[bytes, Mapping[str, bytes]] | str | None  # its reply and output, or a fault


class Orphan(NamedTuple):
    id: str
    turn: int
    recipe: bytes  # what a frontend needs to go on, beside the items
    items: Sequence[bytes]
    tokens: Sequence[Token]


@dataclass
class _Running:
    standing: Standing
    turn: int
    renewed: float
    vain_moves: int = 0
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def wake_readers(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()


class Journal:
    """Only leases are in memory. The store says whether a response still runs."""

    def __init__(self, config: FrontendConfig, store: Store) -> None:
        self._config, self._store = config, store
        query = "SELECT id, tenant, weight FROM entries JOIN shares USING (kind, tenant)"
        rows = store.run_now(lambda db: [*db.execute(f"{query} WHERE kind = ?", _RUNNING)])
        # No frontend that has outlived the last supervisor has this turn.
        self.running = {
            name.partition("/")[2]: _Running(Standing(*owner), time.time_ns(), -math.inf)
            for name, *owner in rows
        }

    async def put(self, standing: Standing, record: Record) -> None:
        def put(db: Transaction) -> None:
            db.add(record.id, RESPONSE, standing, self._config.response_store_seconds)
            shelf.write_record(db, record.id, record)
            db.trim(RESPONSE)

        await self._store.run(put)

    async def begin(
        self, standing: Standing, recipe: bytes, opening: Record, usage: Mapping[str, Any]
    ) -> None:
        def begin(db: Transaction) -> None:
            size = len(recipe) + len(opening.reply) + sum(map(len, opening.input))
            held = dict(db.execute("SELECT tenant, bytes FROM shares WHERE kind = ?", _RUNNING))
            own, free = held.get(standing.tenant), self._config.response_room - sum(held.values())
            # No tenant takes more for its weight than it leaves, but for its first.
            if size > free or (own and (own + size) / standing.weight > free - size):
                reason = "Running background responses fill their room (--response-store-mb)."
                raise RequestError(reason, 429)
            db.add(name := _while_running(opening.id), _RUNNING, standing)
            db.attach(name, "recipe", recipe)
            shelf.write_record(db, name, opening)
            _add_tokens(db, name, (), usage)

        # It is listed at once, for a cancellation that follows it closely.
        entry = self.running[opening.id] = _Running(standing, 0, math.inf)
        try:
            await self._store.run(begin)
        except Exception:
            self.running.pop(opening.id, None)
            raise
        entry.renewed = time.monotonic()

    async def exchange(
        self, updates: Mapping[str, Progress], adopts: bool
    ) -> tuple[list[str], list[Orphan]]:
        """Returns those that the frontend must drop, and those that it must take over."""
        now, taken = time.monotonic(), {}
        for key, update in updates.items():
            if (entry := self.running.get(key)) and entry.turn == update.turn:
                entry.renewed, taken[key] = now, update
                entry.vain_moves *= not update.tokens
        orphans = {}
        for key, entry in self.running.items() if adopts else ():
            if now - entry.renewed < LEASE_SECONDS:
                continue
            entry.turn, entry.renewed = entry.turn + 1, now
            entry.vain_moves += 1
            if entry.vain_moves > _MOST_VAIN_MOVES:
                fault = f"Its frontend was lost {entry.vain_moves} times in a row."
                taken[key] = Progress(entry.turn, (), (), {}, fault)
            else:
                orphans[key] = entry.turn
        await self._write({k: each for k, each in taken.items() if each.tokens or each.ending})
        found = await self._store.run(partial(_read_orphans, orphans)) if orphans else []
        return [key for key in updates if key not in taken], found

    async def read(self, tenant: str, key: str, first: int) -> tuple[Sequence[str], bool] | None:
        """The events from `first` on, and whether they are the last. It waits a while for some."""

        def read(db: Transaction) -> tuple[Sequence[str], bool] | None:
            if db.has(tenant, _RUNNING, name := _while_running(key)):
                return shelf.read_events(db, name, first, _RUNS_AT_ONCE), False
            if not (count := db.has(tenant, RESPONSE, key) and shelf.count_events(db, key)):
                return None
            events = shelf.read_events(db, key, first, _RUNS_AT_ONCE)
            return events, first + len(events) >= count

        changed = self.running[key].changed if key in self.running else None
        found = await self._store.run(read)
        if changed and found == ([], False):
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), READ_SECONDS)
            found = await self._store.run(read)
        return found

    async def cancel(self, tenant: str, key: str) -> bytes | None:
        """Returns the reply. One that has ended stays as it is."""

        def reply(db: Transaction) -> bytes | None:
            is_background = db.has(tenant, RESPONSE, key) and shelf.count_events(db, key)
            return db.read(key, "reply") if is_background else None

        if (entry := self.running.get(key)) and entry.standing.tenant == tenant:
            await self._write({key: None})
        return await self._store.run(reply)

    async def answer(self, question: str, tenant: str, ids: Sequence[str]) -> dict[str, Any]:
        """As `shelf.look_up`, for the ids that are stored."""

        def answer(db: Transaction, key: str) -> Any:
            if question not in ("reply", "items") or not db.has(
                tenant, _RUNNING, name := _while_running(key)
            ):
                return shelf.look_up(db, question, tenant, key)
            if question == "items":
                reason = f"The response {key} is still in progress."
                raise RequestError(reason, 409, param="previous_response_id")
            return db.read(name, "reply")

        for key in self.running.keys() & ids if question == "delete" else ():
            await self.cancel(tenant, key)
        return await self._store.run(lambda db: {k: found for k in ids if (found := answer(db, k))})

    async def _write(self, updates: Mapping[str, Progress | None]) -> None:
        """None cancels."""
        entries = {key: self.running[key] for key in updates}

        def write(db: Transaction) -> None:
            for key, update in updates.items():
                standing = entries[key].standing
                if not db.has(standing.tenant, _RUNNING, name := _while_running(key)):
                    continue
                if update and update.tokens:
                    shelf.append_events(db, name, update.events)
                    _add_tokens(db, name, update.tokens, update.usage)
                if update and isinstance(update.ending, tuple):
                    self._end(db, standing, Record(key, update.ending[0], (), update.ending[1]))
                elif update is None or isinstance(update.ending, str):
                    cutting = _cut_short(db, name, update and str(update.ending))
                    self._end(db, standing, asyncio.run(cutting))

        if updates:
            await self._store.run(write)
        for key, update in updates.items():
            if update is None or update.ending:
                self.running.pop(key, None)
            entries[key].wake_readers()

    def _end(self, db: Transaction, standing: Standing, last: Record) -> None:
        key, earlier = last.id, _while_running(last.id)
        db.add(key, RESPONSE, standing, self._config.response_store_seconds, is_owed=True)
        for name in db.names(earlier, "input/") + db.names(earlier, "events/"):
            db.share(key, name, earlier, name)
        shelf.write_record(db, key, last)
        db.remove(earlier)
        db.trim(RESPONSE)


def _while_running(key: str) -> str:
    return f"{_RUNNING}/{key}"


def _add_tokens(
    db: Transaction, name: str, tokens: Sequence[Token], usage: Mapping[str, Any]
) -> None:
    content = "".join(json_text({"tokens": map(asdict, tokens), "usage": usage}))
    db.attach(name, f"tokens/{uuid.uuid4().hex[:16]}", content.encode())


def _read_orphans(turns: Mapping[str, int], db: Transaction) -> list[Orphan]:
    orphans = []
    for key, turn in turns.items():
        if db.part(name := _while_running(key), "recipe"):
            tokens = [
                Token(**each | {"top_logprobs": tuple(map(tuple, each["top_logprobs"]))})
                for run in shelf.read_all(db, name, "tokens/")
                for each in json.loads(run)["tokens"]
            ]
            items = shelf.read_all(db, name, "input/")
            orphans.append(Orphan(key, turn, db.read(name, "recipe"), items, tokens))
    return orphans


async def _cut_short(db: Transaction, name: str, fault: str | None) -> Record:
    """Ends it with what clients may have seen. That needs no frontend, as it may have none."""
    response = GrowingResponse.after(shelf.read_events(db, name))
    usage = json.loads(db.read(name, db.names(name, "tokens/")[-1]))["usage"]
    if fault is None:
        response.end("cancelled", usage=usage)
    else:
        response.fail(RequestError(fault), usage)
    record = await record_of(response.fields, ())
    return replace(record, events=await each_joined(response.take_events()))
