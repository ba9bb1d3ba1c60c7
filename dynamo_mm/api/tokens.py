"""Questions about a prompt that no worker has to answer: its tokens, and its media's hash."""

from typing import Any

from aiohttp import web
from pydantic import Field

from dynamo_mm.api.common.messages import ChatPrompt, Message
from dynamo_mm.api.common.parts import MAX_MESSAGES
from dynamo_mm.api.common.replies import ReplySchema
from dynamo_mm.api.http.endpoint import GENERATE, asking
from dynamo_mm.api.http.site import SITE
from dynamo_mm.api.http.wire import CALLER, is_large, json_response, send_json
from dynamo_mm.errors import RequestError
from dynamo_mm.offload import offload
from dynamo_mm.serving.body import Items, TokenId
from dynamo_mm.serving.options import ModelRequest

_TOKENIZED = ("generate", "embed", "rerank", "transcribe")


class TokenizeRequest(ChatPrompt, ModelRequest):
    """Takes either `prompt` or `messages`."""

    messages: Items[Message] = Field(default_factory=list, max_length=MAX_MESSAGES)
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeRequest(ModelRequest):
    tokens: Items[TokenId]


class DigestRequest(ModelRequest):
    url: str


class Tokens(ReplySchema):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None = None


class Detokenized(ReplySchema):
    prompt: str


class Digest(ReplySchema):
    digest: str


async def tokenize(request: web.Request) -> web.StreamResponse:
    caller = request[CALLER]
    async with asking(request, TokenizeRequest, _TOKENIZED) as (service, body):
        if (body.prompt is None) == (not body.messages):
            raise RequestError("Send either prompt or messages.", param="prompt")
        if body.messages:
            await request.app[SITE].catalog.describe(caller, body.model or service.name, GENERATE)
            chat = await offload(is_large(request), body.chat)
            built = await service.prompts.chat(chat, caller.salt(), service.counting_limit)
        else:
            built = await service.prompts.plain(
                body.prompt, "", service.counting_limit, add_special_tokens=body.add_special_tokens
            )
        tokens = built.prompt.token_ids
        reply: dict[str, Any] = {
            "count": built.prompt.length,
            "max_model_len": service.max_tokens,
            "tokens": tokens,
        }
        if body.return_token_strs:
            reply["token_strs"] = map(service.vocabulary.name, map(int, tokens))
        return await send_json(request, reply)


async def detokenize(request: web.Request) -> web.StreamResponse:
    def decode() -> str:
        service.vocabulary.check(body.tokens, "tokens")
        return service.vocabulary.decode(body.tokens)

    async with asking(request, DetokenizeRequest, _TOKENIZED) as (service, body):
        return await send_json(request, {"prompt": await offload(is_large(request), decode)})


async def digest(request: web.Request) -> web.Response:
    """Which version of a linked or local file the server would read now."""
    async with asking(request, DigestRequest) as (service, body):
        return json_response({"digest": (await service.media.digest(body.url)).hex()})
