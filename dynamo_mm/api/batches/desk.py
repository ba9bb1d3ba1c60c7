"""The batches of a server. The supervisor sees each through, and lends it to one frontend."""

import asyncio
import logging
import math
import secrets
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO, NamedTuple, TypeVar

from dynamo_mm.api.batches.stored import (
    BATCHES,
    INPUT,
    ROWS_AT_ONCE,
    LineResult,
    StoredBatch,
    Terms,
)
from dynamo_mm.api.batches.survey import fault, survey
from dynamo_mm.api.files.listing import PageChosen
from dynamo_mm.errors import RequestError
from dynamo_mm.protocol.fairness import Standing
from dynamo_mm.serving.batch.item import BatchRequest
from dynamo_mm.serving.batch.lines import line_from, parse
from dynamo_mm.state.store import Store
from dynamo_mm.state.transaction import Transaction

logger = logging.getLogger(__name__)

_T = TypeVar("_T")

LOAN_SECONDS = 5.0
_RETRY_SECONDS = 5.0
_AT_ONCE_FOR_A_TENANT, _MOST_FOR_A_TENANT = 4, 10_000
_MOST_VAIN_LOANS = 8  # in a row, after which a line is taken to be what kills its frontends


class Loan(NamedTuple):
    batch: str
    token: str
    caller: str  # as `Caller.as_json`
    models: dict[str, str]  # as `StoredBatch.models`


@dataclass
class _Unfinished:
    stored: StoredBatch
    standing: Standing
    caller: str
    is_running: bool = False
    token: str = ""
    renewed: float = -math.inf
    vain_loans: int = 0
    stopped: asyncio.Event = field(default_factory=asyncio.Event)


class BatchDesk:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._unfinished: dict[str, _Unfinished] = {}  # oldest first
        self._tasks: set[asyncio.Task[None]] = set()
        self._surveying = asyncio.Lock()
        self._has_work = asyncio.Event()
        query = (
            "SELECT id, caller, tenant, weight FROM batches JOIN entries USING (id)"
            " JOIN shares USING (kind, tenant) WHERE caller IS NOT NULL ORDER BY id"
        )
        self._left_over = store.run_now(lambda db: db.execute(query).fetchall())

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def create(self, standing: Standing, caller: str, terms: Terms) -> Any:
        own = sum(each.standing.tenant == standing.tenant for each in self._unfinished.values())
        if own >= _MOST_FOR_A_TENANT:
            raise RequestError(f"The tenant has {own:,} batches that have not ended.", 429)
        stored = StoredBatch(BATCHES.new_id())
        reply = await self._run(stored.create, standing, caller, terms)
        self._begin(_Unfinished(stored, standing, caller))
        return reply

    async def get(self, tenant: str, key: str) -> Any:
        return await self._run(BATCHES.find, tenant, key)

    async def page(self, tenant: str, chosen: PageChosen) -> dict[str, Any]:
        return await self._run(BATCHES.page, tenant, chosen)

    async def cancel(self, tenant: str, key: str) -> Any:
        await self.get(tenant, key)
        reply = await self._stop(key, "cancelling")
        if not reply["cancelling_at"]:
            raise RequestError(f"The batch is {reply['status']}, so it cannot be cancelled.", 409)
        return reply

    async def borrow(self) -> Loan | None:
        """A batch that no frontend runs. It waits a while for one."""
        self._resume()
        if not self._free():
            self._has_work.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_work.wait(), LOAN_SECONDS / 5)
        if not (batch := self._free()):
            return None
        batch.token, batch.renewed = secrets.token_hex(8), time.monotonic()
        batch.vain_loans += 1
        if batch.vain_loans > _MOST_VAIN_LOANS:
            reason = (
                f"its frontend was lost {_MOST_VAIN_LOANS} times in a row, with no line answered"
            )
            await self.fail(batch.stored.id, "frontend_lost", reason)
            return None
        return Loan(
            batch.stored.id, batch.token, batch.caller, await self._run(batch.stored.models)
        )

    async def give_back(self, loan: Loan) -> None:
        if batch := self._lent(loan):
            batch.token, batch.renewed, batch.vain_loans = "", -math.inf, batch.vain_loans - 1
            self._has_work.set()

    async def fail(self, key: str, code: str, message: str) -> None:
        await self._stop(key, "finalizing", [fault(code, message)])

    async def lines(self, key: str, after: int) -> tuple[list[BatchRequest], int]:
        """The next that have no result, and what to give as `after` for more. Start with -1."""
        stored = StoredBatch(key)

        def find(db: Transaction) -> tuple[Any, Any, BinaryIO] | None:
            if (reply := stored.read(db))["status"] != "in_progress":
                return None
            return reply["endpoint"], stored.next_lines(db, after), db.open(key, INPUT)

        def read(endpoint: str, rows: Any, file: BinaryIO) -> tuple[list[BatchRequest], int]:
            requests, turn = [], after
            with file:
                for turn, number, start, size in rows:  # noqa: B007
                    file.seek(start)
                    requests.append(parse(line_from(number, file.read(size)), endpoint))
            return requests, turn

        found = await self._store.run(find)
        return await asyncio.to_thread(read, *found) if found else ([], after)

    async def record(self, loan: Loan, results: Sequence[LineResult]) -> bool:
        """Renews the loan, and returns whether it holds. The results count either way."""
        self._resume()
        if batch := self._lent(loan):
            batch.renewed = time.monotonic()
        if results and (unfinished := self._unfinished.get(loan.batch)):
            unfinished.vain_loans = 0
            if not await self._run(unfinished.stored.record, unfinished.standing, results):
                unfinished.stopped.set()
        return self._lent(loan) is not None

    def _run(self, work: Callable[..., _T], *arguments: Any) -> Awaitable[_T]:
        self._resume()
        return self._store.run(lambda db: work(db, *arguments))

    def _resume(self) -> None:
        """What an earlier supervisor left, with the first order."""
        for key, caller, *who in self._left_over:
            self._begin(_Unfinished(StoredBatch(key), Standing(*who), caller))
        self._left_over = []

    def _lent(self, loan: Loan) -> _Unfinished | None:
        batch = self._unfinished.get(loan.batch)
        return batch if batch and batch.token == loan.token and not batch.stopped.is_set() else None

    def _free(self) -> _Unfinished | None:
        running = Counter[str]()
        for batch in self._unfinished.values():
            if batch.is_running and not batch.stopped.is_set():
                running[batch.standing.tenant] += 1
                has_turn = running[batch.standing.tenant] <= _AT_ONCE_FOR_A_TENANT
                if has_turn and time.monotonic() - batch.renewed > LOAN_SECONDS:
                    return batch
        return None

    async def _stop(self, key: str, *how: Any) -> Any:
        reply = await self._run(StoredBatch(key).stop, *how)
        if batch := self._unfinished.get(key):
            batch.stopped.set()
        return reply

    def _begin(self, batch: _Unfinished) -> None:
        self._unfinished[batch.stored.id] = batch
        self._tasks.add(task := asyncio.create_task(self._see_through(batch)))
        task.add_done_callback(self._tasks.discard)

    async def _see_through(self, batch: _Unfinished) -> None:
        """Each step follows from what is stored, so one that failed is just taken again."""
        key, told = batch.stored.id, ""
        while key in self._unfinished:
            try:
                await self._step(batch)
            except Exception as error:
                if told != (told := str(error)):
                    unexpected = None if isinstance(error, RequestError) else error
                    logger.error("%s has to wait: %s", key, error, exc_info=unexpected)
                await asyncio.sleep(_RETRY_SECONDS)

    async def _step(self, batch: _Unfinished) -> None:
        reply = await self._run(batch.stored.read)
        if reply["status"] == "validating":
            async with self._surveying:
                await self._validate(batch.stored, reply["endpoint"])
        elif reply["status"] == "in_progress":
            batch.is_running = True
            self._has_work.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(batch.stopped.wait(), reply["expires_at"] - time.time())
            await self._stop(batch.stored.id, "finalizing")
            self._has_work.set()  # for its tenant's next
        elif reply["status"] in ("finalizing", "cancelling"):
            await self._write_files(batch)
        elif not await self._run(batch.stored.sweep):
            del self._unfinished[batch.stored.id]

    async def _validate(self, stored: StoredBatch, endpoint: str) -> None:
        file = await self._run(Transaction.open, stored.id, INPUT)
        places, faults = await asyncio.to_thread(survey, file, endpoint)
        if faults:
            await self._stop(stored.id, "finalizing", faults)
            return
        for first in range(0, len(places), ROWS_AT_ONCE):
            await self._run(stored.add_lines, first, places[first : first + ROWS_AT_ONCE])
        await self._run(stored.begin, len(places))

    async def _write_files(self, batch: _Unfinished) -> None:
        spools, after = (self._store.spool(), self._store.spool()), 0
        try:
            while rows := await self._run(batch.stored.rows, after):
                after = rows[-1][0]
                for failed, spool in enumerate(spools):
                    if own := [row + b"\n" for _, has_failed, row in rows if has_failed == failed]:
                        await spool.write(b"".join(own), is_owed=True)
            await self._run(batch.stored.end, batch.standing, *spools)
        finally:
            for spool in spools:
                spool.discard()
