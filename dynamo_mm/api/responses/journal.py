"""The responses of a server, kept by its supervisor so that every frontend has the same.

A background response's client gets only events that are written here. So whichever frontend takes
it over goes on from exactly what clients may have seen.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dynamo_mm.api.http.wording import each_joined
from dynamo_mm.api.responses.growing import GrowingResponse
from dynamo_mm.api.responses.shelf import Record, Shelf, record_of
from dynamo_mm.config.frontend import MB, FrontendConfig
from dynamo_mm.errors import RequestError
from dynamo_mm.protocol.fairness import Standing
from dynamo_mm.protocol.request import Token

LEASE_SECONDS = 5.0
READ_SECONDS = 10.0
_MOST_VAIN_MOVES = 5
_EVENTS_AT_ONCE = 4096


class Progress(NamedTuple):
    turn: int  # how often the response had been taken over when this writer got it
    tokens: Sequence[Token]
    events: Sequence[str]
    usage: Mapping[str, Any]  # up to these events
    ending: tuple[bytes, Mapping[str, bytes]] | str | None  # its reply and output, or a fault


class Orphan(NamedTuple):
    id: str
    turn: int
    recipe: bytes
    items: Sequence[bytes]
    tokens: Sequence[Token]


@dataclass
class _Running:
    standing: Standing
    recipe: bytes  # what a frontend needs to go on, beside the items
    items: Sequence[bytes]
    reply: bytes
    events: list[str]
    usage: Mapping[str, Any]
    size: int
    tokens: list[Token] = field(default_factory=list)
    turn: int = 0
    vain_moves: int = 0
    cutting: asyncio.Task[None] | None = None  # set once no more may be written
    renewed: float = field(default_factory=time.monotonic)
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def wake_readers(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()


class Journal:
    def __init__(self, config: FrontendConfig) -> None:
        self.shelf = Shelf(int(config.response_store_mb * MB), config.response_store_seconds)
        self.running: dict[str, _Running] = {}

    async def put(self, standing: Standing, record: Record) -> None:
        self.shelf.put(standing, record)

    async def begin(
        self, standing: Standing, recipe: bytes, opening: Record, usage: Mapping[str, Any]
    ) -> None:
        size = len(recipe) + opening.own_bytes + sum(map(len, opening.input))
        running = self.running.values()
        own = sum(each.size for each in running if each.standing.tenant == standing.tenant)
        free = self.shelf.capacity - sum(each.size for each in running)
        # No tenant takes more for its weight than it leaves, but for its first.
        if size > free or (own and (own + size) / standing.weight > free - size):
            reason = "Running background responses fill their room (--response-store-mb)."
            raise RequestError(reason, 429)
        events = list(opening.events)
        self.running[opening.id] = _Running(
            standing, recipe, opening.input, opening.reply, events, usage, size
        )

    async def exchange(
        self, updates: Mapping[str, Progress], adopts: bool
    ) -> tuple[list[str], list[Orphan]]:
        """Returns those that the frontend must drop, and those that it must take over."""
        now, lost, orphans = time.monotonic(), [], []
        for key, update in updates.items():
            if (entry := self.running.get(key)) and entry.turn == update.turn and not entry.cutting:
                entry.renewed = now
                self._write(key, entry, update)
            else:
                lost.append(key)
        for key, entry in list(self.running.items()) if adopts else ():
            if now - entry.renewed < LEASE_SECONDS or entry.cutting:
                continue
            entry.turn, entry.renewed = entry.turn + 1, now
            entry.vain_moves += 1
            if entry.vain_moves > _MOST_VAIN_MOVES:
                self._cut_short(key, f"Its frontend was lost {entry.vain_moves} times in a row.")
            else:
                orphans.append(
                    Orphan(key, entry.turn, entry.recipe, entry.items, list(entry.tokens))
                )
        return lost, orphans

    async def read(self, tenant: str, key: str, first: int) -> tuple[Sequence[str], bool] | None:
        """The events from `first` on, and whether they are the last. It waits a while for some."""
        if (entry := self._own(tenant, key)) and len(entry.events) <= first:
            with suppress(TimeoutError):
                await asyncio.wait_for(entry.changed.wait(), READ_SECONDS)
        events = entry.events if entry else self.shelf.answer("events", tenant, [key]).get(key)
        if not events:
            return None
        end = first + _EVENTS_AT_ONCE
        return events[first:end], key not in self.running and end >= len(events)

    async def cancel(self, tenant: str, key: str) -> bytes | None:
        """Returns the reply. One that has ended stays as it is."""
        if self._own(tenant, key):
            await asyncio.shield(self._cut_short(key))
        is_background = self.shelf.answer("events", tenant, [key]).get(key)
        return self.shelf.answer("reply", tenant, [key])[key] if is_background else None

    async def answer(self, question: str, tenant: str, ids: Sequence[str]) -> dict[str, Any]:
        """As `Shelf.answer`."""
        running = {key: entry for key in ids if (entry := self._own(tenant, key))}
        for key in running:
            if question == "items":
                reason = f"The response {key} is still in progress."
                raise RequestError(reason, 409, param="previous_response_id")
            if question == "delete":
                await self.cancel(tenant, key)
        replies = {key: entry.reply for key, entry in running.items() if question == "reply"}
        return replies | self.shelf.answer(question, tenant, ids)

    def _own(self, tenant: str, key: str) -> _Running | None:
        entry = self.running.get(key)
        return entry if entry and entry.standing.tenant == tenant else None

    def _write(self, key: str, entry: _Running, update: Progress) -> None:
        if update.tokens:
            entry.tokens += update.tokens
            entry.events += update.events
            entry.usage, entry.vain_moves = update.usage, 0
            entry.wake_readers()
        if isinstance(update.ending, str):
            self._cut_short(key, update.ending)
        elif update.ending:
            self._end(key, *update.ending)

    def _cut_short(self, key: str, fault: str | None = None) -> asyncio.Task[None]:
        """Ends it with what clients may have seen. That needs no frontend, as it may have none."""
        entry = self.running[key]

        async def cut() -> None:
            response = await asyncio.to_thread(GrowingResponse.after, entry.events)
            if fault is None:
                response.end("cancelled", usage=entry.usage)
            else:
                response.fail(RequestError(fault), entry.usage)
            record = await record_of(response.fields, entry.items)
            entry.events += await each_joined(response.take_events())
            self._end(key, record.reply, record.output)

        entry.cutting = entry.cutting or asyncio.create_task(cut())
        return entry.cutting

    def _end(self, key: str, reply: bytes, output: Mapping[str, bytes]) -> None:
        entry = self.running.pop(key)
        self.shelf.put(entry.standing, Record(key, reply, entry.items, output, entry.events))
        entry.wake_readers()
