"""Plans for `/v1/batches`, and the client that runs one."""

import asyncio
import json
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from time import perf_counter
from typing import Any, BinaryIO

import aiohttp

from dynamo_mm.bench.content import RandomContent
from dynamo_mm.bench.plan import BatchLoad, LoadPlan, TimedReply, User, WholeQuery, ask
from dynamo_mm.client.terminal import one_line
from dynamo_mm.errors import RequestError

_CHATS, _WORDS, _TOKENS = 256, 64, 32
_STREAMS = 16
_LINE_BYTES = 4000
_POLL_SECONDS = 0.2
_ENDED = ("completed", "failed", "expired", "cancelled")


def _chats(
    content: RandomContent, count: int, *, with_images: bool = False
) -> list[dict[str, Any]]:
    options = {"max_tokens": _TOKENS, "temperature": 0, "ignore_eos": True}
    asked = ([content.image()] if with_images else [] for _ in range(count))
    return [
        {"messages": [{"role": "user", "content": [*media, content.text(_WORDS)]}], **options}
        for media in asked
    ]


def batched(content: RandomContent) -> LoadPlan:
    return LoadPlan([], batch=BatchLoad("chat/completions", _chats(content, _CHATS)))


def unbatched(content: RandomContent, concurrency: int) -> LoadPlan:
    brief, *chats = (
        WholeQuery("chat/completions", body, lambda *_: {}) for body in _chats(content, _CHATS + 1)
    )
    return LoadPlan([User([chat]) for chat in chats], concurrency, brief=brief)


def beside(content: RandomContent, lines: int, *, with_images: bool = False) -> LoadPlan:
    """Streams that do not overlap, at moments that have nothing to do with a worker's steps."""
    starts = content.random.uniform(0, 0.3, _STREAMS) + range(_STREAMS)
    users = [User([ask([content.text(110)], 8)], start) for start in starts]
    bodies = _chats(content, lines, with_images=with_images)
    return LoadPlan(users, batch=BatchLoad("chat/completions", bodies) if lines else None)


def large(content: RandomContent, lines: int) -> LoadPlan:
    """The bulk of a line is its `user`, so that a small machine ends the model's work in time."""
    bulk = "x" * _LINE_BYTES
    bodies = [
        {"input": content.words(4), "encoding_format": "base64", "user": bulk} for _ in range(lines)
    ]
    return LoadPlan([], batch=BatchLoad("embeddings", bodies))


class BatchClient:
    def __init__(self, http: aiohttp.ClientSession, api: str, weigh: Callable[[], int]) -> None:
        """`weigh` gives the bytes that the server has in memory, or 0 if that is not known."""
        self._http, self._api, self._weigh = http, api, weigh

    async def run(
        self, load: BatchLoad, model: str, users: Callable[[], Awaitable[None]] | None
    ) -> TimedReply:
        """With users, they arrive once it is under way, and it is cancelled after them."""
        reply = TimedReply(0, background=bool(users))
        with tempfile.TemporaryFile() as file:
            file.writelines(_lines(load, model))
            file.seek(0)
            self._least = self._most = self._weigh()
            reply.sent = perf_counter()
            try:
                await self._begin(file, load.route)
                answered = await (self._beside(users, reply) if users else self._whole(load))
            except (RequestError, aiohttp.ClientError, TimeoutError) as error:
                return replace(reply, error=f"the batch failed: {one_line(error)}")
        reply.finished = perf_counter()
        reply.token_times = [reply.finished]
        reply.figures["lines_per_s"] = answered / (reply.finished - reply.sent)
        if self._least:
            reply.figures["memory_growth_mb"] = (self._most - self._least) / 1e6
        return reply

    async def _begin(self, file: BinaryIO, route: str) -> None:
        form = aiohttp.FormData({"purpose": "batch"})
        form.add_field("file", file, filename="bench.jsonl")
        uploading = asyncio.create_task(self._call("POST", "files", data=form))
        while not (await asyncio.wait([uploading], timeout=_POLL_SECONDS))[0]:
            self._note_memory()
        terms = {"endpoint": f"/v1/{route}", "completion_window": "24h"}
        fields = {"input_file_id": uploading.result()["id"], **terms}
        self._batch = await self._call("POST", "batches", json=fields)

    async def _whole(self, load: BatchLoad) -> int:
        await self._follow()
        rows = 0
        if output := self._batch["output_file_id"]:
            async with self._http.get(f"{self._api}/files/{output}/content") as response:
                async for piece in response.content.iter_any():
                    rows += piece.count(b"\n")
        self._note_memory()
        await self._delete_files()
        if rows != len(load.bodies):
            raise RequestError(f"it is {self._batch['status']}, with {rows} lines answered")
        return rows

    async def _beside(self, users: Callable[[], Awaitable[None]], reply: TimedReply) -> int:
        before = await self._follow(until=1)
        reply.sent = perf_counter()
        await users()
        after = await self._follow(until=0)
        is_running = self._batch["status"] == "in_progress"
        if is_running:
            await self._call("POST", f"batches/{self._batch['id']}/cancel")
        await self._follow()
        await self._delete_files()
        if not is_running:
            raise RequestError("it ended before the streams did")
        return after - before

    async def _follow(self, until: float = float("inf")) -> int:
        """Until it has ended, or answered so many lines. Returns how many it has."""
        async with asyncio.timeout(self._http.timeout.total):
            while True:
                self._batch = await self._call("GET", f"batches/{self._batch['id']}")
                self._note_memory()
                answered = self._batch["request_counts"]["completed"]
                if self._batch["status"] in _ENDED or answered >= until:
                    return answered
                await asyncio.sleep(_POLL_SECONDS)

    async def _delete_files(self) -> None:
        for kind in ("input", "output", "error"):
            if file := self._batch[f"{kind}_file_id"]:
                await self._call("DELETE", f"files/{file}")

    async def _call(self, method: str, route: str, **body: Any) -> Any:
        async with self._http.request(method, f"{self._api}/{route}", **body) as response:
            if response.status != 200:
                raise RequestError(
                    f"HTTP {response.status}: {await response.text(errors='replace')}"
                )
            return await response.json()

    def _note_memory(self) -> None:
        self._most = max(self._most, self._weigh())


def _lines(load: BatchLoad, model: str) -> Iterator[bytes]:
    call = {"method": "POST", "url": f"/v1/{load.route}"}
    for number, body in enumerate(load.bodies):
        line = {"custom_id": str(number), **call, "body": {"model": model, **body}}
        yield json.dumps(line).encode() + b"\n"
