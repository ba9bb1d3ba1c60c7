"""`GET /openapi.json`, made from the classes that validate the requests."""

import asyncio
import re
from functools import cache
from importlib.metadata import version
from typing import Any

from aiohttp import web
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from dynamo_mm.server.http.routes.digest import DigestRequest
from dynamo_mm.server.http.wire import ANTHROPIC_PATH, json_response
from dynamo_mm.server.schema import plain, pooling, replies
from dynamo_mm.server.schema.chat import ChatRequest
from dynamo_mm.server.schema.messages import MessagesRequest
from dynamo_mm.server.schema.responses import ResponsesRequest
from dynamo_mm.server.schema.speech import TranscriptionRequest, TranscriptReply

# These need no API key.
OPEN_PATHS = frozenset({"/", "/live", "/health", "/metrics"})
RERANK_PATHS = ("/v1/rerank", "/v2/rerank", "/rerank")
SCORE_PATHS = ("/score", "/v1/score")

_Model = type[BaseModel] | None
# By method and path: a summary, the body and the reply.
_ROUTES: dict[str, tuple[str, _Model, _Model]] = {
    "post /v1/chat/completions": ("Answer a chat", ChatRequest, replies.ChatCompletion),
    "post /v1/completions": ("Continue a prompt", plain.CompletionRequest, replies.Completion),
    "post /v1/responses": ("Answer, and store that", ResponsesRequest, replies.Response),
    "get /v1/responses/{response_id}": ("Get a stored response", None, replies.Response),
    "delete /v1/responses/{response_id}": ("Delete a stored response", None, replies.Deleted),
    "post /v1/responses/{response_id}/cancel": ("Cancel a background one", None, replies.Response),
    "post /v1/messages": ("Answer in Anthropic's form", MessagesRequest, replies.AnthropicMessage),
    "post /v1/messages/count_tokens": ("Count its tokens", MessagesRequest, replies.InputTokens),
    "post /v1/audio/transcriptions": ("Transcribe speech", TranscriptionRequest, TranscriptReply),
    "post /v1/audio/translations": ("Put it into English", TranscriptionRequest, TranscriptReply),
    "post /v1/embeddings": ("Embed texts or media", pooling.EmbeddingsRequest, pooling.Embeddings),
    **{
        f"post {path}": ("Rank documents", pooling.RerankRequest, pooling.Ranking)
        for path in RERANK_PATHS
    },
    **{
        f"post {path}": ("Score pairs", pooling.ScoreRequest, pooling.ScoreList)
        for path in SCORE_PATHS
    },
    "post /tokenize": ("Tokenize a text or a chat", plain.TokenizeRequest, replies.Tokens),
    "post /detokenize": ("Turn token ids into text", plain.DetokenizeRequest, replies.Text),
    "post /digest": ("Hash a linked or local media file", DigestRequest, replies.Digest),
    "post /scale": ("Set the number of workers by role", plain.ScaleRequest, replies.Workers),
    "put /models/{model}": ("Add or replace a model", plain.ModelSettings, replies.Workers),
    "delete /models/{model}": ("Remove a model", None, replies.Workers),
    "post /v1/load_lora_adapter": ("Load an adapter", plain.LoadAdapterRequest, None),
    "post /v1/unload_lora_adapter": ("Unload an adapter", plain.UnloadAdapterRequest, None),
    "get /v1/models": ("List the models and adapters", None, replies.ModelList),
    "get /v1/models/{model}": ("Describe one of them", None, replies.ModelCard),
    "get /workers": ("List the workers with their live figures", None, replies.Workers),
    "get /live": ("Whether the frontend runs", None, replies.Status),
    "get /health": ("Whether a request can be served", None, replies.Status),
    "get /metrics": ("Prometheus metrics", None, None),
    "get /openapi.json": ("This document", None, None),
    "get /": ("The playground", None, None),
}
_TEXT_TYPES = {"/metrics": "text/plain", "/": "text/html"}
_TEXT_TYPES |= dict.fromkeys(("/v1/load_lora_adapter", "/v1/unload_lora_adapter"), "text/plain")


async def openapi(needs_key: bool, request: web.Request) -> web.Response:
    return json_response(await asyncio.to_thread(_document, needs_key))


def _json(model: _Model) -> dict[str, Any]:
    schema = {"$ref": f"#/components/schemas/{model.__name__}"} if model else {"type": "object"}
    return {"application/json": {"schema": schema}}


def _operation(method: str, path: str, needs_key: bool) -> dict[str, Any]:
    summary, body, reply = _ROUTES[f"{method} {path}"]
    error = replies.AnthropicError if path.startswith(ANTHROPIC_PATH) else replies.Error
    text_type = _TEXT_TYPES.get(path)
    content = {text_type: {"schema": {"type": "string"}}} if text_type else _json(reply)
    responses = {
        "200": {"description": "Success", "content": content},
        "default": {"description": "A refusal or a failure", "content": _json(error)},
    }
    operation: dict[str, Any] = {"summary": summary, "responses": responses}
    if body is TranscriptionRequest:
        form = {"multipart/form-data": _json(body)["application/json"]}
        operation["requestBody"] = {"required": True, "content": form}
        content["text/plain"] = {"schema": {"type": "string"}}
    elif body:
        operation["requestBody"] = {"required": True, "content": _json(body)}
    if body and "stream" in body.model_fields and reply is not replies.InputTokens:
        content["text/event-stream"] = {}
    if path == "/health":
        responses["503"] = {"description": "No request can be served", "content": content}
    if names := re.findall(r"{(\w+)}", path):
        parameter = {"in": "path", "required": True, "schema": {"type": "string"}}
        operation["parameters"] = [{"name": name, **parameter} for name in names]
    if needs_key and path not in OPEN_PATHS:
        operation["security"] = [{"apiKey": []}]
    return operation


@cache
def _document(needs_key: bool) -> dict[str, Any]:
    models: list[Any] = [
        replies.Error,
        replies.AnthropicError,
        *(m for _, body, reply in _ROUTES.values() for m in (body, reply) if m),
    ]
    _, schemas = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )
    paths: dict[str, dict[str, Any]] = {}
    for method, path in map(str.split, _ROUTES):
        paths.setdefault(path, {})[method] = _operation(method, path, needs_key)
    return {
        "openapi": "3.1.0",
        "info": {"title": "dynamo-mm", "version": version("dynamo-mm")},
        "paths": paths,
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
    }
