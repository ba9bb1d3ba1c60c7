"""Responses in the store. Each is an entry, whose parts are its reply, items and events.

Equal items are held once, so a conversation takes no more than its length.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dynamo_mm.api.http.wording import joined, json_text
from dynamo_mm.state.store import RESPONSE
from dynamo_mm.state.transaction import Transaction


@dataclass(frozen=True)
class Record:
    """Items and the reply are JSON."""

    id: str
    reply: bytes
    input: Sequence[bytes]  # with the earlier turns
    output: Mapping[str, bytes]  # by id
    events: Sequence[str] = ()  # of a background response


async def record_of(response: dict[str, Any], given: Sequence[bytes]) -> Record:
    output = {item["id"]: await joined(json_text(item)) for item in response["output"]}
    return Record(response["id"], await joined(json_text(response)), given, output)


def write_record(db: Transaction, key: str, record: Record) -> None:
    db.attach(key, "reply", record.reply)
    for place, item in enumerate(record.input):
        db.attach(key, f"input/{place}", item)
    for item_id, item in record.output.items():
        db.attach(key, f"output/{item_id}", item)
    append_events(db, key, record.events)


def read_all(db: Transaction, key: str, prefix: str) -> list[bytes]:
    return [db.read(key, name) for name in db.names(key, prefix)]


def count_events(db: Transaction, key: str) -> int:
    """Events come in runs, and each is named by the count at its end."""
    query = "SELECT max(name) FROM parts WHERE id = ? AND name > 'events/' AND name < 'events0'"
    return int((db.value(query, key) or "0").removeprefix("events/"))


def append_events(db: Transaction, key: str, events: Sequence[str]) -> None:
    if events:
        name = _events_name(count_events(db, key) + len(events))
        db.attach(key, name, "".join(json_text(list(events))).encode())


def read_events(db: Transaction, key: str, first: int = 0, most_runs: int = -1) -> list[str]:
    query = "SELECT name FROM parts WHERE id = ? AND name > ? AND name < 'events0'"
    query += " ORDER BY name LIMIT ?"
    names = [name for (name,) in db.execute(query, key, _events_name(first), most_runs)]
    events = [event for name in names for event in json.loads(db.read(key, name))]
    return events[first - int(names[-1].removeprefix("events/")) :] if names else []


def look_up(db: Transaction, question: str, tenant: str, key: str) -> Any:
    """An output `item`, or a response's `reply` or `items`. None if it is not stored.

    `delete` gives True for a response that it removes.
    """
    if question == "item":
        query = "SELECT id FROM parts WHERE name = ? AND name GLOB 'output/*'"
        owner = db.value(query, name := f"output/{key}") if key.isascii() else None
        return db.read(owner, name) if owner and db.has(tenant, RESPONSE, owner) else None
    if not db.has(tenant, RESPONSE, key):
        return None
    if question == "delete":
        db.remove(key)
        return True
    if question == "reply":
        return db.read(key, "reply")
    return read_all(db, key, "input/") + read_all(db, key, "output/")


def _events_name(count: int) -> str:
    return f"events/{count:019}"
