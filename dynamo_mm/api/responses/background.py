"""Runs the background responses that this frontend holds, and reports them to the journal."""

import asyncio
import hashlib
import json
import logging
import time
from collections.abc import AsyncIterator, Coroutine, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from aiohttp import web

from dynamo_mm.api.http.endpoint import GENERATE
from dynamo_mm.api.http.faults import as_request_error, shutting_down
from dynamo_mm.api.http.site import Site
from dynamo_mm.api.http.wording import each_joined
from dynamo_mm.api.responses.body import ResponsesRequest
from dynamo_mm.api.responses.history import History, restore
from dynamo_mm.api.responses.journal import LEASE_SECONDS, Orphan, Progress
from dynamo_mm.api.responses.writer import ResponseWriter
from dynamo_mm.errors import RequestError
from dynamo_mm.media.memory import Claim
from dynamo_mm.media.requester import REQUESTER, Requester, requester
from dynamo_mm.protocol.request import Sampling, Token
from dynamo_mm.router.interface import Backend, Generation
from dynamo_mm.serving.allowance import OverLimitError
from dynamo_mm.serving.prompt.builder import BuiltPrompt
from dynamo_mm.serving.record import HUNG_UP
from dynamo_mm.serving.run import Events, Run
from dynamo_mm.serving.service import Service

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 0.025  # tokens are gathered, to spare the supervisor
_RENEW_SECONDS = LEASE_SECONDS / 5


class _Recipe(NamedTuple):
    """It is stored as JSON, under these names."""

    request: str  # without its input
    caller: str
    created: int
    prompt_tokens: int
    digest: str  # of the model and the prompt


@dataclass
class _Held:
    turn: int
    task: asyncio.Task[None]
    tokens: list[Token] = field(default_factory=list)
    events: list[str] = field(default_factory=list)
    usage: Mapping[str, Any] = field(default_factory=dict)
    ending: tuple[bytes, Mapping[str, bytes]] | str | None = None

    def take_update(self) -> Progress:
        update = Progress(self.turn, self.tokens, self.events, self.usage, self.ending)
        self.tokens, self.events = [], []
        return update


class _Resumed:
    """A generation that first gives again what an earlier frontend had written."""

    def __init__(self, generation: Generation, written: Sequence[Token]) -> None:
        self.trace, self.findings = generation.trace, generation.findings
        self.stop, self.close = generation.stop, generation.close
        self._generation, self._written = generation, written

    async def __aiter__(self) -> AsyncIterator[list[tuple[int, Token]]]:
        yield [(0, token) for token in self._written]
        async for pairs in self._generation:
            yield pairs


@dataclass
class _Starter:
    """Starts a run's one prompt, and notes what it was."""

    identity: str
    written: Sequence[Token] = ()
    digest: str = ""

    def __call__(self, backend: Backend, built: BuiltPrompt, choices: Sequence[Sampling]) -> Any:
        prompt = built.prompt
        parts = (prompt.token_ids.tobytes(), prompt.adapter, *(i.identifier for i in prompt.items))
        earlier, self.digest = (
            self.digest,
            hashlib.sha256(self.identity.encode() + b"".join(parts)).hexdigest(),
        )
        if earlier not in ("", self.digest) and self.written:
            raise RequestError(
                "Its frontend was lost, and its model or its media has since changed."
            )
        ids = [token.token_id for token in self.written]
        return _Resumed(backend.submit(prompt, built.assets, choices, ids), self.written)


class BackgroundRuns:
    def __init__(self, site: Site) -> None:
        self._site, self._catalog, self._order = site, site.catalog, site.order
        self._is_closed = False
        self._held: dict[str, _Held] = {}
        self._has_news = asyncio.Event()

    def start(self) -> None:
        self._reporting = asyncio.create_task(self._keep_reporting())

    async def close(self) -> None:
        """Other frontends take over what is still running."""
        self._is_closed = True
        tasks = [self._reporting, *(held.task for held in self._held.values())]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def begin(
        self, service: Service, run: Run, request: ResponsesRequest, history: History
    ) -> bytes:
        """Returns its reply so far. From then on the run is ours to end."""
        run.start = starter = _Starter(service.identity)
        batches = await service.start(run, history.ask)
        writer = ResponseWriter(service, run, request, history)
        opening = replace(await writer.record(), events=await each_joined(writer.opening()))
        bare = request.model_copy(update={"input": [], "model": run.model})
        asked = bare.model_dump_json(by_alias=True, exclude_unset=True)
        made = _Recipe(asked, run.caller.as_json(), run.created, run.prompt_tokens, starter.digest)
        recipe = json.dumps(made._asdict()).encode()
        try:
            await self._order(
                "responses.begin", run.caller.standing, recipe, opening, writer.usage()
            )
        except RequestError as error:
            # The tenant's room in the store is a limit like its key's.
            raise OverLimitError(str(error), 1) if error.status == 429 else error from None
        except asyncio.CancelledError:  # the client will never learn its id
            asyncio.ensure_future(
                self._order("responses.cancel", run.caller.tenant, run.id)
            ).add_done_callback(lambda done: done.cancelled() or done.exception())
            raise
        requester().claim.drop_body()
        run.held.callback(requester().claim.copy().release)
        self._hold(run, 0, self._write(run, batches, writer, 0))
        return opening.reply

    def _hold(self, run: Run, turn: int, work: Coroutine[Any, Any, None]) -> None:
        def end(task: asyncio.Task[None]) -> None:
            if task.cancelled():
                run.end(shutting_down() if self._is_closed else RequestError("", HUNG_UP))
            elif isinstance(caught := task.exception(), Exception):
                error = as_request_error(caught)
                held.ending = str(error)
                self._has_news.set()
                run.end(error)
            else:
                run.end()

        run.is_detached = True
        held = self._held[run.id] = _Held(turn, asyncio.create_task(work))
        held.task.add_done_callback(end)

    async def _write(self, run: Run, batches: Events, writer: ResponseWriter, written: int) -> None:
        held = self._held[run.id]
        async with aclosing(batches):
            async for batch in batches:
                events = writer.events(batch)
                if written:  # the journal has these already
                    written -= len(batch)
                    continue
                texts = await each_joined(events + writer.closing())
                if run.finished:
                    record = await writer.record()
                    held.ending = record.reply, record.output
                held.tokens += [delta.token for delta in batch]
                held.events += texts
                held.usage = writer.usage()
                self._has_news.set()

    def _adopt(self, orphan: Orphan) -> None:
        recipe = _Recipe(**json.loads(orphan.recipe))
        run = self._catalog.begin(self._site.keys.recall(recipe.caller), "responses")
        run.id, run.created = orphan.id, recipe.created
        run.paid_tokens = recipe.prompt_tokens + len(orphan.tokens)
        run.held.enter_context(run.caller.running())
        logger.info("%s was taken over after %d tokens", orphan.id, len(orphan.tokens))
        self._hold(run, orphan.turn, self._resume(run, recipe, orphan))

    async def _resume(self, run: Run, recipe: _Recipe, orphan: Orphan) -> None:
        claim = Claim(self._site.memory, run.caller.standing)
        REQUESTER.set(Requester(run.caller.standing, claim))
        run.held.callback(claim.release)
        request = ResponsesRequest.model_validate_json(recipe.request)
        service = await self._catalog.assign(run, request, GENERATE)
        run.start = _Starter(service.identity, orphan.tokens, recipe.digest)
        history = await asyncio.to_thread(restore, request, orphan.items)
        batches = await service.start(run, history.ask)
        writer = ResponseWriter(service, run, request, history)
        writer.opening()
        await self._write(run, batches, writer, len(orphan.tokens))

    async def _keep_reporting(self) -> None:
        renewed = 0.0
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_news.wait(), _RENEW_SECONDS)
            self._has_news.clear()
            if renews := time.monotonic() - renewed >= _RENEW_SECONDS:
                renewed = time.monotonic()
            await self._report(renews=renews)
            await asyncio.sleep(_REPORT_SECONDS)

    async def _report(self, *, renews: bool) -> None:
        held = self._held.items()
        updates = {
            k: each.take_update() for k, each in held if renews or each.tokens or each.ending
        }
        # A frontend that has just started would fail them for want of workers.
        adopts = renews and not self._site.draining and self._catalog.can_serve
        try:
            lost, orphans = await self._order("responses.exchange", updates, adopts)
        except RequestError as error:
            # Nobody knows what arrived, so they are taken over from what did.
            logger.warning("Background responses could not be reported: %s", error)
            lost, orphans = list(updates), []
        ended = (key for key, update in updates.items() if update.ending)
        for key in {*lost, *ended, *(orphan.id for orphan in orphans)} & self._held.keys():
            self._held.pop(key).task.cancel()
        for orphan in orphans:
            self._adopt(orphan)


BACKGROUND = web.AppKey("background", BackgroundRuns)
