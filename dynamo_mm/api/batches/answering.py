"""Answers one line of a batch as its endpoint would, with no HTTP."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dynamo_mm.api.chat.writer import CHAT
from dynamo_mm.api.completions.writer import COMPLETIONS
from dynamo_mm.api.http.endpoint import Endpoint
from dynamo_mm.api.http.faults import as_request_error, error_body
from dynamo_mm.api.http.site import Site
from dynamo_mm.api.http.wire import BODY_COPIES, INLINE_BYTES
from dynamo_mm.api.pooling.writer import EMBEDDINGS, RERANK, SCORE
from dynamo_mm.api.responses.handlers import RESPONSES
from dynamo_mm.errors import RequestError
from dynamo_mm.media.memory import Claim
from dynamo_mm.media.requester import REQUESTER, Requester
from dynamo_mm.offload import offload
from dynamo_mm.router.interface import QueueTimeoutError
from dynamo_mm.serving.batch.item import BatchRequest
from dynamo_mm.serving.body import parse
from dynamo_mm.serving.caller import Caller
from dynamo_mm.serving.record import HUNG_UP
from dynamo_mm.serving.run import Run

ENDPOINTS: Mapping[str, Endpoint] = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": COMPLETIONS,
    "/v1/responses": RESPONSES,
    "/v1/embeddings": EMBEDDINGS,
    "/v1/rerank": RERANK,
    "/score": SCORE,
}


class LineAnswer(NamedTuple):
    status: int
    request_id: str | None
    body: Any
    model: str = ""
    usage: Mapping[str, Any] = {}


async def answer_line(site: Site, caller: Caller, claim: Claim, line: BatchRequest) -> LineAnswer:
    """It needs a task of its own, and leaves nothing in the claim."""
    endpoint, run = ENDPOINTS[line.route], None
    REQUESTER.set(Requester(caller.standing, claim))
    failure: RequestError | None = RequestError("", HUNG_UP)
    try:
        with await caller.admitted(leaves_half=True):
            run = site.catalog.begin(caller, endpoint.name, endpoint.id_prefix)
            reply = await _reply(site, run, claim, line)
        failure = None
        return LineAnswer(200, run.id, reply, run.model, run.usage())
    except Exception as caught:
        failure = as_request_error(caught)
        # However slow the workers are, a line only ever waits longer for them.
        status = 429 if isinstance(failure, QueueTimeoutError) else failure.status
        return LineAnswer(status, run.id if run else None, error_body(failure))
    finally:
        claim.release()
        if run:
            run.end(failure)


async def can_answer(site: Site, caller: Caller, line: BatchRequest) -> bool:
    """False while its model is away, or its workers are being replaced."""
    try:
        listed = await site.catalog.describe(caller, line.model, ENDPOINTS[line.route].tasks)
    except RequestError:
        return False
    return listed.target is None or listed.target.service.backend.ready


async def _reply(site: Site, run: Run, claim: Claim, line: BatchRequest) -> Any:
    endpoint, is_large = ENDPOINTS[line.route], len(line.body) > INLINE_BYTES
    if is_large:
        await claim.hold_body(BODY_COPIES * len(line.body))
    body = await offload(is_large, lambda: parse(endpoint.body, line.body))
    body.model = body.model or line.model
    if endpoint is RESPONSES and body.store is None:
        body.store = False  # or a batch would push its tenant's conversations out of the store
    service = await site.catalog.assign(run, body, endpoint.tasks)
    writer, events = await endpoint.begin(site, service, run, body, is_large=is_large)
    return await writer.collect(events)
