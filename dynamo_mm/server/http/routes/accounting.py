"""Ends every request that uses the model in one way: freed, counted, logged and named."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from aiohttp import web

from dynamo_mm.errors import RequestError
from dynamo_mm.server.catalog import Catalog
from dynamo_mm.server.http.faults import as_request_error
from dynamo_mm.server.http.wire import (
    ANTHROPIC_PATH,
    CALLER,
    client_id_of,
    error_response,
    refused_if_cut,
)
from dynamo_mm.server.run import HUNG_UP, Run


async def serve_run(
    request: web.Request,
    catalog: Catalog,
    endpoint: str,
    id_prefix: str,
    answer: Callable[[Run, web.StreamResponse], Awaitable[web.StreamResponse]],
) -> web.StreamResponse:
    """`answer` may start the stream that it is given. It then words its own failure there."""
    client_id, caller = client_id_of(request), request[CALLER]
    if catalog.tracer:
        given = ((name, request.headers.get(name, "")) for name in ("traceparent", "tracestate"))
        caller = replace(caller, trace_headers=tuple(pair for pair in given if pair[1]))
    run = Run(catalog, caller, endpoint, id_prefix, client_id)
    headers = {"X-Request-Id": client_id or run.id}
    if request.path == ANTHROPIC_PATH:
        headers["Request-Id"] = headers["X-Request-Id"]
    stream = web.StreamResponse(headers=headers)
    failure: RequestError | None = RequestError("", HUNG_UP)
    try:
        run.held.enter_context(run.caller.admitted())
        with refused_if_cut(request):
            response = await answer(run, stream)
        failure = None
    except ConnectionError:
        response = stream if stream.prepared else web.Response(status=HUNG_UP)
    except Exception as caught:
        failure = as_request_error(caught)
        response = stream if stream.prepared else error_response(request, failure)
    finally:
        if not run.is_detached:
            run.end(failure)
    if response is not stream:
        response.headers.update(headers)
    return response
