"""Sends a source's requests to a server, and writes each result as it comes."""

import asyncio
import random
import sys
import time
from typing import Any

from tqdm import tqdm

from dynamo_mm.client.batch.results import Results
from dynamo_mm.client.batch.source import Request, Source
from dynamo_mm.client.batch.window import Window
from dynamo_mm.client.connection import IS_BATCH, TIMED_OUT, UNREACHABLE, Connection, Reply
from dynamo_mm.errors import RequestError, StartupError

OUTAGE_SECONDS = 60.0  # enough for a frontend or a worker to be replaced
_ATTEMPTS = 3  # at a server that looks healthy
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_FAILURES_SHOWN = 20


async def model_card(connection: Connection, name: str | None = None) -> dict[str, Any]:
    """Of that model, or else of the one that suits pages best."""
    reply = await connection.call("/v1/models")
    _check_key(connection, reply)
    if error := reply.error:
        raise StartupError(f"{connection.url} lists no models: {error}")
    cards = [card for card in reply.body.get("data") or () if name in (None, card.get("id"))]
    if name and not cards:
        raise StartupError(f"{connection.url} has no model {name!r}")
    return max(cards, key=_suitability, default={"id": ""})


def _suitability(card: dict[str, Any]) -> tuple[bool, ...]:
    return card.get("task") == "generate", bool(card.get("page_format")), "page_edge" in card


def _check_key(connection: Connection, reply: Reply) -> None:
    if reply.status == 401:
        raise StartupError(f"{connection.url} needs its API key: give --api-key")


class Runner:
    def __init__(
        self, connection: Connection, source: Source, results: Results, concurrency: int
    ) -> None:
        self._connection = connection
        self._source = source
        self._results = results
        self._window = Window(concurrency, source.first_window)

    async def run(self) -> None:
        """Raises StartupError if the server is gone or refuses the key: no line is to blame."""
        await model_card(self._connection)
        self._progress = tqdm(
            total=len(self._source.ids),
            initial=self._results.answered,
            unit=self._source.unit,
            smoothing=0,
            miniters=1,
            mininterval=0.2 if sys.stderr.isatty() else 30,
            maxinterval=float("inf"),
        )
        try:
            async with asyncio.TaskGroup() as tasks:
                for request in self._source.remaining(self._results.kept):
                    await self._window.enter(len(request.body))
                    tasks.create_task(self._answer(request))
        except* StartupError as errors:
            raise errors.exceptions[0] from None
        finally:
            self._progress.close()

    async def _answer(self, request: Request) -> None:
        IS_BATCH.set(True)
        reply, error = None, None
        if request.fault:
            error = "invalid_line", request.fault
        else:
            try:
                reply = await self._send(request)
                fault = self._source.fault_of(reply)
                error = ("request_failed", fault) if fault else None
            except RequestError as failure:
                error = "no_answer", str(failure)
        self._results.add(request, reply, error)
        self._source.ended(request)
        self._window.leave(len(request.body))
        if error:
            self._report(request, error[1])
        self._progress.update()

    async def _send(self, request: Request) -> Reply:
        deadline = time.monotonic() + self._connection.timeout
        pause, attempts = _FIRST_PAUSE, 1
        while True:
            started = time.monotonic()
            try:
                reply = await self._source.send(self._connection, request)
            except RequestError as error:
                if error.status == TIMED_OUT or attempts == _ATTEMPTS:
                    raise
                reply = Reply(UNREACHABLE, None, None)
            _check_key(self._connection, reply)
            if reply.status == 429 and started < deadline:
                self._window.turned_away()
            elif reply.status in (UNREACHABLE, 503) and attempts < _ATTEMPTS:
                attempts += 1
                await self._wait_out_outage()
            else:
                if reply.status == 200:
                    self._window.answered(time.monotonic() - started)
                return reply
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _wait_out_outage(self) -> None:
        deadline = time.monotonic() + OUTAGE_SECONDS
        while not await self._is_healthy():
            if time.monotonic() > deadline:
                raise StartupError(
                    f"{self._connection.url} has not been able to serve for {OUTAGE_SECONDS:g} s"
                )
            await asyncio.sleep(min(1, OUTAGE_SECONDS))

    async def _is_healthy(self) -> bool:
        try:
            return (await self._connection.call("/health")).status < 500
        except RequestError:
            return False

    def _report(self, request: Request, message: str) -> None:
        failed = self._results.failed
        self._progress.set_postfix(failed=failed, refresh=False)
        if failed <= _FAILURES_SHOWN:
            text = f"{self._source.name(request)}: {message[:500]}"
            self._progress.write(text if text.isprintable() else ascii(text), file=sys.stderr)
