"""Drives a server over HTTP.

The client may share its cores with the server, so while the clock runs it only sends bodies that
were encoded beforehand and notes when bytes arrive.
"""

import asyncio
import gc
import json
import math
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from time import perf_counter
from typing import Any

import aiohttp
import uvloop

from dynamo_mm.bench.batches import BatchClient
from dynamo_mm.bench.plan import (
    GIVEN_UP,
    BatchLoad,
    LoadPlan,
    Patience,
    Query,
    Script,
    TimedReply,
    User,
    WholeQuery,
)
from dynamo_mm.bench.results import ServerInfo
from dynamo_mm.bench.stream import read_stream, read_whole
from dynamo_mm.client.connection import Connection
from dynamo_mm.client.terminal import one_line
from dynamo_mm.errors import RequestError, StartupError

_MIDWAY_READS = 32
_JUDGING_SECONDS = 0.5


@dataclass
class _Exchange:
    request: Query | WholeQuery
    body: bytes | aiohttp.FormData
    reply: TimedReply
    headers: dict[str, str]
    times: list[float] = field(default_factory=list)
    reads: list[bytes] = field(default_factory=list)

    def so_far(self) -> TimedReply:
        """An unfinished stream is read as if its next token came now."""
        seen = replace(self.reply, token_times=[])
        if not seen.error:
            read_stream(zip(self.times, self.reads, strict=True), seen)
        if not self.reply.finished:
            seen.error, seen.token_times = None, [*seen.token_times, perf_counter()]
        return seen


class HttpServer:
    is_baseline = False

    def __init__(
        self, label: str, url: str, *, model: str | None, api_key: str | None, timeout_s: float
    ) -> None:
        self._api = f"{url}/v1"
        self._timeout_s = timeout_s
        # A compressed stream would arrive in batches.
        self._headers = {"Accept-Encoding": "identity"}
        self.midway: Callable[[], None] = lambda: None  # called once a stream is under way
        self.weigh: Callable[[], int] = lambda: 0  # its memory, during a batch or a session
        if api_key:
            self._headers["Authorization"] = f"Bearer {api_key}"
        listed = uvloop.run(_list_models(url, api_key))
        if not (model or listed):
            raise StartupError(f"{self._api}/models lists no model")
        model = model or next(iter(listed))
        context = listed.get(model, {}).get("max_model_len")
        context = context if isinstance(context, int) else None
        self.info = ServerInfo(label=label, address=url, model=model, context=context)
        self._adapters = [name for name, card in listed.items() if card.get("parent") == model]

    def run(self, plan: LoadPlan, on_reply: Callable[[], None]) -> list[TimedReply]:
        if plan.script:
            return [uvloop.run(self._run_script(plan.script))]
        by_user = [
            [self._prepare(request, user) for request in user.requests] for user in plan.users
        ]
        send_all, batched = partial(self._send_all, plan, by_user, on_reply), []
        gc.disable()
        try:
            if plan.batch:
                batched = [uvloop.run(self._run_batch(plan.batch, send_all if by_user else None))]
            else:
                uvloop.run(send_all())
        finally:
            gc.enable()
        exchanges = [exchange for own in by_user for exchange in own]
        for exchange in exchanges:
            if exchange.reply.error or not exchange.reply.sent:
                continue
            if isinstance(exchange.request, WholeQuery):
                read_whole(b"".join(exchange.reads), exchange.request, exchange.reply)
            else:
                read_stream(zip(exchange.times, exchange.reads, strict=True), exchange.reply)
        return [exchange.reply for exchange in exchanges] + batched

    async def _run_batch(
        self, load: BatchLoad, users: Callable[[], Awaitable[None]] | None
    ) -> TimedReply:
        timeout = aiohttp.ClientTimeout(total=self._timeout_s)
        async with aiohttp.ClientSession(headers=self._headers, timeout=timeout) as http:
            return await BatchClient(http, self._api, self.weigh).run(load, self.info.model, users)

    async def _run_script(self, script: Script) -> TimedReply:
        reply, http = (
            TimedReply(0, sent=perf_counter()),
            aiohttp.ClientSession(headers=self._headers),
        )
        try:
            async with http, asyncio.timeout(self._timeout_s):
                reply.figures = await script(http, self._api, self.weigh)
        except* (RequestError, aiohttp.ClientError, TimeoutError) as faults:
            reply.error = one_line(faults.exceptions[0]) or "it took too long"
        reply.finished = perf_counter()
        reply.token_times.append(reply.finished)
        return reply

    def _prepare(self, request: Query | WholeQuery, user: User) -> _Exchange:
        headers = {"Content-Type": "application/json"}
        headers |= {"X-Tenant-Id": user.tenant} if user.tenant else {}
        if isinstance(request, WholeQuery):
            fields = {"model": self.info.model, **request.fields}
            if not request.file:
                return _Exchange(request, json.dumps(fields).encode(), TimedReply(0), headers)
            form = aiohttp.FormData(fields)
            form.add_field("file", request.file[1], filename=request.file[0])
            return _Exchange(request, form, TimedReply(0), {})
        body = {
            "model": self.info.model,
            "messages": request.messages,
            "max_tokens": request.max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            # Servers get the same content, and those on one host may share a disk cache.
            "cache_salt": self.info.label,
            **request.fields,
        }
        if self._adapters and request.adapter is not None:
            body["model"] = self._adapters[request.adapter % len(self._adapters)]
        if request.revise:
            (first,) = self.run(LoadPlan([User([replace(request, revise=None)])]), lambda: None)
            body["prediction"] = {"type": "content", "content": request.revise(first.text)}
        reply = TimedReply(0 if request.may_end else request.max_tokens, user.background)
        return _Exchange(request, json.dumps(body).encode(), reply, headers)

    async def _send_all(
        self, plan: LoadPlan, by_user: list[list[_Exchange]], on_reply: Callable[[], None]
    ) -> None:
        places = asyncio.Semaphore(plan.concurrency or len(plan.users))

        async def act(user: User, exchanges: list[_Exchange]) -> None:
            await asyncio.sleep(0 if plan.skips_idle_time else user.start_s)
            async with places:
                for exchange in exchanges:
                    await self._send(http, exchange)
                    on_reply()

        # A connection for each request: a kept one can be closed by the server as it is reused.
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(total=self._timeout_s),
        ) as http:
            acts = [partial(act, *each) for each in zip(plan.users, by_user, strict=True)]
            everyone = asyncio.ensure_future(
                _without_idle_time(plan.users, acts)
                if plan.skips_idle_time
                else asyncio.gather(*(each() for each in acts))
            )
            if plan.patience:
                await _judge(everyone, [each for own in by_user for each in own], plan.patience)
            else:
                await everyone

    async def _send(self, http: aiohttp.ClientSession, exchange: _Exchange) -> None:
        reply, times, reads = exchange.reply, exchange.times, exchange.reads
        reply.sent = perf_counter()
        try:
            url = f"{self._api}/{exchange.request.route}"
            async with http.post(url, data=exchange.body, headers=exchange.headers) as response:
                if response.status != 200:
                    reason = one_line(await response.text(errors="replace"))
                    reply.error = f"HTTP {response.status}: {reason}"
                while data := await response.content.readany():
                    times.append(perf_counter())
                    reads.append(data)
                    if len(reads) == _MIDWAY_READS:
                        await asyncio.to_thread(self.midway)
        except TimeoutError:
            reply.error = f"not finished after {self._timeout_s:g} s"
        except aiohttp.ClientError as error:
            reply.error = f"connection failed: {one_line(error)}"
        reply.finished = perf_counter()


async def _without_idle_time(
    users: list[User], acts: Sequence[Callable[[], Coroutine[Any, Any, None]]]
) -> None:
    zero, served = perf_counter(), set[asyncio.Task[None]]()
    next_starts = [*(user.start_s for user in users[1:]), math.inf]
    async with asyncio.TaskGroup() as group:
        for user, act, next_start in zip(users, acts, next_starts, strict=True):
            if served:
                _, served = await asyncio.wait(served, timeout=zero + user.start_s - perf_counter())
            if not served:
                zero = perf_counter() - user.start_s
            if served or user.start_s + user.alone_s >= next_start:
                served.add(group.create_task(act()))


async def _judge(run: asyncio.Future[Any], unjudged: list[_Exchange], patience: Patience) -> None:
    misses, everything = 0, unjudged
    while misses <= patience.misses:
        if (await asyncio.wait([run], timeout=_JUDGING_SECONDS))[0]:
            run.result()
            return
        good = [each for each in unjudged if not each.reply.sent or patience.is_good(each.so_far())]
        misses += len(unjudged) - len(good)
        unjudged = [each for each in good if not each.reply.finished]
    run.cancel()
    await asyncio.wait([run])
    for reply in (each.reply for each in everything if not each.reply.finished):
        reply.error, reply.finished = GIVEN_UP, perf_counter() if reply.sent else 0.0


async def _list_models(url: str, api_key: str | None) -> dict[str, dict[str, Any]]:
    try:
        async with Connection(url, api_key) as connection:
            cards = (await connection.call("/v1/models")).checked()["data"]
        return {str(card["id"]): card for card in cards}
    except (RequestError, LookupError, TypeError) as error:
        status = getattr(error, "status", None)
        hint = f" (status {status}: check --api-key)" if status in (401, 403) else ""
        raise StartupError(f"{url} gave no list of models: {one_line(error)}{hint}") from error
