"""Generating from Python, with or without an event loop."""

from __future__ import annotations

import asyncio
import base64
import json
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Coroutine, Generator, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import aclosing
from itertools import islice
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from dynamo_mm.client.connection import base_url
from dynamo_mm.client.connection_thread import ConnectionThread
from dynamo_mm.client.options import Options, pooled_input, renumbered, request_body
from dynamo_mm.client.results import Answer, Conversion
from dynamo_mm.config.frontend import api_key_variable
from dynamo_mm.errors import RequestError

if TYPE_CHECKING:
    from collections.abc import Callable

    import numpy as np

    from dynamo_mm.client.media import Part
    from dynamo_mm.media.documents.blocks import Ocr
    from dynamo_mm.media.documents.outputs import Format

    Location = str | os.PathLike[str]

_T = TypeVar("_T")
_INPUTS_AT_ONCE = 256
_CHAT = "/v1/chat/completions"


class Client:
    """Talks to a running server. Any thread or event loop may use it, and many at once.

    A prompt is texts and media, in order. A call that is refused or fails raises `RequestError`.
    One that is interrupted, cancelled or, for a stream, closed ends its request on the server.
    """

    def __init__(
        self, url: str = "127.0.0.1:8000", *, api_key: str | None = None, timeout: float = 3600
    ) -> None:
        self.url = base_url(url)
        key = (api_key or os.environ.get(api_key_variable(), "")).strip()
        self._thread = ConnectionThread(self.url, key, timeout)
        self._connection = self._thread.connection
        # This also runs when the client is dropped, and when the program ends.
        self._stop = weakref.finalize(self, self._thread.stop)
        # One thread, because calls may share a PIL image, which two threads cannot load at once.
        self._encoder = ThreadPoolExecutor(1)
        self._lock = threading.Lock()
        self._closed = False

    def generate(self, *prompt: Part, **options: Unpack[Options]) -> Answer:
        return self._wait(self._answer(request_body(prompt, options)))

    async def agenerate(self, *prompt: Part, **options: Unpack[Options]) -> Answer:
        body = await self._encode(prompt, options, stream=False)
        return await asyncio.wrap_future(self._submit(self._answer(body)))

    def stream(self, *prompt: Part, **options: Unpack[Options]) -> Generator[str]:
        pieces: SimpleQueue[str | None] = SimpleQueue()
        future = self._start_stream(request_body(prompt, options, stream=True), pieces.put)
        try:
            yield from iter(pieces.get, None)
            future.result()
        finally:
            future.cancel()

    async def astream(self, *prompt: Part, **options: Unpack[Options]) -> AsyncGenerator[str]:
        body = await self._encode(prompt, options, stream=True)
        pieces: asyncio.Queue[str | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(piece: str | None) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(pieces.put_nowait, piece)

        future = self._start_stream(body, deliver)
        try:
            while (piece := await pieces.get()) is not None:
                yield piece
            future.result()
        finally:
            future.cancel()

    def generate_many(
        self,
        prompts: Iterable[Part | Sequence[Part]],
        *,
        concurrency: int = 64,
        **options: Unpack[Options],
    ) -> list[Answer | RequestError]:
        """The answers in order. A prompt that fails has its error in its place."""
        if isinstance(prompts, str) or concurrency < 1:
            raise TypeError("give a list of prompts, and a concurrency of 1 or more")
        futures: list[Future[Answer]] = []
        running: set[Future[Answer]] = set()
        try:
            for prompt in prompts:
                futures.append(self._start_one(prompt, options))
                running.add(futures[-1])
                if len(running) >= concurrency:
                    running = wait(running, return_when=FIRST_COMPLETED).not_done
            return [_outcome(future) for future in futures]
        finally:
            for future in running:
                future.cancel()

    def embed(self, inputs: Iterable[Part | Sequence[Part]], **options: Any) -> np.ndarray:
        """A float32 row for each input, which is one part or a tuple of them."""
        import numpy as np

        if isinstance(inputs, str):
            raise TypeError("give a list of inputs")
        rows: list[np.ndarray] = []
        waiting = iter(inputs)
        while batch := [pooled_input(each) for each in islice(waiting, _INPUTS_AT_ONCE)]:
            body = options | {"input": batch, "encoding_format": "base64"}
            try:
                data = self._wait(self._call("/v1/embeddings", json.dumps(body).encode()))["data"]
            except RequestError as error:
                raise renumbered(error, len(rows)) from None
            rows += [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in data]
        return np.array(rows, np.float32)

    def score(
        self,
        query: Part | Sequence[Part],
        documents: Iterable[Part | Sequence[Part]],
        **options: Any,
    ) -> list[float]:
        """How well each document answers the query, by a reranker or an embedder's similarity."""
        if isinstance(documents, str):
            raise TypeError("give a list of documents")
        pairs = {"queries": pooled_input(query), "documents": list(map(pooled_input, documents))}
        reply = self._wait(self._call("/score", json.dumps(options | pairs).encode()))
        return [each["score"] for each in reply["data"]]

    def convert(
        self,
        sources: Location | Iterable[Location],
        output: Location,
        *,
        format: Format | None = None,
        ocr: Ocr | None = None,
        chunk_size: int | None = None,
        prompt: str | None = None,
        pages: str | Sequence[int] | None = None,
        dpi: float | None = None,
        concurrency: int = 64,
        model: str | None = None,
    ) -> Conversion:
        """As `dynamo-mm convert`. A page that fails is listed in the result, and raises nothing."""
        from dynamo_mm.client.convert.job import ConvertJob
        from dynamo_mm.client.convert.outputs import ConvertOptions
        from dynamo_mm.media.page_choice import PageChoice

        given = [sources] if isinstance(sources, str | os.PathLike) else sources
        *paths, target = (Path(each).expanduser() for each in (*given, output))
        choice = PageChoice.read(pages, dpi, "")
        options = ConvertOptions.read(target, format, ocr, chunk_size, prompt, choice)
        with ConvertJob(paths, target, options) as job:
            if self._wait(job.begin()):
                self._wait(job.finish(self._connection, max(concurrency, 1), model))
            return job.result()

    def close(self) -> None:
        """Calls that are still running raise `RequestError`. Safe to repeat."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
        self._stop()
        self._encoder.shutdown(wait=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError(f"this {type(self).__name__} is closed")

    def _submit(self, work: Coroutine[Any, Any, _T]) -> Future[_T]:
        with self._lock:
            if self._closed:
                work.close()
            self._check_open()
            return asyncio.run_coroutine_threadsafe(work, self._thread.loop)

    def _wait(self, work: Coroutine[Any, Any, _T]) -> _T:
        future = self._submit(work)
        try:
            return future.result()
        finally:
            future.cancel()

    def _start_one(self, prompt: Any, options: Options) -> Future[Answer]:
        try:
            body = request_body(prompt if isinstance(prompt, (list, tuple)) else [prompt], options)
        except RequestError as error:
            refused: Future[Answer] = Future()
            refused.set_exception(error)
            return refused
        return self._submit(self._answer(body))

    def _start_stream(self, body: bytes, deliver: Callable[[str | None], None]) -> Future[None]:
        """`deliver` gets each piece, and None once the future is done."""
        future = self._submit(self._read_stream(body, deliver))
        future.add_done_callback(lambda _: deliver(None))
        return future

    async def _encode(self, prompt: Sequence[Part], options: Options, *, stream: bool) -> bytes:
        self._check_open()
        encoding = self._encoder.submit(request_body, prompt, options, stream=stream)
        return await asyncio.wrap_future(encoding)

    async def _call(self, route: str, body: bytes) -> Any:
        return (await self._connection.call(route, body)).checked()

    async def _answer(self, body: bytes) -> Answer:
        reply = await self._call(_CHAT, body)
        choice, usage = reply["choices"][0], reply["usage"]
        return Answer(
            choice["message"]["content"] or "",
            choice["finish_reason"],
            usage["prompt_tokens"],
            usage["completion_tokens"],
            reply,
        )

    async def _read_stream(self, body: bytes, deliver: Callable[[str], None]) -> None:
        async with aclosing(self._connection.events(_CHAT, body)) as events:
            async for event in events:
                for choice in event["choices"]:
                    if text := choice["delta"].get("content"):
                        deliver(text)


def _outcome(future: Future[Answer]) -> Answer | RequestError:
    error = future.exception()
    if not isinstance(error, RequestError):
        return future.result()
    # Its frames and its cause would keep the request's media alive.
    return RequestError(str(error), error.status, param=error.param)
