"""`GET /openapi.json`, made from the classes that validate the requests."""

import asyncio
from functools import cache
from importlib.metadata import version
from typing import Any

from aiohttp import web
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from dynamo_mm.server.http.wire import json_response
from dynamo_mm.server.schema import plain, replies
from dynamo_mm.server.schema.chat import ChatRequest
from dynamo_mm.server.schema.options import SamplingOptions
from dynamo_mm.server.schema.responses import ResponsesRequest
from dynamo_mm.server.schema.speech import TranscriptionRequest, TranscriptReply

# These need no API key.
OPEN_PATHS = frozenset({"/", "/live", "/health", "/metrics"})

_Model = type[BaseModel] | None
# By path: a summary, the body of a POST, and the reply.
_ROUTES: dict[str, tuple[str, _Model, _Model]] = {
    "/v1/chat/completions": ("Answer a chat", ChatRequest, replies.ChatCompletion),
    "/v1/completions": ("Continue a raw prompt", plain.CompletionRequest, replies.Completion),
    "/v1/responses": ("Answer, without keeping state", ResponsesRequest, replies.Response),
    "/v1/audio/transcriptions": ("Transcribe a recording", TranscriptionRequest, TranscriptReply),
    "/tokenize": ("Tokenize a text or a chat", plain.TokenizeRequest, replies.Tokens),
    "/detokenize": ("Turn token ids into text", plain.DetokenizeRequest, replies.Text),
    "/scale": ("Set the number of workers by role", plain.ScaleRequest, replies.Workers),
    "/v1/models": ("List the served model", None, replies.ModelList),
    "/v1/models/{model}": ("Describe the served model", None, replies.ModelCard),
    "/workers": ("List the workers with their live figures", None, replies.Workers),
    "/live": ("Whether the frontend runs", None, replies.Status),
    "/health": ("Whether a request can be served", None, replies.Status),
    "/metrics": ("Prometheus metrics", None, None),
    "/openapi.json": ("This document", None, None),
    "/": ("The playground", None, None),
}
_TEXT_TYPES = {"/metrics": "text/plain", "/": "text/html"}


async def openapi(needs_key: bool, request: web.Request) -> web.Response:
    return json_response(await asyncio.to_thread(_document, needs_key))


def _json(model: _Model) -> dict[str, Any]:
    schema = {"$ref": f"#/components/schemas/{model.__name__}"} if model else {"type": "object"}
    return {"application/json": {"schema": schema}}


def _operation(path: str, needs_key: bool) -> dict[str, Any]:
    summary, body, reply = _ROUTES[path]
    text_type = _TEXT_TYPES.get(path)
    content = {text_type: {"schema": {"type": "string"}}} if text_type else _json(reply)
    responses = {
        "200": {"description": "Success", "content": content},
        "default": {"description": "A refusal or a failure", "content": _json(replies.Error)},
    }
    operation: dict[str, Any] = {"summary": summary, "responses": responses}
    if body is TranscriptionRequest:
        form = {"multipart/form-data": _json(body)["application/json"]}
        operation["requestBody"] = {"required": True, "content": form}
        content["text/plain"] = {"schema": {"type": "string"}}
    elif body:
        operation["requestBody"] = {"required": True, "content": _json(body)}
        if issubclass(body, SamplingOptions):
            content["text/event-stream"] = {}
    if path == "/health":
        responses["503"] = {"description": "No request can be served", "content": content}
    if "{model}" in path:
        parameter = {"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}
        operation["parameters"] = [parameter]
    if needs_key and path not in OPEN_PATHS:
        operation["security"] = [{"apiKey": []}]
    return {"post" if body else "get": operation}


@cache
def _document(needs_key: bool) -> dict[str, Any]:
    models: list[Any] = [
        replies.Error,
        *(m for _, body, reply in _ROUTES.values() for m in (body, reply) if m),
    ]
    _, schemas = models_json_schema(
        [(model, "validation") for model in models], ref_template="#/components/schemas/{model}"
    )
    return {
        "openapi": "3.1.0",
        "info": {"title": "dynamo-mm", "version": version("dynamo-mm")},
        "paths": {path: _operation(path, needs_key) for path in _ROUTES},
        "components": {
            "schemas": schemas["$defs"],
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
    }
