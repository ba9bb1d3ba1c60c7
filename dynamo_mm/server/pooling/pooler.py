"""Has the workers pool a request's inputs, each as a job of its own."""

import asyncio
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from dynamo_mm.errors import RequestError
from dynamo_mm.models.pooling.settings import PoolingSettings
from dynamo_mm.offload import offload, run_bounded
from dynamo_mm.router.interface import Backend
from dynamo_mm.server.pooling.prompts import PoolingPrompts, Wording
from dynamo_mm.server.prompt.builder import BuiltPrompt
from dynamo_mm.server.run import Run
from dynamo_mm.server.schema.pooling import EmbeddingsRequest, Input, PoolingOptions

# One input, or a query and a document.
Group = Sequence[Input | list[int]]

# Enough to fill several steps, and few enough that other requests get in between.
_TEXTS_AT_ONCE = 256
_MEDIA_AT_ONCE = 16
_PROMPT_NAMES = {"query": ("query",), "document": ("document", "passage", "corpus")}
_SIMILARITIES: dict[str, Callable[..., np.ndarray]] = {
    "cosine": lambda a, b: (_unit(a) * _unit(b)).sum(1),
    "dot": lambda a, b: (a * b).sum(1),
    "euclidean": lambda a, b: -np.linalg.norm(a - b, axis=1),
    "manhattan": lambda a, b: -np.abs(a - b).sum(1),
}


class Pooler:
    """Its methods raise `RequestError`. `name` gives an input's JSON path, by its index."""

    def __init__(
        self, settings: PoolingSettings, prompts: PoolingPrompts, backend: Backend
    ) -> None:
        self._settings = settings
        self.prompts = prompts
        self._backend = backend

    @property
    def max_tokens(self) -> int:
        return min(self.prompts.max_tokens, self._backend.max_seq_len)

    def wording(self, options: PoolingOptions, run: Run, role: str | None = None) -> Wording:
        """`role` is query or document, for a checkpoint that has a prompt for it."""
        prompts, name = self._settings.prompts, options.prompt_name
        if name is not None and name not in prompts:
            known = ", ".join(prompts) or "none"
            raise RequestError(
                f"This model has no prompt {name!r}. It has: {known}.", param="prompt_name"
            )
        names = [name] if name is not None else _PROMPT_NAMES.get(role or "", ())
        named = next(
            (prompts[each] for each in names if each in prompts), self._settings.default_prompt
        )
        asked = options.truncate_prompt_tokens
        limit = min(asked, self.max_tokens) if asked and asked > 0 else self.max_tokens
        prompt = named if options.instruction is None else options.instruction
        salt = run.caller.salt(options.cache_salt)
        return Wording(options, prompt, salt, limit, options.truncate or asked is not None)

    async def embed(self, run: Run, request: EmbeddingsRequest) -> np.ndarray:
        given = request.input
        if (given is None) == (not request.messages):
            raise RequestError("Send either input or messages.", param="input")
        role = request.input_type and ("query" if "query" in request.input_type else "document")
        options = request.model_dump(
            include={"add_generation_prompt", "continue_final_message"}, exclude_defaults=True
        )
        wording = replace(
            self.wording(request, run, role),
            special_tokens=request.add_special_tokens,
            template_options=tuple(options.items()),
        )
        if given is None:
            built = await self.prompts.of_messages(request.messages, wording)
            pooled = [await run.inspect(self._backend, built)]
        elif isinstance(given, list) and given and not isinstance(given[0], int):
            inputs: list[Any] = given
            pooled = await self._pool(run, [[each] for each in inputs], wording, "input[{}]".format)
        else:
            one: Any = given
            pooled = await self._pool(run, [[one]], wording, lambda _: "input")
        return await offload(_is_long(pooled), lambda: self._vectors(pooled, request.dimensions))

    async def score(
        self,
        run: Run,
        options: PoolingOptions,
        queries: Sequence[Input],
        documents: Sequence[Input],
    ) -> np.ndarray:
        """There is one query, or one for each document. An embedder gives its similarity."""
        name = "documents[{}]".format
        if self._settings.task == "rerank":
            pairs = list(zip(itertools.cycle(queries), documents))
            rows = await self._pool(run, pairs, self.wording(options, run), name)
            scores = np.array([row[0] for row in rows])
            return (
                np.exp(-np.logaddexp(0, -scores.astype(float)))
                if self._settings.sigmoid
                else scores
            )
        sides = []
        for role, inputs, namer in (
            ("query", queries, lambda _: "query"),
            ("document", documents, name),
        ):
            groups, wording = [[each] for each in inputs], self.wording(options, run, role)
            sides.append(await self._pool(run, groups, wording, namer))
        compare = _SIMILARITIES[self._settings.similarity]
        return await offload(
            _is_long(sides[1]), lambda: compare(*(self._vectors(side, None) for side in sides))
        )

    def _vectors(self, rows: list[np.ndarray], dimensions: int | None) -> np.ndarray:
        pooled = np.stack(rows)
        if dimensions and dimensions > pooled.shape[1]:
            raise RequestError(f"This model has {pooled.shape[1]} dimensions.", param="dimensions")
        vectors = pooled[:, : dimensions or self._settings.dimensions]
        return _unit(vectors) if self._settings.normalizes else vectors

    async def _pool(
        self, run: Run, groups: Sequence[Group], wording: Wording, name: Callable[[int], str]
    ) -> list[np.ndarray]:
        prompts, found = self.prompts, dict[int, np.ndarray]()

        def build_plain() -> dict[int, BuiltPrompt]:
            built = {}
            for index, group in enumerate(groups):
                if prompts.is_plain(group):
                    with _blaming(name(index)):
                        built[index] = prompts.plain(group, wording)
            return built

        async def pool(index: int) -> None:
            group: Any = groups[index]
            with _blaming(name(index)):
                built = ready.pop(index, None) or await prompts.of(group, wording)
                found[index] = await run.inspect(self._backend, built)

        # A text that is too long is refused before any work.
        ready = await asyncio.to_thread(build_plain)
        is_text = all(isinstance(each, str | list) for group in groups for each in group)
        await run_bounded(
            pool,
            range(len(groups)),
            _TEXTS_AT_ONCE if is_text or len(ready) == len(groups) else _MEDIA_AT_ONCE,
        )
        return [found[index] for index in range(len(groups))]


def _is_long(rows: list[np.ndarray]) -> bool:
    return len(rows) > _TEXTS_AT_ONCE


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if error.status != 400:
            raise
        raise RequestError(f"{param}: {error}", param=param) from None
