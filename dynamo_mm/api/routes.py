"""Every route, once. The server and `/openapi.json` are both made from this table."""

import asyncio
from functools import cache, partial

from aiohttp import web

from dynamo_mm.api import administration, operations, tokens
from dynamo_mm.api.batches import handlers as batches
from dynamo_mm.api.chat.writer import CHAT, ChatCompletion
from dynamo_mm.api.completions.writer import COMPLETIONS, Completion
from dynamo_mm.api.convert.writer import CONVERT, ConvertedDocument
from dynamo_mm.api.files import handlers as files
from dynamo_mm.api.http.site import SITE
from dynamo_mm.api.http.wire import send_json
from dynamo_mm.api.messages import writer as messages
from dynamo_mm.api.ollama import models as listing
from dynamo_mm.api.ollama import writer as ollama
from dynamo_mm.api.ollama.pull import PullProgress, PullRequest, pull
from dynamo_mm.api.openapi import document
from dynamo_mm.api.operations import ModelCard, ModelList, Status, Workers
from dynamo_mm.api.playground import markdown, playground
from dynamo_mm.api.pooling import writer as pooling
from dynamo_mm.api.realtime.socket import realtime
from dynamo_mm.api.responses import handlers as responses
from dynamo_mm.api.responses.writer import Deleted, Response
from dynamo_mm.api.speech.writer import SPEECH
from dynamo_mm.api.table import ErrorShape, HttpRoute, served
from dynamo_mm.api.transcription.writer import TRANSCRIPTIONS, TRANSLATIONS, TranscriptReply

_ANTHROPIC = ErrorShape(messages.AnthropicError, messages.anthropic_error_body)
_OLLAMA = ErrorShape(ollama.OllamaError, ollama.ollama_error_body)
_ollama_served, _ollama_route = partial(served, errors=_OLLAMA), partial(HttpRoute, errors=_OLLAMA)
_STORED = "/v1/responses/{response_id}"
_FILE, _BATCH = "/v1/files/{file_id}", "/v1/batches/{batch_id}"
_PAGING = (("after", "string"), ("limit", "integer"), ("order", "string"))
_FORM = "multipart/form-data"


async def _openapi(request: web.Request) -> web.StreamResponse:
    needs_key = request.app[SITE].config.needs_key
    return await send_json(request, await asyncio.to_thread(_document, needs_key))


_document = cache(lambda needs_key: document(ROUTES, needs_key))

ROUTES: list[HttpRoute] = [
    served("/v1/chat/completions", "Answer a chat", CHAT, ChatCompletion),
    served("/v1/completions", "Continue a prompt", COMPLETIONS, Completion),
    served("/v1/responses", "Answer, and store that", responses.RESPONSES, Response),
    HttpRoute(
        "GET",
        _STORED,
        "Get a stored response",
        responses.get_response,
        Response,
        stream_type="text/event-stream",
        query=(("stream", "boolean"), ("starting_after", "integer")),
    ),
    HttpRoute("DELETE", _STORED, "Delete a stored response", responses.delete_response, Deleted),
    HttpRoute(
        "POST", f"{_STORED}/cancel", "Cancel a background one", responses.cancel_response, Response
    ),
    served(
        "/v1/messages",
        "Answer in Anthropic's form",
        messages.MESSAGES,
        messages.AnthropicMessage,
        errors=_ANTHROPIC,
    ),
    HttpRoute(
        "POST",
        "/v1/messages/count_tokens",
        "Count its tokens",
        messages.count_tokens,
        messages.InputTokens,
        messages.MESSAGES.body,
        errors=_ANTHROPIC,
    ),
    served(
        "/v1/audio/transcriptions",
        "Transcribe speech",
        TRANSCRIPTIONS,
        TranscriptReply,
        body_type=_FORM,
        text_type="text/plain",
    ),
    served(
        "/v1/audio/translations",
        "Put it into English",
        TRANSLATIONS,
        TranscriptReply,
        body_type=_FORM,
        text_type="text/plain",
    ),
    served("/v1/convert", "Convert a document", CONVERT, ConvertedDocument, body_type=_FORM),
    served("/v1/audio/speech", "Speak a text", SPEECH, None, text_type="audio/*"),
    HttpRoute(
        "GET",
        "/v1/realtime",
        "Open a live session, as a WebSocket",
        realtime,
        query=(("model", "string"), ("intent", "string")),
    ),
    served("/v1/embeddings", "Embed texts or media", pooling.EMBEDDINGS, pooling.EmbeddingList),
    *(
        served(path, "Rank documents", pooling.RERANK, pooling.Ranking)
        for path in ("/v1/rerank", "/rerank")
    ),
    served("/v2/rerank", "Rank documents, cut to fit", pooling.COHERE_RERANK, pooling.Ranking),
    *(
        served(path, "Score pairs", pooling.SCORE, pooling.ScoreList)
        for path in ("/score", "/v1/score")
    ),
    HttpRoute(
        "POST",
        "/v1/files",
        "Upload a file",
        files.upload_file,
        files.FileObject,
        files.FileForm,
        _FORM,
    ),
    HttpRoute(
        "GET",
        "/v1/files",
        "List the tenant's files",
        files.list_files,
        files.FileList,
        query=(*_PAGING, ("purpose", "string")),
    ),
    HttpRoute("GET", _FILE, "Describe a file", files.get_file, files.FileObject),
    HttpRoute("GET", f"{_FILE}/content", "Download it", files.get_content, text_type=files.BYTES),
    HttpRoute("DELETE", _FILE, "Delete it", files.delete_file, files.DeletedFile),
    HttpRoute(
        "POST",
        "/v1/batches",
        "Run a file of requests",
        batches.create_batch,
        batches.BatchObject,
        batches.NewBatch,
    ),
    HttpRoute(
        "GET", "/v1/batches", "List batches", batches.list_batches, batches.BatchList, query=_PAGING
    ),
    HttpRoute("GET", _BATCH, "Describe a batch", batches.get_batch, batches.BatchObject),
    HttpRoute("POST", f"{_BATCH}/cancel", "Cancel it", batches.cancel_batch, batches.BatchObject),
    _ollama_served("/api/chat", "Answer a chat", ollama.OLLAMA_CHAT, ollama.OllamaAnswer),
    _ollama_served("/api/generate", "Answer a prompt", ollama.OLLAMA_GENERATE, ollama.OllamaAnswer),
    _ollama_served("/api/embed", "Embed texts", ollama.OLLAMA_EMBED, ollama.OllamaVectors),
    _ollama_served("/api/embeddings", "Embed one text", ollama.OLD_EMBED, ollama.OllamaVector),
    _ollama_route("GET", "/api/tags", "List the models", listing.tags, listing.OllamaModels),
    _ollama_route("GET", "/api/ps", "List those loaded", listing.running, listing.OllamaModels),
    _ollama_route(
        "POST",
        "/api/show",
        "Describe one",
        listing.show,
        listing.OllamaDescription,
        listing.NamedModel,
    ),
    _ollama_route(
        "POST",
        "/api/pull",
        "Download one",
        pull,
        PullProgress,
        PullRequest,
        stream_type=ollama.LINES,
    ),
    _ollama_route(
        "GET", "/api/version", "The version of Ollama's API", listing.version, listing.OllamaVersion
    ),
    _ollama_route("DELETE", "/api/delete", "Refused", listing.refuse_management),
    *(
        _ollama_route("POST", f"/api/{deed}", "Refused", listing.refuse_management)
        for deed in ("copy", "create", "push")
    ),
    HttpRoute(
        "POST",
        "/tokenize",
        "Tokenize a text or a chat",
        tokens.tokenize,
        tokens.Tokens,
        tokens.TokenizeRequest,
    ),
    HttpRoute(
        "POST",
        "/detokenize",
        "Turn token ids into text",
        tokens.detokenize,
        tokens.Detokenized,
        tokens.DetokenizeRequest,
    ),
    HttpRoute(
        "POST",
        "/digest",
        "Hash a linked or local media file",
        tokens.digest,
        tokens.Digest,
        tokens.DigestRequest,
    ),
    HttpRoute(
        "POST",
        "/scale",
        "Set the number of workers by role",
        administration.scale,
        Workers,
        administration.ScaleRequest,
    ),
    HttpRoute(
        "PUT",
        "/models/{model:.+}",
        "Add or replace a model",
        administration.put_model,
        Workers,
        administration.ModelSettings,
    ),
    HttpRoute(
        "DELETE", "/models/{model:.+}", "Remove a model", administration.remove_model, Workers
    ),
    HttpRoute(
        "POST",
        "/v1/load_lora_adapter",
        "Load an adapter",
        administration.load_adapter,
        body=administration.LoadAdapterRequest,
        text_type="text/plain",
    ),
    HttpRoute(
        "POST",
        "/v1/unload_lora_adapter",
        "Unload an adapter",
        administration.unload_adapter,
        body=administration.UnloadAdapterRequest,
        text_type="text/plain",
    ),
    HttpRoute("GET", "/v1/models", "List the models and adapters", operations.models, ModelList),
    HttpRoute("GET", "/v1/models/{model:.+}", "Describe one of them", operations.model, ModelCard),
    HttpRoute(
        "GET", "/workers", "List the workers with their figures", operations.workers, Workers
    ),
    HttpRoute("GET", "/openapi.json", "This document", _openapi),
    HttpRoute("GET", "/live", "Whether the frontend runs", operations.live, Status, is_open=True),
    HttpRoute("GET", "/health", "Whether it can serve", operations.health, Status, is_open=True),
    HttpRoute(
        "GET",
        "/metrics",
        "Prometheus metrics",
        operations.metrics,
        text_type="text/plain",
        is_open=True,
    ),
    HttpRoute("GET", "/", "The playground", playground, text_type="text/html", is_open=True),
    HttpRoute(
        "POST",
        "/markdown",
        "Render an answer for the playground",
        markdown.render_markdown,
        markdown.RenderedMarkdown,
        markdown.MarkdownRequest,
    ),
]
