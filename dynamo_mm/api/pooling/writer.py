"""The replies of `/v1/embeddings`, `/v1/rerank` and `/score`."""

import base64
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np

from dynamo_mm.api.common.replies import ReplySchema
from dynamo_mm.api.http.endpoint import Endpoint, Writer
from dynamo_mm.api.pooling.body import (
    CohereRerankRequest,
    EmbeddingsRequest,
    RerankRequest,
    ScoreRequest,
)
from dynamo_mm.serving.run import Run
from dynamo_mm.serving.service import Service


class Pooled(ReplySchema):
    id: str
    model: str
    usage: dict[Literal["prompt_tokens", "total_tokens"], int]


class Embedding(ReplySchema):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(Pooled):
    object: Literal["list"]
    data: list[Embedding]


class Ranked(ReplySchema):
    index: int
    relevance_score: float
    document: dict[str, Any] | None = None


class Ranking(Pooled):
    results: list[Ranked]


class PairScore(ReplySchema):
    object: Literal["score"]
    index: int
    score: float


class ScoreList(Pooled):
    object: Literal["list"]
    data: list[PairScore]


class _PooledWriter(Writer):
    def __init__(self, service: Service, run: Run, request: Any) -> None:
        self._run, self._request = run, request

    def _reply(self, **fields: Any) -> dict[str, Any]:
        run = self._run
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), run.prompt_tokens)
        return {"id": run.id, "created": run.created, "model": run.model, **fields, "usage": usage}

    def _list(self, kind: str, values: Iterable[Any]) -> dict[str, Any]:
        data = ({"object": kind, "index": index, kind: each} for index, each in enumerate(values))
        return self._reply(object="list", data=data)


class _EmbeddingsWriter(_PooledWriter):
    def whole(self, vectors: list[np.ndarray], /) -> dict[str, Any]:
        if self._request.encoding_format == "float":
            return self._list("embedding", vectors)
        packed = (base64.b64encode(each.astype("<f4").tobytes()).decode() for each in vectors)
        return self._list("embedding", packed)


class _ScoresWriter(_PooledWriter):
    def whole(self, scores: list[float], /) -> dict[str, Any]:
        return self._list("score", map(float, scores))


class _RankingWriter(_PooledWriter):
    def whole(self, scores: list[float], /) -> dict[str, Any]:
        best = sorted(range(len(scores)), key=lambda index: -scores[index])
        # A list, because one document may be too long to word at once.
        results = [
            self._result(index, scores[index]) for index in best[: self._request.top_n or None]
        ]
        return self._reply(results=results)

    def _result(self, index: int, score: float) -> dict[str, Any]:
        result: dict[str, Any] = {"index": index, "relevance_score": float(score)}
        if self._request.return_documents:
            given = self._request.documents[index]
            is_text = isinstance(given, str)
            result["document"] = (
                {"text": given} if is_text else given.model_dump(exclude_defaults=True)
            )
        return result


_SCORING = ("rerank", "embed")
_pooling = partial(Endpoint, keeps_body=True)
EMBEDDINGS = _pooling("embeddings", "embeddings-", EmbeddingsRequest, _EmbeddingsWriter, ("embed",))
RERANK = _pooling("rerank", "rerank-", RerankRequest, _RankingWriter, _SCORING)
COHERE_RERANK = replace(RERANK, body=CohereRerankRequest)
SCORE = _pooling("score", "score-", ScoreRequest, _ScoresWriter, _SCORING)
