"""Counts each key's use for the whole server: a frontend's end, and the supervisor's."""

import asyncio
import time
import uuid
from collections import defaultdict
from contextlib import suppress
from functools import partial

from dynamo_mm.api.orders import Order
from dynamo_mm.config.api_keys import ApiKey
from dynamo_mm.serving.allowance import Allowance, KeyUse, Meter, Verdict
from dynamo_mm.state.store import Store
from dynamo_mm.state.transaction import Transaction

_REPORT_SECONDS = 0.25
_LEASE_SECONDS = 5.0  # after which a silent frontend's requests no longer count as running
_NOTE = "usage/"


class UsageReporter:
    def __init__(self, order: Order) -> None:
        self._tell = partial(order, "usage.report", uuid.uuid4().hex)
        self._unsettled: set[Allowance] = set()
        self._urgent: set[Allowance] = set()
        self._has_urgent = asyncio.Event()

    def allow(self, digest: bytes, key: ApiKey) -> Allowance:
        return Allowance(digest, key, self._tell, self._note_change)

    def start(self) -> None:
        self._reporting = asyncio.create_task(self._keep_reporting())

    async def close(self) -> None:
        self._reporting.cancel()
        await asyncio.wait([self._reporting])
        await asyncio.gather(*(each.report() for each in self._unsettled))

    def _note_change(self, allowance: Allowance, is_urgent: bool) -> None:
        self._unsettled.add(allowance)
        if is_urgent:
            self._urgent.add(allowance)
            self._has_urgent.set()

    async def _keep_reporting(self) -> None:
        now = asyncio.get_running_loop().time
        next_round = now()
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout_at(next_round):
                    await self._has_urgent.wait()
            self._has_urgent.clear()
            due, self._urgent = self._urgent, set()
            if now() >= next_round:
                due, next_round = self._unsettled, now() + _REPORT_SECONDS
                self._unsettled = {each for each in due if not each.is_settled}
            await asyncio.gather(*(each.report() for each in due))


class UsageDesk:
    """It answers from memory, and stores the levels for the next start."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._stored = store.run_now(_read_levels)
        self._meters: dict[bytes, Meter] = {}
        # By key and frontend, a count and when it was given.
        self._running: defaultdict[bytes, dict[str, tuple[int, float]]] = defaultdict(dict)

    async def report(self, frontend: str, use: KeyUse) -> Verdict:
        name, now = _NOTE + use.digest.hex(), time.monotonic()
        if use.digest not in self._meters:
            requests, tokens, stored_at = self._stored.pop(name, (0, 0, 0))
            age = max(0, time.time() - stored_at)
            self._meters[use.digest] = Meter(use.key, (requests, tokens), age)
        meter, earlier = self._meters[use.digest], self._running[use.digest].items()
        meter.key = use.key
        meter.spend(tokens=use.tokens)
        others = {
            f: seen for f, seen in earlier if f != frontend and now - seen[1] < _LEASE_SECONDS
        }
        running = use.running + sum(count for count, _ in others.values())
        refusal = meter.admit(running) if use.has_more else None
        is_admitted, levels = use.has_more and not refusal, meter.spend()
        self._running[use.digest] = others | {frontend: (use.running + is_admitted, now)}
        if (use.tokens or is_admitted) and any(levels):
            saving = self._store.run(lambda db: db.set_note(name, [*levels, time.time()]))
            # A full disk is no reason to refuse a request that stores nothing.
            asyncio.ensure_future(saving).add_done_callback(
                lambda s: s.cancelled() or s.exception()
            )
        return levels, refusal


def _read_levels(db: Transaction) -> dict[str, list[float]]:
    names = db.execute("SELECT name FROM notes WHERE name GLOB ?", f"{_NOTE}*").fetchall()
    return {name: db.note(name) for (name,) in names}
