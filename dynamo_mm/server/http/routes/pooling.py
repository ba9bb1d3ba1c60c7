"""`POST /v1/embeddings`, `/v1/rerank` and `/score`."""

import base64
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from dynamo_mm.errors import RequestError
from dynamo_mm.offload import offload
from dynamo_mm.server.catalog import Catalog
from dynamo_mm.server.http.routes.accounting import serve_run
from dynamo_mm.server.http.wire import dumps, read_body
from dynamo_mm.server.pooling.pooler import Pooler
from dynamo_mm.server.run import Run
from dynamo_mm.server.schema.pooling import (
    EmbeddingsRequest,
    Input,
    Mixed,
    PoolingOptions,
    RerankRequest,
    ScoreRequest,
)

_INLINE_INPUTS = 16
# Words the reply's list, which may be long.
_Fields = Callable[[], dict[str, Any]]


@dataclass(frozen=True)
class PoolingEndpoint:
    name: str
    tasks: tuple[str, ...]
    body: type[PoolingOptions]
    answer: Callable[[Pooler, Run, Any], Awaitable[_Fields]]  # takes the body

    async def serve(self, catalog: Catalog, request: web.Request) -> web.StreamResponse:
        async def answer(run: Run, _: web.StreamResponse) -> web.Response:
            catalog.choose(run.caller, None, self.tasks)
            body = await read_body(request, self.body)
            pooler = run.choose_model(body, self.tasks).pooler
            assert pooler is not None
            word = await self.answer(pooler, run, body)
            usage = dict.fromkeys(("prompt_tokens", "total_tokens"), run.prompt_tokens)
            head = {"id": run.id, "created": run.created, "model": run.model}
            text = await offload(
                run.prompts > _INLINE_INPUTS, lambda: dumps(head | word() | {"usage": usage})
            )
            return web.Response(body=text.encode(), content_type="application/json")

        return await serve_run(request, catalog, self.name, f"{self.name}-", answer)


async def _embed(pooler: Pooler, run: Run, request: EmbeddingsRequest) -> _Fields:
    vectors = (await pooler.embed(run, request)).astype("<f4")

    def word() -> dict[str, Any]:
        as_text = request.encoding_format == "base64"
        values = (
            base64.b64encode(v.tobytes()).decode() if as_text else v.tolist() for v in vectors
        )
        data = [{"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(values)]
        return {"object": "list", "data": data}

    return word


async def _rerank(pooler: Pooler, run: Run, request: RerankRequest) -> _Fields:
    documents = request.documents
    if most := request.max_tokens_per_doc:
        documents = await offload(
            True, lambda: [_cut(pooler, each, most) for each in request.documents]
        )
        request.truncate = True
    scores = (await pooler.score(run, request, [request.query], documents)).tolist()

    def result(index: int) -> dict[str, Any]:
        fields = {"index": index, "relevance_score": scores[index]}
        if request.return_documents:
            given = request.documents[index]
            as_given = (
                {"text": given}
                if isinstance(given, str)
                else given.model_dump(exclude_defaults=True)
            )
            fields["document"] = as_given
        return fields

    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: request.top_n or None]
    return lambda: {"results": list(map(result, best))}


def _cut(pooler: Pooler, document: Input, tokens: int) -> Input:
    if isinstance(document, str):
        return pooler.prompts.cut(document, tokens)
    return Mixed(content=pooler.prompts.cut_parts(document.parts, tokens))


async def _score(pooler: Pooler, run: Run, request: ScoreRequest) -> _Fields:
    queries, documents = (
        s if isinstance(s, list) else [s] for s in (request.queries, request.documents)
    )
    if len(queries) not in (1, len(documents)):
        raise RequestError("Send one query, or one for each document.", param="queries")
    scores = (await pooler.score(run, request, queries, documents)).tolist()
    data = [{"object": "score", "index": i, "score": score} for i, score in enumerate(scores)]
    return lambda: {"object": "list", "data": data}


EMBEDDINGS = PoolingEndpoint("embeddings", ("embed",), EmbeddingsRequest, _embed)
RERANK = PoolingEndpoint("rerank", ("embed", "rerank"), RerankRequest, _rerank)
SCORE = PoolingEndpoint("score", ("embed", "rerank"), ScoreRequest, _score)
