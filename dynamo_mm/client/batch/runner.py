"""Sends a source's requests to a server, and writes each result as it comes."""

import asyncio
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from tqdm import tqdm

from dynamo_mm.client.batch.origins import AnswerOrigins, card_path, is_loaded
from dynamo_mm.client.batch.results import ResultFile
from dynamo_mm.client.batch.source import Source
from dynamo_mm.client.connection import IS_BATCH, STATED_ORIGIN, Connection, HttpReply
from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.serving.batch.item import BatchRequest
from dynamo_mm.serving.batch.sender import Sender
from dynamo_mm.serving.batch.window import SendWindow

OUTAGE_SECONDS = 60.0  # enough for a frontend or a worker to be replaced
_FAILURES_SHOWN = 20


async def model_cards(connection: Connection) -> list[dict[str, Any]]:
    reply = await connection.call("/v1/models")
    _check_key(connection, reply)
    if error := reply.error:
        raise StartupError(f"{connection.url} lists no models: {error}")
    if reply.body.get("data") == []:  # it is starting
        await wait_out_outage(connection)
        reply = await connection.call("/v1/models")
    return (reply.body or {}).get("data") or []


async def model_card(connection: Connection, name: str | None = None) -> dict[str, Any]:
    """Of that model, or else of the one that suits pages best."""
    cards = [card for card in await model_cards(connection) if name in (None, card.get("id"))]
    if name and not cards:
        raise StartupError(f"{connection.url} has no model {name!r}")
    card = max(cards, key=_suitability, default={"id": ""})
    return (
        card if is_loaded(card) else (await connection.call(card_path(card), None, "GET")).checked()
    )


def _suitability(card: dict[str, Any]) -> tuple[bool, ...]:
    return card.get("task") == "generate", bool(card.get("page_format")), "page_edge" in card


def _check_key(connection: Connection, reply: HttpReply) -> None:
    if reply.status == 401:
        raise StartupError(f"{connection.url} needs its API key: give --api-key")


async def wait_out_outage(connection: Connection) -> None:
    deadline = time.monotonic() + OUTAGE_SECONDS
    while time.monotonic() <= deadline:
        with suppress(RequestError):
            if (await connection.call("/health")).status < 500:
                return
        await asyncio.sleep(min(1, OUTAGE_SECONDS))
    raise StartupError(f"{connection.url} has not been able to serve for {OUTAGE_SECONDS:g} s")


class Runner:
    def __init__(
        self, connection: Connection, source: Source, results: ResultFile, concurrency: int
    ) -> None:
        self._connection = connection
        self._source = source
        self._results = results
        self._sender = Sender(SendWindow(concurrency, source.first_window), connection.timeout)
        self._recover = partial(wait_out_outage, connection)

    async def run(self) -> None:
        """Raises StartupError if the server is gone or refuses the key: no line is to blame."""
        IS_BATCH.set(True)
        self._origins = AnswerOrigins(await model_cards(self._connection), self._ask)
        await self._origins.review(self._source, self._results)
        self._source.begin(self._results)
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
            await self._sender.send_all(self._remaining(), self._answer)
        finally:
            self._progress.close()
        with suppress(RequestError):  # the server may be gone, now that all is answered
            reply = await self._connection.call("/v1/models")
            for name in self._origins.replaced([] if reply.error else reply.body.get("data") or []):
                raise StartupError(
                    f"the model {name!r} was replaced during the run: "
                    "the same command redoes the answers of the earlier one"
                )

    async def _answer(self, request: BatchRequest) -> None:
        reply, error, origin = None, None, None
        if request.fault:
            error = "invalid_line", request.fault
        else:
            try:
                origin = await self._origins.expected(request)
                send = partial(self._source.send, self._connection, request)
                checked = partial(self._with_key_checked, send)
                reply = await self._sender.answer(checked, self._recover)
                fault = self._source.fault_of(reply)
                error = ("request_failed", fault) if fault else None
                if not fault:
                    await self._origins.complete(origin, request, STATED_ORIGIN.get())
            except RequestError as failure:
                error = "no_answer", str(failure)
        self._results.add(request, reply, error, origin)
        self._source.ended(request)
        if error:
            self._report(request, error[1])
        self._progress.update()

    async def _ask(self, path: str, body: bytes | None) -> HttpReply:
        call = partial(self._connection.call, path, body, "" if body else "GET")
        return await self._sender.persist(partial(self._with_key_checked, call), self._recover)

    async def _with_key_checked(self, call: Callable[[], Awaitable[HttpReply]]) -> HttpReply:
        _check_key(self._connection, reply := await call())
        return reply

    async def _remaining(self) -> AsyncIterator[BatchRequest]:
        for request in self._source.remaining(self._results.kept):
            yield request

    def _report(self, request: BatchRequest, message: str) -> None:
        failed = self._results.failed
        self._progress.set_postfix(failed=failed, refresh=False)
        if failed <= _FAILURES_SHOWN:
            text = f"{self._source.name(request)}: {message[:500]}"
            self._progress.write(text if text.isprintable() else ascii(text), file=sys.stderr)
