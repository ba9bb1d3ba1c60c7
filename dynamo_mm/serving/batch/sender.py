"""Keeps a server full of a batch's requests, and tries again those that it turns away."""

import asyncio
import random
import time
from collections.abc import AsyncIterable, Awaitable, Callable
from typing import TypeVar

from dynamo_mm.errors import RequestError
from dynamo_mm.serving.batch.item import BatchRequest, LineReply
from dynamo_mm.serving.batch.window import SendWindow

_ReplyT = TypeVar("_ReplyT", bound=LineReply)

_ATTEMPTS = 3  # at a server that looks healthy
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0
_UNAVAILABLE, _TIMED_OUT = (502, 503), 504


class Sender:
    def __init__(self, window: SendWindow, patience: float) -> None:
        """`patience` is for how many seconds a request is offered to a server that is full."""
        self._window = window
        self._patience = patience

    async def send_all(
        self,
        requests: AsyncIterable[BatchRequest],
        answer: Callable[[BatchRequest], Awaitable[None]],
    ) -> None:
        """The first fault ends the rest, and is raised."""

        async def send(request: BatchRequest) -> None:
            await answer(request)
            self._window.leave(len(request.body))

        try:
            async with asyncio.TaskGroup() as tasks:
                async for request in requests:
                    await self._window.enter(len(request.body))
                    tasks.create_task(send(request))
        except ExceptionGroup as faults:
            first = faults.exceptions[0]
            raise first from first.__cause__

    async def answer(
        self, call: Callable[[], Awaitable[_ReplyT]], recover: Callable[[], Awaitable[None]]
    ) -> _ReplyT:
        """As `persist`, for one of the batch's own requests, whose time sizes the window."""
        started = time.monotonic()
        reply = await self.persist(call, recover)
        if reply.status == 200:
            self._window.answered(time.monotonic() - started)
        return reply

    async def persist(
        self, call: Callable[[], Awaitable[_ReplyT]], recover: Callable[[], Awaitable[None]]
    ) -> _ReplyT:
        """`call` raises `RequestError` if no reply came. `recover` waits for an outage's end."""
        deadline = time.monotonic() + self._patience
        pause, attempts = _FIRST_PAUSE, 1
        while True:
            started = time.monotonic()
            try:
                reply = await call()
            except RequestError as error:
                if error.status == _TIMED_OUT or attempts == _ATTEMPTS:
                    raise
                reply = None
            if reply and reply.status == 429 and started < deadline:
                self._window.turned_away()
            elif reply is None or (reply.status in _UNAVAILABLE and attempts < _ATTEMPTS):
                attempts += 1
                await recover()
            else:
                return reply
            await asyncio.sleep(pause * random.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE)
