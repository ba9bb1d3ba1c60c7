"""The responses that a server keeps, within a size and for a time."""

import asyncio
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from dynamo_mm.api.http.wording import joined, json_text
from dynamo_mm.protocol.fairness import Ledger, Standing

# What Python spends beside the bytes: on a response, and on each place where an item stands.
_RESPONSE_BYTES, _PLACE_BYTES = 1024, 160


@dataclass(frozen=True)
class Record:
    """Items and the reply are JSON."""

    id: str
    reply: bytes
    input: Sequence[bytes]  # with the earlier turns
    output: Mapping[str, bytes]  # by id
    events: Sequence[str] = ()  # of a background response

    @property
    def items(self) -> list[bytes]:
        return [*self.input, *self.output.values()]

    @property
    def own_bytes(self) -> int:
        places = len(self.input) + len(self.output) + len(self.events)
        text = len(self.reply) + sum(map(len, self.events))
        return _RESPONSE_BYTES + text + _PLACE_BYTES * places


async def record_of(response: dict[str, Any], given: Sequence[bytes]) -> Record:
    output = {item["id"]: await joined(json_text(item)) for item in response["output"]}
    return Record(response["id"], await joined(json_text(response)), given, output)


@dataclass
class _Tenant:
    """Holds equal items once, so that a conversation takes no more than its length."""

    standing: Standing = field(default_factory=Standing)
    records: dict[str, tuple[Record, asyncio.TimerHandle]] = field(default_factory=dict)
    outputs: dict[str, bytes] = field(default_factory=dict)
    contents: dict[bytes, bytes] = field(default_factory=dict)
    uses: Counter[bytes] = field(default_factory=Counter)


class Shelf:
    """Used from one event loop. When full, who has most for their weight loses their oldest."""

    def __init__(self, capacity: int, seconds: float) -> None:
        self.capacity = capacity
        self.bytes = 0
        self._seconds = seconds
        self._tenants: dict[str, _Tenant] = {}
        self._ledger = Ledger()

    def put(self, standing: Standing, record: Record) -> None:
        tenant = self._tenants.setdefault(name := standing.tenant, _Tenant())
        tenant.standing = Standing(name, standing.weight)  # its batches' are kept like the others
        added = record.own_bytes + sum(map(len, {*record.items} - tenant.contents.keys()))
        held = [tenant.contents.setdefault(item, item) for item in record.items]
        count = len(record.input)
        output = dict(zip(record.output, held[count:], strict=True))
        expiry = asyncio.get_running_loop().call_later(self._seconds, self.delete, name, record.id)
        tenant.records[record.id] = replace(record, input=held[:count], output=output), expiry
        tenant.outputs |= output
        tenant.uses.update(held)
        self._ledger.charge(tenant.standing, added)
        self.bytes += added
        while self.bytes > self.capacity:
            largest = self._ledger.last(self._tenants.values())
            self.delete(largest.standing.tenant, next(iter(largest.records)))

    def delete(self, name: str, response_id: str) -> bool:
        tenant = self._tenants.get(name)
        if tenant is None or response_id not in tenant.records:
            return False
        record, expiry = tenant.records.pop(response_id)
        expiry.cancel()
        freed = record.own_bytes
        for item_id in record.output:
            del tenant.outputs[item_id]
        for item in record.items:
            tenant.uses[item] -= 1
            if not tenant.uses[item]:
                del tenant.uses[item], tenant.contents[item]
                freed += len(item)
        self._ledger.charge(tenant.standing, -freed)
        self.bytes -= freed
        if not tenant.records:
            del self._tenants[name]
        return True

    def answer(self, question: str, name: str, ids: Sequence[str]) -> dict[str, Any]:
        """For the ids that it has: an output `item`, or a response's `reply`, `items` or `events`.

        `delete` gives True for each response that it removes.
        """
        tenant = self._tenants.get(name) or _Tenant()
        if question == "item":
            return {key: tenant.outputs[key] for key in ids if key in tenant.outputs}
        records = [tenant.records[key][0] for key in ids if key in tenant.records]
        if question == "delete":
            return {record.id: self.delete(name, record.id) for record in records}
        return {record.id: getattr(record, question) for record in records}
