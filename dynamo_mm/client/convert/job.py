"""A conversion as a batch, in which each page is a request."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from dynamo_mm.client.batch.folder import content_id, gist_of
from dynamo_mm.client.batch.results import ResultFile, open_results, whole_file, writing
from dynamo_mm.client.batch.runner import Runner, model_card
from dynamo_mm.client.batch.source import Source
from dynamo_mm.client.connection import TIMED_OUT, UNREACHABLE, Connection, HttpReply
from dynamo_mm.client.convert import markdown
from dynamo_mm.client.convert.inputs import Input, find_inputs, goes_to_file, open_input, page_of
from dynamo_mm.client.convert.reading import PageText, read_page
from dynamo_mm.client.convert.recipes import choose_recipe
from dynamo_mm.client.results import Conversion, Failure
from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.media.blob import Blob
from dynamo_mm.media.documents.files import PDFIUM_SECONDS, Document
from dynamo_mm.media.lanes import Checkpoint, Lane
from dynamo_mm.media.page_choice import PageChoice
from dynamo_mm.serving.batch.item import BatchRequest, CustomId

_USUAL_EDGE = 1684  # for a server that does not say
_DRAWING_THREADS = 4


@dataclass
class _File:
    input: Input
    name: str  # of its output, within the folder
    ids: list[str]
    left: int = 0
    opened: Document | Blob | None = None  # while its pages are under way


class ConvertJob:
    """Making it reads the inputs' headers, so that a mistake shows before a model is loaded."""

    def __init__(
        self, sources: Sequence[Path], output: Path, prompt: str | None, choice: PageChoice
    ) -> None:
        self._inputs, self._skipped = find_inputs(sources, output, choice)
        self._prompt = prompt
        self._dpi = choice.dpi
        self._is_one_file = goes_to_file(sources, output)
        if self._is_one_file and (fault := self._inputs[0].fault):
            raise StartupError(f"{sources[0]}: {fault}")
        hidden = output.with_name(f".{output.name}.pages") if self._is_one_file else None
        self._journal = hidden or output / ".convert.pages"
        with writing(output):
            self._journal.parent.mkdir(parents=True, exist_ok=True)

    async def run(self, connection: Connection, concurrency: int, model: str | None) -> Conversion:
        card = await model_card(connection, model)
        pages = _Pages(self._inputs, self._journal.parent, card, self._prompt, self._dpi)
        with (
            closing(pages.lane),
            open_results(self._journal, set(pages.ids), shared=True) as results,
        ):
            await Runner(connection, pages, results, concurrency).run()
            # A folder's stays, so that files can be added to it.
            if self._is_one_file and not pages.failures:
                self._journal.unlink()
        written = [each.output for each in self._inputs if not each.fault]
        return Conversion(written, len(pages.ids), sorted(pages.failures), self._skipped)


class _Pages(Source):
    unit = "page"
    first_window = 8  # on a CPU, more would only put the first result off

    def __init__(
        self,
        inputs: list[Input],
        base: Path,
        card: Mapping[str, Any],
        prompt: str | None,
        dpi: float | None,
    ) -> None:
        self._card, self._prompt = card, prompt
        self._recipe = choose_recipe(card["id"], card.get("page_format"), prompt)
        self._size = card.get("page_edge") or _USUAL_EDGE, dpi
        self._pages: list[tuple[_File, int]] = []
        self._files = []
        for each in inputs:
            question = card["id"], prompt, self._size
            stem = content_id(each.path, name := str(each.output.relative_to(base)), question)
            self._files.append(file := _File(each, name, [f"{stem}_{page}" for page in each.pages]))
            self._pages += [(file, page) for page in each.pages]
        self.ids = [key for file in self._files for key in file.ids]
        self.failures: list[Failure] = []
        self.lane = Lane("pages", _DRAWING_THREADS, 60 * PDFIUM_SECONDS)

    def begin(self, results: ResultFile) -> None:
        self._results = results
        for file in self._files:
            file.left = sum(key not in results.kept for key in file.ids)
            if not file.left:
                self._write(file)

    def requests(self) -> Iterator[BatchRequest]:
        model = self._card["id"]
        for number, (key, (file, page)) in enumerate(zip(self.ids, self._pages, strict=True)):
            each, name = file.input, f"{file.name}, page {page + 1}"
            request = BatchRequest(
                number, key, name, fault=each.fault, model=model, media=(each.path,)
            )
            yield replace(request, gist=gist_of(name, self._prompt, self._size))

    def remaining(self, kept: Mapping[str, CustomId]) -> Iterator[BatchRequest]:
        return (request for request in self.requests() if request.id not in kept)

    def name(self, request: BatchRequest) -> str:
        file, page = self._pages[request.number]
        return str(file.input.path) if file.input.fault else f"{file.input.path}, page {page + 1}"

    async def send(self, connection: Connection, request: BatchRequest) -> HttpReply:
        try:
            page = await self.lane.run(partial(self._draw, *self._pages[request.number]))
            reading = PageText("")
            if page:
                reading = await read_page(connection, *page, self._recipe, self._card)
        except RequestError as error:
            if error.status in (UNREACHABLE, TIMED_OUT):
                raise
            return HttpReply(error.status, None, {"error": {"message": str(error)}})
        return HttpReply(200, None, reading._asdict())

    def fault_of(self, reply: HttpReply) -> str | None:
        return super().fault_of(reply) or reply.body["fault"]

    def ended(self, request: BatchRequest) -> None:
        file, _ = self._pages[request.number]
        file.left -= 1
        if not file.left:
            file.opened = None
            self._write(file)

    def _draw(self, file: _File, page: int, checkpoint: Checkpoint) -> tuple[bytes, str] | None:
        opened = file.opened = file.opened or open_input(file.input.path, checkpoint)
        return page_of(opened, page, *self._size, checkpoint)

    def _write(self, file: _File) -> None:
        each = file.input
        if each.fault:
            self.failures.append(Failure(each.path, None, each.fault))
            return
        with writing(each.output):
            each.output.parent.mkdir(parents=True, exist_ok=True)
        with whole_file(each.output, "utf-8") as output:
            for page, key in zip(each.pages, file.ids, strict=True):
                row = self._results.row(key)
                text = ((row["response"] or {}).get("body") or {}).get("text")
                blocks = [f"<!-- page {page + 1} -->", text]
                if row["error"]:
                    cause = " ".join(row["error"]["message"].split())
                    self.failures.append(Failure(each.path, page + 1, cause))
                    blocks.append(f"> **Page {page + 1} failed.** {markdown.inline(cause)}")
                output.write("".join(f"{block}\n\n" for block in blocks if block))
