"""`POST /tokenize` and `POST /detokenize`, in vLLM's shapes."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from aiohttp import web

from dynamo_mm.errors import RequestError
from dynamo_mm.offload import offload
from dynamo_mm.server.catalog import Catalog
from dynamo_mm.server.http.wire import CALLER, read_body, send_json
from dynamo_mm.server.schema.options import ModelRequest
from dynamo_mm.server.schema.plain import DetokenizeRequest, TokenizeRequest
from dynamo_mm.server.service import Service

_BodyT = TypeVar("_BodyT", bound=ModelRequest)

# Clients count tokens to learn whether a text fits, so it need not.
_LEAST_TOKEN_LIMIT = 262_144
_INLINE_TOKENS = 8192


def counting_limit(service: Service) -> int:
    return max(2 * service.backend.max_seq_len, _LEAST_TOKEN_LIMIT)


@asynccontextmanager
async def asking(
    catalog: Catalog, request: web.Request, kind: type[_BodyT], tasks: Sequence[str] = ()
) -> AsyncIterator[tuple[Service, _BodyT]]:
    """For a question about a model, which no worker has to answer."""
    with request[CALLER].admitted():
        body = await read_body(request, kind)
        service = catalog.choose(request[CALLER], body.model, tasks).service
        with service.activity.running():
            yield service, body


async def tokenize(catalog: Catalog, request: web.Request) -> web.StreamResponse:
    async with asking(catalog, request, TokenizeRequest) as (service, body):
        if body.messages:
            catalog.choose(request[CALLER], body.model or service.name, ("generate",))
        return await send_json(request, await _tokenize(service, body, request[CALLER].salt()))


async def _tokenize(service: Service, body: TokenizeRequest, salt: str) -> dict[str, Any]:
    if (body.prompt is None) == (not body.messages):
        raise RequestError("Send either prompt or messages.", param="prompt")
    context = service.max_tokens
    limit = counting_limit(service)
    if body.prompt is None:
        built = await service.prompts.chat(body, salt, limit)
    else:
        built = await service.prompts.plain(
            body.prompt, "", limit, add_special_tokens=body.add_special_tokens
        )
    tokens = built.prompt.token_ids
    fields = {"count": built.prompt.length, "max_model_len": context, "tokens": tokens}
    if body.return_token_strs:
        fields["token_strs"] = map(service.vocabulary.name, map(int, tokens))
    return fields


async def detokenize(catalog: Catalog, request: web.Request) -> web.StreamResponse:
    def decode() -> str:
        service.vocabulary.check(body.tokens, "tokens")
        return service.vocabulary.decode(body.tokens)

    async with asking(catalog, request, DetokenizeRequest) as (service, body):
        text = await offload(len(body.tokens) > _INLINE_TOKENS, decode)
        return await send_json(request, {"prompt": text})
