"""The replies of Ollama's routes that use a model, and its errors."""

from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal

import numpy as np
from aiohttp import web

from dynamo_mm.api.common.logprobs import chat_logprob
from dynamo_mm.api.common.replies import ReplySchema
from dynamo_mm.api.http.admins import is_admin
from dynamo_mm.api.http.endpoint import Delivery, Endpoint, Writer
from dynamo_mm.api.http.site import SITE
from dynamo_mm.api.http.wire import json_response
from dynamo_mm.api.http.wording import Text, dumps, json_text
from dynamo_mm.api.ollama.body import (
    OldEmbedRequest,
    OllamaChatRequest,
    OllamaEmbedRequest,
    OllamaGenerateRequest,
)
from dynamo_mm.errors import CONTEXT_LENGTH_IS, RequestError
from dynamo_mm.serving.body import load_json
from dynamo_mm.serving.output.choice import Delta
from dynamo_mm.serving.run import Run
from dynamo_mm.serving.service import Service

LINES = "application/x-ndjson"


class OllamaError(ReplySchema):
    error: str


class OllamaTimes(ReplySchema):
    """In nanoseconds."""

    model: str
    total_duration: int | None = None
    load_duration: int | None = None
    prompt_eval_count: int | None = None


class OllamaAnswer(OllamaTimes):
    """A chat has `message`. Otherwise there are `response`, `thinking` and `context`."""

    created_at: str
    done: bool
    done_reason: Literal["stop", "length", "load", "unload"] | None = None
    message: dict[str, Any] | None = None
    response: str | None = None
    thinking: str | None = None
    context: list[int] | None = None
    logprobs: list[dict[str, Any]] | None = None
    prompt_eval_duration: int | None = None
    eval_count: int | None = None
    eval_duration: int | None = None


class OllamaVectors(OllamaTimes):
    embeddings: list[list[float]]


class OllamaVector(ReplySchema):
    embedding: list[float]


def ollama_error_body(error: RequestError) -> dict[str, str]:
    """It has no field for the item at fault."""
    is_unnamed = error.param and "[" in error.param and error.param not in str(error)
    return {"error": f"{error.param}: {error}" if is_unnamed else str(error)}


def failure_line(error: RequestError) -> str:
    return dumps(ollama_error_body(error)) + "\n"


def moment(seconds: float | None = None) -> str:
    return (
        datetime.now(UTC) if seconds is None else datetime.fromtimestamp(seconds, UTC)
    ).isoformat()


def _head(name: str) -> dict[str, Any]:
    return {"model": name, "created_at": moment()}


def _figures(run: Run) -> dict[str, int]:
    """Clients divide by the durations, so none is 0."""
    stages = run.stages()
    total, writing = sum(stages.values()), stages.get("decode", 0)
    before = stages["tokenize"]  # which takes in the wait for a model to load
    seconds = {"total": total, "load": before, "prompt_eval": total - before - writing}
    durations = {
        f"{name}_duration": max(1, round(value * 1e9))
        for name, value in (seconds | {"eval": writing}).items()
    }
    return durations | {"prompt_eval_count": run.prompt_tokens, "eval_count": run.output_tokens}


class _AnswerWriter(Writer):
    stream_type = LINES

    def __init__(self, service: Service, run: Run, request: Any) -> None:
        self._vocabulary, self._run = service.vocabulary, run
        self._name = request.model or run.model
        self._wants_logprobs, self._hides_thoughts = request.logprobs, request.think is False

    def whole(self, deltas: list[Delta]) -> dict[str, Any]:
        return self._chunk(deltas) | self._ending()

    def events(self, deltas: list[Delta]) -> Text:
        chunk = self._chunk(deltas)
        said = chunk.get("message", chunk)
        is_news = any(map(said.get, ("content", "response", "thinking", "tool_calls")))
        return dumps(chunk) + "\n" if is_news or "logprobs" in chunk else ""

    def closing(self) -> Text:
        return json_text(self._chunk([]) | self._ending()), "\n"

    def failure(self, error: RequestError) -> str:
        return failure_line(error)

    def _chunk(self, deltas: list[Delta]) -> dict[str, Any]:
        thought = "" if self._hides_thoughts else "".join(delta.reasoning for delta in deltas)
        said = self._said("".join(delta.content for delta in deltas), thought, deltas)
        chunk = _head(self._name) | said | {"done": False}
        if self._wants_logprobs and (
            tokens := [delta.token for delta in deltas if delta.token.finish_reason != "stop"]
        ):
            chunk["logprobs"] = map(partial(chat_logprob, self._vocabulary), tokens)
        return chunk

    def _said(self, text: str, thought: str, deltas: list[Delta]) -> dict[str, Any]:
        raise NotImplementedError

    def _ending(self) -> dict[str, Any]:
        reason = "length" if self._run.choices[0].finish_reason == "length" else "stop"
        return {"done": True, "done_reason": reason, **_figures(self._run)}


class _OllamaChatWriter(_AnswerWriter):
    def __init__(self, service: Service, run: Run, request: OllamaChatRequest) -> None:
        super().__init__(service, run, request)
        self._calls: list[tuple[str, str, list[str]]] = []  # each one's id, name and pieces

    def _said(self, text: str, thought: str, deltas: list[Delta]) -> dict[str, Any]:
        for piece in (piece for delta in deltas for piece in delta.calls):
            if piece.id:
                self._calls.append((piece.id, piece.name, []))
            self._calls[-1][2].append(piece.arguments)
        calls = self._whole_calls() if deltas and deltas[-1].finish_reason else []
        more = {
            name: value for name, value in (("thinking", thought), ("tool_calls", calls)) if value
        }
        return {"message": {"role": "assistant", "content": text, **more}}

    def _whole_calls(self) -> list[dict[str, Any]]:
        calls = []
        for index, (call_id, name, pieces) in enumerate(self._calls):
            with suppress(ValueError):  # one that the token limit cut short must not be run
                arguments = load_json("".join(pieces).encode())
                function = {"index": index, "name": name, "arguments": arguments}
                calls.append({"id": call_id, "function": function})
        return calls


class _GenerateWriter(_AnswerWriter):
    def __init__(self, service: Service, run: Run, request: OllamaGenerateRequest) -> None:
        super().__init__(service, run, request)
        self._request = request.model_copy(update={"images": []})
        self._answer: list[str] = []

    def _said(self, text: str, thought: str, deltas: list[Delta]) -> dict[str, Any]:
        self._answer.append(text)
        return {"response": text} | ({"thinking": thought} if thought else {})

    def _ending(self) -> dict[str, Any]:
        if self._request.raw:
            return super()._ending()
        context = self._request.context_after("".join(self._answer))
        return super()._ending() | {"context": np.frombuffer(context, np.uint8)}


class _VectorsWriter(Writer):
    def __init__(self, service: Service, run: Run, request: Any) -> None:
        self._run, self._request = run, request

    def whole(self, vectors: list[np.ndarray], /) -> dict[str, Any]:
        if isinstance(self._request, OldEmbedRequest):
            return {"embedding": vectors[0]}
        figures = _figures(self._run)
        return {
            "model": self._request.model or self._run.model,
            "embeddings": (each / max(np.linalg.norm(each), 1e-12) for each in vectors),
            **{name: figures[name] for name in OllamaTimes.model_fields.keys() & figures},
        }


def _may_unload(request: web.Request) -> bool:
    """With a key file there are other tenants, who would lose the model and its caches."""
    return not request.app[SITE].config.api_keys or is_admin(request)


def _keep(request: web.Request, service: Service, body: Any) -> None:
    if _may_unload(request):
        service.activity.keep_for(body.keep_seconds)


class _Ollama(Endpoint):
    """A request with nothing to answer loads its model, or unloads it."""

    async def accept(self, request: web.Request, run: Run, body: Any) -> Delivery:
        if not body.is_empty:
            return await super().accept(request, run, body)
        site, run.streams = request.app[SITE], False
        if body.keep_seconds != 0:
            service = await site.catalog.assign(run, body, (), may_download=is_admin(request))
            _keep(request, service, body)
        elif not _may_unload(request):
            raise RequestError("Only a key with admin: true may unload a model.", 403)
        elif target := (await site.catalog.describe(run.caller, body.model)).target:
            target.service.activity.keep_for(0)
            if site.catalog.library:
                await site.order("unload_expired")
        done = {"done": True, "done_reason": "unload" if body.keep_seconds == 0 else "load"}
        head = _head(body.model or run.model)
        reply = {
            OllamaChatRequest: {**head, "message": {"role": "assistant", "content": ""}, **done},
            OllamaGenerateRequest: {**head, "response": "", **done},
            OllamaEmbedRequest: {"model": head["model"], "embeddings": []},
            OldEmbedRequest: {"embedding": []},
        }[self.body]

        async def deliver(_: web.StreamResponse) -> web.StreamResponse:
            return json_response(reply)

        return deliver

    async def start(self, request: web.Request, service: Service, run: Run, body: Any) -> Delivery:
        _keep(request, service, body)
        try:
            return await super().start(request, service, run, body)
        except RequestError as error:
            is_cut = not isinstance(body, OllamaChatRequest) or body.truncate
            if is_cut or not str(error).startswith(CONTEXT_LENGTH_IS):
                raise
            advice = 'To drop the oldest messages, send "truncate": true.'
            raise RequestError(f"{error} {advice}", param=error.param) from None


_embedding = partial(_Ollama, writer=_VectorsWriter, tasks=("embed",), keeps_body=True)
OLLAMA_CHAT = _Ollama("ollama_chat", "chat-", OllamaChatRequest, _OllamaChatWriter)
OLLAMA_GENERATE = _Ollama("ollama_generate", "generate-", OllamaGenerateRequest, _GenerateWriter)
OLLAMA_EMBED = _embedding("ollama_embed", "embed-", OllamaEmbedRequest)
OLD_EMBED = _embedding("ollama_embed", "embed-", OldEmbedRequest)
