"""What the parts of a session share: the way to its client, and the way to the models."""

import asyncio
import secrets
from collections import deque
from collections.abc import AsyncIterator, Coroutine, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import Any

from aiohttp import web

from dynamo_mm.api.http.faults import as_request_error, error_body
from dynamo_mm.api.http.site import Site
from dynamo_mm.api.http.wire import CLIENT_TIMEOUT_SECONDS
from dynamo_mm.api.http.wording import dumps
from dynamo_mm.errors import RequestError
from dynamo_mm.media.memory import Claim
from dynamo_mm.media.requester import REQUESTER, Requester
from dynamo_mm.serving.caller import Caller
from dynamo_mm.serving.options import ModelRequest
from dynamo_mm.serving.record import HUNG_UP
from dynamo_mm.serving.run import Run
from dynamo_mm.serving.service import Service

_MOST_UNSENT = 1 << 20


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"


class CodedError(RequestError):
    """One that clients know by its code."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code


def worded(error: RequestError) -> dict[str, Any]:
    code = {"code": error.code} if isinstance(error, CodedError) else {}
    return error_body(error)["error"] | code


class LiveLine:
    """Sending never waits, so events keep their order. Whoever makes many must await `room`."""

    def __init__(self, site: Site, caller: Caller) -> None:
        self.site, self.caller = site, caller
        self.tasks: set[asyncio.Task[None]] = set()
        self._unsent: deque[str] = deque()
        self._unsent_size = 0
        self._has_news, self._has_room = asyncio.Event(), asyncio.Event()
        self._has_room.set()
        self.place = ExitStack()  # among the requests that its key may run at once
        self._admitting = asyncio.Lock()

    async def admit(self) -> None:
        """Counts a request of its key's, which runs in the session's own place."""
        async with self._admitting:
            self.place.close()
            try:
                await self.caller.admitted()
            finally:
                self.place.enter_context(self.caller.running())

    def send(self, kind: str, **fields: Any) -> None:
        self._unsent.append(text := dumps({"type": kind, "event_id": new_id("event"), **fields}))
        self._unsent_size += len(text)
        self._has_news.set()
        if self._unsent_size > _MOST_UNSENT:
            self._has_room.clear()

    def complain(self, error: Exception, event_id: str | None = None) -> None:
        self.send("error", error=worded(as_request_error(error)) | {"event_id": event_id})

    async def room(self) -> None:
        await self._has_room.wait()

    async def keep_sending(self, socket: web.WebSocketResponse) -> None:
        while await self._has_news.wait():
            await self.flush(socket)

    async def flush(self, socket: web.WebSocketResponse) -> None:
        """Raises `TimeoutError` if the client has stopped reading."""
        while self._unsent:
            self._unsent_size -= len(text := self._unsent.popleft())
            async with asyncio.timeout(CLIENT_TIMEOUT_SECONDS):
                await socket.send_str(text)
        self._has_news.clear()
        self._has_room.set()

    def begin(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Its failure is told to the client, and the session goes on."""

        def end(task: asyncio.Task[None]) -> None:
            self.tasks.remove(task)
            if not task.cancelled() and isinstance(error := task.exception(), Exception):
                self.complain(error)

        self.tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(end)
        return task

    async def reach(self, model: str | None, tasks: Sequence[str]) -> Service:
        return (await self.site.catalog.reach(self.caller, model, tasks, False)).service

    @contextmanager
    def claiming(self) -> Iterator[None]:
        """For work that decodes media."""
        claim = Claim(self.site.memory, self.caller.standing)
        token = REQUESTER.set(Requester(self.caller.standing, claim))
        try:
            yield
        finally:
            claim.release()
            REQUESTER.reset(token)

    @asynccontextmanager
    async def running(
        self, model: str | None, tasks: Sequence[str], *, is_counted: bool = True
    ) -> AsyncIterator[tuple[Service, Run]]:
        """One request of the session's. If it `is_counted`, it is one of its key's requests."""
        run = self.site.catalog.begin(self.caller, "realtime", "live-")
        run.streams, failure = True, RequestError("", HUNG_UP)
        try:
            with self.claiming():
                if is_counted:
                    await self.admit()
                elif self.caller.allowance:
                    self.caller.allowance.check_tokens()
                yield (
                    await self.site.catalog.assign(
                        run, ModelRequest(model=model, priority=0), tasks
                    ),
                    run,
                )
        except Exception as error:
            run.end(failure := as_request_error(error))
            raise failure from None
        except BaseException:
            run.end(failure)
            raise
        run.end()
