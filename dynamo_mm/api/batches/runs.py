"""Runs the batches that the supervisor has lent to this frontend, and reports their results."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from dynamo_mm.api.batches.answering import LineAnswer, answer_line, can_answer
from dynamo_mm.api.batches.desk import LOAN_SECONDS, Loan
from dynamo_mm.api.batches.stored import LineResult
from dynamo_mm.api.http.site import Site
from dynamo_mm.api.http.wording import joined, json_text
from dynamo_mm.errors import RequestError
from dynamo_mm.media.memory import Claim
from dynamo_mm.offload import take_turn
from dynamo_mm.serving.batch.item import BatchRequest, result_row
from dynamo_mm.serving.batch.sender import Sender
from dynamo_mm.serving.batch.window import SendWindow

logger = logging.getLogger(__name__)

_MOST_BATCHES = 32
_MOST_LINES = 512  # of one batch at once
_MEMORY_SHARE = 1 / 4  # of the requests' memory, above which no batch begins another line
_GATHER_SECONDS = 0.05  # results are gathered, to spare the supervisor
_PAUSE_SECONDS = LOAN_SECONDS / 5


class BatchRuns:
    def __init__(self, site: Site) -> None:
        self._site = site
        self._tasks: set[asyncio.Task[None]] = set()
        self._claims: set[Claim] = set()

    def start(self) -> None:
        self._tasks.add(asyncio.create_task(self._keep_borrowing()))

    async def close(self) -> None:
        """Another frontend, or the next, goes on with them."""
        tasks = [*self._tasks]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _keep_borrowing(self) -> None:
        while True:
            with suppress(RequestError):  # the supervisor is away
                # A frontend that has just started would fail the lines for want of their model.
                if self._site.catalog.can_serve and len(self._tasks) <= _MOST_BATCHES:
                    if loan := await self._site.order("batches.borrow"):
                        run = _BatchRun(self._site, loan, self._claims)
                        self._tasks.add(task := asyncio.create_task(run.run()))
                        task.add_done_callback(self._tasks.discard)
                    continue
            await asyncio.sleep(_PAUSE_SECONDS)


class _BatchRun:
    def __init__(self, site: Site, loan: Loan, claims: set[Claim]) -> None:
        """`claims` are those of the lines that run, in all of the frontend's batches."""
        self._site, self._loan, self._claims = site, loan, claims
        self._caller = site.keys.recall(loan.caller)
        allowed = self._caller.allowance and self._caller.allowance.key.concurrent_requests
        # Half is left for the key's other requests.
        most = min(_MOST_LINES, max(1, allowed // 2)) if allowed else _MOST_LINES
        self._sender = Sender(SendWindow(most), math.inf)
        self._results: list[LineResult] = []
        self._has_results = asyncio.Event()
        self._recorded = asyncio.Condition()

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                sending = tasks.create_task(self._sender.send_all(self._lines(), self._answer))
                await self._report()
                sending.cancel()
        except Exception:
            logger.exception(
                "%s has failed here, and is left to its next frontend", self._loan.batch
            )
        except asyncio.CancelledError:
            with suppress(RequestError, TimeoutError):
                async with asyncio.timeout(_PAUSE_SECONDS):
                    await self._site.order("batches.record", self._loan, self._results)
                    await self._site.order("batches.give_back", self._loan)
            raise

    async def _lines(self) -> AsyncIterator[BatchRequest]:
        room, after = self._site.memory.capacity * _MEMORY_SHARE, -1
        while True:
            lines, after = await self._insist("batches.lines", self._loan.batch, after)
            if not lines:
                return
            for line in lines:
                await take_turn()
                while sum(claim.held for claim in self._claims) > room:  # noqa: ASYNC110
                    await asyncio.sleep(_GATHER_SECONDS)
                yield line

    async def _answer(self, line: BatchRequest) -> None:
        self._claims.add(claim := Claim(self._site.memory, self._caller.standing))
        try:
            answer = await self._sender.answer(
                partial(self._try, claim, line), partial(self._recover, line)
            )
        finally:
            self._claims.remove(claim)
        error = (
            None if answer.status == 200 else ("request_failed", answer.body["error"]["message"])
        )
        row = await joined(json_text(result_row(line, answer, error)))
        # While results cannot be stored, the lines that have them keep others from beginning.
        while len(self._results) >= _MOST_LINES:
            await self._next_record()
        facts = bool(error), line.model or "", answer.model, answer.usage
        self._results.append(LineResult(line.number, row, *facts))
        self._has_results.set()

    async def _try(self, claim: Claim, line: BatchRequest) -> LineAnswer:
        """Once a model has answered, no other takes its place, and lines wait for its return."""
        name, known = line.model or "", self._loan.models
        while True:
            line = replace(line, model=name or known.get(name))
            answer = await answer_line(self._site, self._caller, claim, line)
            if answer.status == 200:
                known.setdefault(name, answer.model)
            is_missed = answer.status in (400, 404) and name in known
            if not is_missed or await can_answer(self._site, self._caller, line):
                return answer
            await self._recover(line)

    async def _recover(self, line: BatchRequest) -> None:
        """A line may need the store too."""
        await self._next_record()
        while not await can_answer(self._site, self._caller, line):
            await self._next_record()

    async def _report(self) -> None:
        """Until the batch has ended, or is another frontend's."""
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_results.wait(), _PAUSE_SECONDS)
            self._has_results.clear()
            if self._site.keys.is_revoked(self._caller):
                reason = "the key that made the batch has been removed"
                await self._insist("batches.fail", self._loan.batch, "invalid_api_key", reason)
            results = self._results.copy()
            if not await self._insist("batches.record", self._loan, results):
                return
            del self._results[: len(results)]
            async with self._recorded:
                self._recorded.notify_all()
            await asyncio.sleep(_GATHER_SECONDS)

    async def _next_record(self) -> None:
        async with self._recorded:
            await self._recorded.wait()

    async def _insist(self, name: str, *arguments: Any) -> Any:
        """The supervisor may be away, or its disk full. These orders can safely be repeated."""
        while True:
            with suppress(RequestError):
                return await self._site.order(name, *arguments)
            await asyncio.sleep(_PAUSE_SECONDS)
