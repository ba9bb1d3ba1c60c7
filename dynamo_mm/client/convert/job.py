"""A conversion of files: first all that needs no model, and then the other pages as a batch."""

import asyncio
import os
import sys
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from tqdm import tqdm

from dynamo_mm.client.batch.folder import content_id, gist_of
from dynamo_mm.client.batch.results import ResultFile, open_results
from dynamo_mm.client.batch.runner import Runner, model_card
from dynamo_mm.client.batch.source import Source
from dynamo_mm.client.connection import TIMED_OUT, UNREACHABLE, Connection, HttpReply
from dynamo_mm.client.convert.inputs import MAX_PIXELS, find_inputs, goes_to_file, open_input
from dynamo_mm.client.convert.outputs import SUFFIXES, ConvertOptions, Outputs, file_digest, say
from dynamo_mm.client.media import Image
from dynamo_mm.client.options import request_body
from dynamo_mm.client.results import Conversion, Failure
from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.media.documents.blocks import Block, ReadPage
from dynamo_mm.media.documents.files import PDFIUM_SECONDS
from dynamo_mm.media.documents.outputs import block_record, recorded_block
from dynamo_mm.media.lanes import Lane
from dynamo_mm.offload import run_bounded
from dynamo_mm.serving.batch.item import BatchRequest, CustomId
from dynamo_mm.serving.documents.conversion import (
    Converter,
    Opened,
    chosen_ocr,
    count_pages,
    page_model,
    page_size,
)

_THREADS = max(4, min(os.cpu_count() or 1, 16))  # they wait for processes


@dataclass
class _File:
    path: Path
    output: Path
    converter: Converter
    indexes: list[int] = field(default_factory=list)
    hard: list[int] = field(default_factory=list)  # those that need a model
    ids: list[str] = field(default_factory=list)  # of those, in the journal
    left: int = 0
    opened: Opened | None = None  # while its pages are under way


class ConvertJob:
    """Call `begin`, and `finish` if that says so. Any event loop may run either."""

    def __init__(self, sources: Sequence[Path], output: Path, options: ConvertOptions) -> None:
        self._inputs, self._skipped = find_inputs(sources, output, SUFFIXES[options.format])
        self._options = options
        self._is_one_file = goes_to_file(sources, output)
        hidden = output.with_name(f".{output.name}.pages") if self._is_one_file else None
        self._journal = hidden or output / ".convert.pages"
        self._outputs = Outputs(self._journal.with_suffix(".written"), options)
        self._lane = Lane("pages", _THREADS, 60 * PDFIUM_SECONDS)
        self._waiting: list[_File] = []
        self._failures: list[Failure] = []
        self._fallbacks: list[Failure] = []
        self._pages = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._lane.close()
        self._outputs.close()

    async def begin(self) -> bool:
        """Writes the files that need no model, and tells whether any others are left."""
        files = [_File(*each, Converter(self._lane, MAX_PIXELS)) for each in self._inputs]
        is_quiet = self._is_one_file or not sys.stderr.isatty()

        async def handle(file: _File) -> None:
            try:
                await self._begin(file)
            except RequestError as error:
                if self._is_one_file:
                    raise StartupError(f"{file.path}: {error}") from None
                self._fail(Failure(file.path, None, str(error)))
                self._pages += not file.indexes
            file.opened = None
            progress.update()

        with tqdm(total=len(files), unit="file", disable=is_quiet, leave=False) as progress:
            await run_bounded(handle, files, _THREADS)
        self._waiting = [file for file in files if file.hard]
        # A quick look must not cost an unfinished run its answers.
        if not (self._waiting or self._options.ocr == "never" or self._options.choice.ranges):
            self._drop_journal()
        return bool(self._waiting)

    async def finish(self, connection: Connection, concurrency: int, model: str | None) -> None:
        card = await model_card(connection, model)
        names = [self._outputs.name(file.output) for file in self._waiting]
        if not self._is_one_file:  # so that every format has the same answers
            names = [str(Path(name).with_suffix(".md")) for name in names]
        writes: list[asyncio.Task[None]] = []
        turns = asyncio.Semaphore(_THREADS)

        async def write(file: _File) -> None:
            async with turns:
                try:
                    await self._write(file, pages.answers(file), None)
                except RequestError as error:  # it has gone since it was surveyed
                    self._fail(Failure(file.path, None, str(error)))

        pages = _ModelPages(
            dict(zip(names, self._waiting, strict=True)),
            connection,
            card,
            self._options,
            lambda file: writes.append(asyncio.create_task(write(file))),
        )
        with open_results(self._journal, set(pages.ids), shared=True) as results:
            try:
                await Runner(connection, pages, results, concurrency).run()
                await asyncio.gather(*writes)
            finally:
                for task in writes:
                    task.cancel()
        self._drop_journal()

    def result(self) -> Conversion:
        unopened = {each.file for each in self._failures if each.page is None}
        written = [each.output for each in self._inputs if each.path not in unopened]
        failures = sorted(self._failures, key=lambda each: (each.file, each.page or 0))
        return Conversion(written, self._pages, failures, self._skipped, sorted(self._fallbacks))

    async def _begin(self, file: _File) -> None:
        options, question = self._options, None
        with suppress(OSError):  # opening it will say why
            digest = await asyncio.to_thread(file_digest, file.path)
            question = gist_of(digest, str(file.path), options, version("dynamo-mm"))
            if pages := await asyncio.to_thread(
                self._outputs.finished_pages, file.output, question
            ):
                self._pages += pages
                return
        opened = await _opened(file)
        file.indexes = options.choice.indexes(count_pages(opened))
        self._pages += len(file.indexes)
        file.hard = await file.converter.survey(opened, file.indexes, options.ocr)
        if not file.hard:
            await self._write(file, {}, question)

    async def _write(self, file: _File, answers: dict[int, ReadPage], question: str | None) -> None:
        opened, pages = await _opened(file), dict(answers)

        async def complete(index: int) -> None:
            page = answers.get(index) or await file.converter.read(opened, index, None)
            if self._options.format != "chunks":
                page = await file.converter.with_figures(opened, page)
            pages[index] = page

        await run_bounded(complete, file.indexes, _THREADS)
        for index in file.indexes:
            _, fault, note = pages[index]
            if fault:  # the batch has told of its own
                self._fail(Failure(file.path, index + 1, fault), is_told=index in answers)
            elif note:
                self._fallbacks.append(Failure(file.path, index + 1, note))
        is_final = not any(page.fault or page.note for page in pages.values())
        numbered = {index + 1: pages[index] for index in file.indexes}
        how = file.path, file.output, numbered, question if is_final else None
        await asyncio.to_thread(self._outputs.write, *how)
        file.opened, file.converter = None, Converter(self._lane, MAX_PIXELS)  # frees its pages

    def _fail(self, failure: Failure, *, is_told: bool = False) -> None:
        self._failures.append(failure)
        if not is_told:
            say(
                f"{failure.file}{f', page {failure.page}' if failure.page else ''}: {failure.cause}"
            )

    def _drop_journal(self) -> None:
        """A folder's stays, so that files can be added to it."""
        if self._is_one_file and not self._failures:
            self._journal.unlink(missing_ok=True)


async def _opened(file: _File) -> Opened:
    file.opened = file.opened or await file.converter.lane.run(partial(open_input, file.path))
    return file.opened


class _ModelPages(Source):
    """Each page that needs a model is a request. Journals keep the ids, so those never change."""

    unit = "page"
    first_window = 8  # on a CPU, more would only put the first result off

    def __init__(
        self,
        files: Mapping[str, _File],
        connection: Connection,
        card: Mapping[str, Any],
        options: ConvertOptions,
        write: Callable[[_File], None],
    ) -> None:
        self._files, self._connection, self._write = files, connection, write
        self._name, self._format = card["id"], options.format
        self._model = page_model(card, options.prompt, options.choice.dpi, self._ask)
        unusual = [options.ocr] * (options.ocr != chosen_ocr(None, options.prompt))
        self._question = options.prompt, page_size(card, options.choice.dpi), *unusual
        self._pages = [(name, index) for name, file in files.items() for index in file.hard]
        for name, file in files.items():
            stem = content_id(file.path, name, (self._name, *self._question))
            file.ids = [f"{stem}_{index}" for index in file.hard]
        self.ids = [key for file in files.values() for key in file.ids]

    def begin(self, results: ResultFile) -> None:
        self._results = results
        if self._format != "markdown":  # an answer that is only Markdown has no places
            bodies = ((key, results.row(key)["response"]["body"]) for key in results.kept)
            results.forget([key for key, body in bodies if "blocks" not in body])
        for file in self._files.values():
            file.left = sum(key not in results.kept for key in file.ids)
            if not file.left:
                self._write(file)

    def requests(self) -> Iterator[BatchRequest]:
        for number, (key, (name, index)) in enumerate(zip(self.ids, self._pages, strict=True)):
            media, name = (self._files[name].path,), f"{name}, page {index + 1}"
            request = BatchRequest(number, key, name, model=self._name, media=media)
            yield replace(request, gist=gist_of(name, *self._question))

    def remaining(self, kept: Mapping[str, CustomId]) -> Iterator[BatchRequest]:
        return (request for request in self.requests() if request.id not in kept)

    def name(self, request: BatchRequest) -> str:
        file, index = self._page(request)
        return f"{file.path}, page {index + 1}"

    async def send(self, connection: Connection, request: BatchRequest) -> HttpReply:
        file, index = self._page(request)
        try:
            blocks, fault, note = await file.converter.read(await _opened(file), index, self._model)
        except RequestError as error:
            if error.status in (UNREACHABLE, TIMED_OUT):
                raise
            return HttpReply(error.status, None, {"error": {"message": str(error)}})
        records = list(map(block_record, blocks))
        return HttpReply(200, None, {"blocks": records, "fault": fault, "note": note})

    def fault_of(self, reply: HttpReply) -> str | None:
        return super().fault_of(reply) or reply.body["fault"]

    def ended(self, request: BatchRequest) -> None:
        file, _ = self._page(request)
        file.left -= 1
        if not file.left:
            self._write(file)

    def answers(self, file: _File) -> dict[int, ReadPage]:
        pages = {}
        for index, key in zip(file.hard, file.ids, strict=True):
            row = self._results.row(key)
            body = (row["response"] or {}).get("body") or {}
            blocks = list(map(recorded_block, body.get("blocks", ())))
            if body.get("text"):
                blocks = [Block("markdown", index + 1, None, "model", body["text"])]
            fault = row["error"] and " ".join(row["error"]["message"].split())
            pages[index] = ReadPage(blocks, fault, body.get("note"))
        return pages

    def _page(self, request: BatchRequest) -> tuple[_File, int]:
        name, index = self._pages[request.number]
        return self._files[name], index

    async def _ask(
        self, picture: bytes, prompt: str, options: dict[str, Any]
    ) -> AsyncGenerator[tuple[str, bool]]:
        parts: list[Any] = [Image(picture, "high"), *filter(None, [prompt])]
        named: Any = options | {"model": self._name}
        body = request_body(parts, named, stream=True)
        async with aclosing(self._connection.events("/v1/chat/completions", body)) as events:
            async for event in events:
                for choice in event["choices"]:
                    yield choice["delta"].get("content") or "", choice["finish_reason"] == "length"
