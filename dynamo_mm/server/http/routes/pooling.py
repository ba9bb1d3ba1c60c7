"""`POST /v1/embeddings`, `/v1/rerank` and `/score`."""

import base64
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from dynamo_mm.errors import RequestError
from dynamo_mm.offload import offload
from dynamo_mm.server.catalog import Catalog
from dynamo_mm.server.http.routes.accounting import serve_run
from dynamo_mm.server.http.wire import read_body, send_json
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

_INLINE_RESULTS = 1024
_Fields = dict[str, Any]


@dataclass(frozen=True)
class PoolingEndpoint:
    name: str
    tasks: tuple[str, ...]
    body: type[PoolingOptions]
    answer: Callable[[Pooler, Run, Any], Awaitable[_Fields]]  # takes the body

    async def serve(self, catalog: Catalog, request: web.Request) -> web.StreamResponse:
        async def answer(run: Run, stream: web.StreamResponse) -> web.StreamResponse:
            catalog.choose(run.caller, None, self.tasks)
            body = await read_body(request, self.body)
            pooler = run.choose_model(body, self.tasks).pooler
            assert pooler is not None
            fields = await self.answer(pooler, run, body)
            usage = dict.fromkeys(("prompt_tokens", "total_tokens"), run.prompt_tokens)
            head = {"id": run.id, "created": run.created, "model": run.model}
            return await send_json(request, head | fields | {"usage": usage}, stream)

        return await serve_run(request, catalog, self.name, f"{self.name}-", answer)


async def _embed(pooler: Pooler, run: Run, request: EmbeddingsRequest) -> _Fields:
    vectors: Iterable[Any] = await pooler.embed(run, request)
    if request.encoding_format == "base64":
        vectors = (base64.b64encode(each.astype("<f4").tobytes()).decode() for each in vectors)
    data = ({"object": "embedding", "index": i, "embedding": v} for i, v in enumerate(vectors))
    return {"object": "list", "data": data}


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
    # A list, because a document may be too long to word at once.
    return {"results": await offload(len(best) > _INLINE_RESULTS, lambda: list(map(result, best)))}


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
    data = ({"object": "score", "index": i, "score": score} for i, score in enumerate(scores))
    return {"object": "list", "data": data}


EMBEDDINGS = PoolingEndpoint("embeddings", ("embed",), EmbeddingsRequest, _embed)
RERANK = PoolingEndpoint("rerank", ("rerank", "embed"), RerankRequest, _rerank)
SCORE = PoolingEndpoint("score", ("rerank", "embed"), ScoreRequest, _score)
