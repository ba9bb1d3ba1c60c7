"""`POST /tokenize` and `POST /detokenize`, in vLLM's shapes."""

from typing import Any

from aiohttp import web

from dynamo_mm.errors import RequestError
from dynamo_mm.offload import offload
from dynamo_mm.server.http.wire import json_response, read_body
from dynamo_mm.server.schema.plain import DetokenizeRequest, TokenizeRequest
from dynamo_mm.server.service import Service

# Clients count tokens to learn whether a text fits, so it need not.
_LEAST_TOKEN_LIMIT = 262_144
_INLINE_TOKENS = 8192


def counting_limit(service: Service) -> int:
    return max(2 * service.backend.max_seq_len, _LEAST_TOKEN_LIMIT)


async def tokenize(service: Service, request: web.Request) -> web.Response:
    body = await read_body(request, TokenizeRequest)
    service.check_model(body)
    if (body.prompt is None) == (not body.messages):
        raise RequestError("Send either prompt or messages.", param="prompt")
    context = service.max_tokens
    limit = counting_limit(service)
    if body.prompt is None:
        service.require_task("generate")
        built = await service.prompts.chat(body, "", limit)
    else:
        built = await service.prompts.plain(
            body.prompt, "", limit, add_special_tokens=body.add_special_tokens
        )
    tokens = built.prompt.token_ids.tolist()

    def reply() -> web.Response:
        fields: dict[str, Any] = {
            "count": built.prompt.length,
            "max_model_len": context,
            "tokens": tokens,
        }
        if body.return_token_strs:
            fields["token_strs"] = [service.vocabulary.name(token) for token in tokens]
        return json_response(fields)

    return await offload(len(tokens) > _INLINE_TOKENS, reply)


async def detokenize(service: Service, request: web.Request) -> web.Response:
    body = await read_body(request, DetokenizeRequest)
    service.check_model(body)

    def reply() -> web.Response:
        service.vocabulary.check(body.tokens, "tokens")
        return json_response({"prompt": service.vocabulary.decode(body.tokens)})

    return await offload(len(body.tokens) > _INLINE_TOKENS, reply)
