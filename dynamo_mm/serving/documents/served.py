"""A conversion inside a frontend. Each question to the model is a request of its own."""

import asyncio
import base64
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from dynamo_mm.config.frontend import MediaPolicy
from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.media.blob import Blob
from dynamo_mm.media.documents.blocks import Ocr, ReadPage
from dynamo_mm.media.limits import check_bytes
from dynamo_mm.media.page_choice import PageChoice
from dynamo_mm.media.parts import MediaPart
from dynamo_mm.media.requester import REQUESTER, Requester, requester
from dynamo_mm.serving.allowance import OverLimitError
from dynamo_mm.serving.ask import Chat, TextAsk, Utterance
from dynamo_mm.serving.catalog import Catalog
from dynamo_mm.serving.documents.conversion import Converter, count_pages, open_file, page_model
from dynamo_mm.serving.documents.model import PageModel
from dynamo_mm.serving.documents.recipes import DEFAULT_MODEL
from dynamo_mm.serving.options import ModelRequest, PromptOptions, SamplingOptions
from dynamo_mm.serving.run import Events, Run

_PAGES_AT_ONCE = 8
_TASKS = ("generate",)
_PATIENCE = {429: 600.0, 503: 60.0}  # seconds, with a server that is full or lacks a worker
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0


@dataclass(frozen=True)
class DocumentAsk:
    """Its events are `ConvertedPage`s, in order."""

    file: Blob
    choice: PageChoice
    ocr: Ocr
    prompt: str | None
    reader: ModelRequest
    cache_salt: str | None
    with_figures: bool
    with_views: bool


class ConvertedPage(NamedTuple):
    number: int
    page: ReadPage
    view: bytes | None  # a JPEG file


class ServedConversion:
    def __init__(self, catalog: Catalog, policy: MediaPolicy, run: Run, ask: DocumentAsk) -> None:
        self._catalog, self._policy, self._run, self._ask = catalog, policy, run, ask
        self._lane = catalog.media.lanes["pages"].within(policy.media_decode_timeout)
        self._converter = Converter(self._lane, policy.max_image_pixels)
        self._model: PageModel | None = None

    async def begin(self, *, may_download: bool) -> None:
        """Raises every refusal."""
        ask = self._ask
        if ask.reader.model:
            await self._catalog.describe(self._run.caller, ask.reader.model, _TASKS)
        try:
            opening = partial(open_file, ask.file, self._policy.max_image_pixels)
            self._opened = await self._lane.run(opening)
            self._indexes = ask.choice.indexes(count_pages(self._opened))
            if hard := await self._converter.survey(self._opened, self._indexes, ask.ocr):
                self._model = await self._choose_model(hard[0], may_download)
        except StartupError as error:
            raise RequestError(str(error)) from None

    async def pages(self, word: Callable[[ConvertedPage], Any] | None) -> Events:
        """A stream's pages pass through `word`, in a thread. Any others are held until the end."""
        waiting, held = iter(self._indexes), 0
        tasks: deque[asyncio.Task[ConvertedPage]] = deque()
        try:
            while True:
                more = islice(waiting, _PAGES_AT_ONCE - len(tasks))
                tasks += [asyncio.create_task(self._convert(index)) for index in more]
                if not tasks:
                    return
                done = await tasks.popleft()
                if not word:
                    pictures = {block.image for block in done.page.blocks} | {done.view or b""}
                    requester().claim.hold_media(size := sum(map(len, pictures)))
                    check_bytes(held := held + size, self._policy)
                yield [await asyncio.to_thread(word, done) if word else done]
        except StartupError as error:
            raise RequestError(str(error)) from None
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _convert(self, index: int) -> ConvertedPage:
        converter, opened = self._converter, self._opened
        page = await converter.read(opened, index, self._model)
        if self._ask.with_figures:
            page = await converter.with_figures(opened, page)
        view = await converter.view(opened, index) if self._ask.with_views else None
        return ConvertedPage(index + 1, page, view)

    async def _choose_model(self, index: int, may_download: bool) -> PageModel:
        catalog, caller, ask = self._catalog, self._run.caller, self._ask
        readers = (
            each.name
            for each in await catalog.listing(caller)
            if each.name == DEFAULT_MODEL
            or (each.target and each.target.service.page_facts.get("page_format"))
        )
        self._reader = ask.reader.model_copy(
            update={"model": ask.reader.model or next(readers, None)}
        )
        try:
            service = await catalog.assign(
                self._run, self._reader, _TASKS, may_download=may_download
            )
            card = {"id": service.name, "max_model_len": service.max_tokens, **service.page_facts}
            return page_model(card, ask.prompt, ask.choice.dpi, self._write)
        except (StartupError, RequestError) as error:
            if getattr(error, "status", 400) not in (400, 404):
                raise
            raise RequestError(
                f"Page {index + 1} needs a model that reads pages, such as {DEFAULT_MODEL}, "
                f"unless ocr is never. {error}",
                param="model",
            ) from None

    async def _write(
        self, picture: bytes, prompt: str, options: dict[str, Any]
    ) -> AsyncGenerator[tuple[str, bool]]:
        url = "data:;base64," + base64.b64encode(picture).decode()
        parts: list[Any] = [MediaPart("image_url", url, detail="high"), *filter(None, [prompt])]
        sampling = {name: options[name] for name in options.keys() & SamplingOptions.model_fields}
        processor = options.get("mm_processor_kwargs")
        ask = TextAsk(
            Chat([Utterance("user", parts)], PromptOptions(mm_processor_kwargs=processor)),
            SamplingOptions(**sampling, cache_salt=self._ask.cache_salt),
            options.get("max_tokens"),
            prediction=options.get("prediction", {}).get("content", ""),
        )
        began, pause, has_begun = time.monotonic(), _FIRST_PAUSE, False
        while True:
            try:
                async with aclosing(self._answer(ask)) as pieces:
                    async for piece in pieces:
                        has_begun = True
                        yield piece
                return
            except RequestError as error:
                # A moment of load must not cost a long conversion all its pages.
                if has_begun or time.monotonic() - began >= _PATIENCE.get(error.status, 0):
                    raise
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _answer(self, ask: TextAsk) -> AsyncGenerator[tuple[str, bool]]:
        allowance = self._run.caller.allowance
        if allowance and allowance.headers().get("x-ratelimit-remaining-tokens") == "0":
            raise OverLimitError("This key has used its tokens per minute.", 60)
        run, failure = self._catalog.begin(self._run.caller, "convert_page", "page-"), None
        # What its picture holds is freed with it, and not with the whole conversion.
        outer = requester()
        own = Requester(outer.standing, outer.claim.another())
        run.held.callback(own.claim.release)

        async def start() -> Events:
            REQUESTER.set(own)
            service = await self._catalog.assign(run, self._reader, _TASKS)
            return await service.start(run, ask)

        try:
            async with aclosing(await asyncio.create_task(start())) as batches:
                async for deltas in batches:
                    is_cut = deltas[-1].finish_reason == "length"
                    yield "".join(delta.content for delta in deltas), is_cut
        except RequestError as error:
            failure = error
            raise
        finally:
            run.end(failure)
