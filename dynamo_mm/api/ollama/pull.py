"""Ollama's `/api/pull`, which downloads from the Hugging Face Hub."""

import asyncio
import hashlib
import io
import threading
import time
from typing import Any

from aiohttp import web
from tqdm import tqdm

from dynamo_mm.api.common.replies import ReplySchema
from dynamo_mm.api.http.admins import require_admin
from dynamo_mm.api.http.events import EventStream
from dynamo_mm.api.http.site import SITE
from dynamo_mm.api.http.wire import CALLER, json_response, read_body
from dynamo_mm.api.http.wording import dumps
from dynamo_mm.api.ollama.models import NamedModel
from dynamo_mm.api.ollama.writer import LINES, failure_line
from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.models.download import fetch_model
from dynamo_mm.serving.local_models import hub_name

_REPORT_SECONDS = 0.25
_SILENCE_SECONDS = 600.0


class PullRequest(NamedModel):
    stream: bool = True


class PullProgress(ReplySchema):
    status: str
    digest: str | None = None
    total: int | None = None
    completed: int | None = None


class _Download:
    """The library downloads in a thread, and tells of its progress only by drawing bars."""

    def __init__(self, name: str) -> None:
        self.is_abandoned = threading.Event()
        self.moved_at = time.monotonic()
        self._bars: list[Any] = []
        download = self

        class Bar(tqdm):
            n: float

            def __init__(self, **given: Any) -> None:
                kept = {key: given[key] for key in given.keys() & {"desc", "total", "initial"}}
                super().__init__(**kept, file=io.StringIO(), delay=float("inf"))
                download._bars.append(self)

            def update(self, n: float | None = 1) -> None:
                if download.is_abandoned.is_set():
                    raise StartupError("the download was abandoned")
                self.n, download.moved_at = self.n + (n or 0), time.monotonic()

            def update_transfer(self, *_: Any, **__: Any) -> None:
                """Without these two, a file would get a second bar for its compressed bytes."""
                self.update(0)

            set_transfer_postfix_str = update_transfer

        self.task = asyncio.create_task(asyncio.to_thread(fetch_model, name, bar=Bar))
        self.task.add_done_callback(lambda done: done.cancelled() or done.exception())

    def lines(self) -> str:
        """Clients keep one bar for each digest."""
        lines = []
        for bar in filter(lambda bar: bar.total, list(self._bars)):
            digest = hashlib.sha256(bar.desc.encode()).hexdigest()
            counts = {"total": int(bar.total), "completed": int(bar.n)}
            lines.append({"status": f"pulling {bar.desc}", "digest": f"sha256:{digest}", **counts})
        return "".join(dumps(line) + "\n" for line in lines)


async def pull(request: web.Request) -> web.StreamResponse:
    require_admin(request, "download models", any_body=True)
    catalog, body = request.app[SITE].catalog, await read_body(request, PullRequest)
    present = await catalog.find(request[CALLER], body.model)
    # Programs pull a model at each start, to be sure of it. Only a snapshot may lack a part.
    if present and (present.target or (present.stored and not present.stored.local.commit)):
        return json_response({"status": "success"})
    if not catalog.library:
        raise RequestError(
            "This server serves only the models that it was given. Add one with `dynamo-mm "
            "deploy`, or start `dynamo-mm serve` with no model.",
            409,
        )
    stream = web.StreamResponse()
    try:
        async with EventStream(request, stream, failure_line, LINES) as sent:
            await _download(body.model, sent if body.stream else None)
            if not body.stream:
                return json_response({"status": "success"})
            await sent.end('{"status":"success"}\n')
    except RequestError:
        if not stream.prepared:
            raise
    return stream


async def _download(name: str, sent: EventStream | None) -> None:
    try:
        download = _Download(hub_name(name))
    except StartupError as error:
        raise RequestError(str(error), param="model") from None
    try:
        while not download.task.done():
            await asyncio.wait([download.task], timeout=_REPORT_SECONDS)
            if time.monotonic() - download.moved_at > _SILENCE_SECONDS:
                raise RequestError("The download has stopped making progress.", 504)
            # Until its first file, a wrong name can still get a status.
            if sent and (lines := download.lines()):
                await sent.write('{"status":"pulling manifest"}\n' * (not sent.has_begun) + lines)
        download.task.result()
    except StartupError as error:
        raise RequestError(str(error), param="model") from None
    finally:
        download.is_abandoned.set()
