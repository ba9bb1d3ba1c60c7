"""Has the workers pool a request's inputs, each as a job of its own."""

import asyncio
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dynamo_mm.errors import RequestError
from dynamo_mm.models.pooling.settings import PoolingSettings
from dynamo_mm.offload import offload, run_bounded
from dynamo_mm.router.interface import Backend
from dynamo_mm.serving.ask import Chat, Parts, ScoreAsk, VectorAsk
from dynamo_mm.serving.options import PoolingOptions
from dynamo_mm.serving.pooling.prompts import PoolingPrompts, Tokenized, Wording
from dynamo_mm.serving.run import Events, Run

# One input, or a query and a document.
Group = Sequence[Parts | list[int]]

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
        self._prompts = prompts
        self._backend = backend

    @property
    def max_tokens(self) -> int:
        return min(self._prompts.max_tokens, self._backend.max_seq_len)

    async def start(self, run: Run, ask: VectorAsk | ScoreAsk) -> Events:
        found = await (
            self._embed(run, ask) if isinstance(ask, VectorAsk) else self._score(run, ask)
        )

        async def events() -> Events:
            yield list(found)

        return events()

    def _wording(self, options: PoolingOptions, run: Run, role: str | None = None) -> Wording:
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
        truncates = options.truncate or asked is not None
        return Wording(options, prompt, salt, limit, truncates, options.truncation_side.lower())

    async def _embed(self, run: Run, ask: VectorAsk) -> np.ndarray:
        wording = replace(
            self._wording(ask.options, run, ask.role),
            special_tokens=ask.add_special_tokens,
            template_options=tuple(ask.template_options.items()),
        )
        if isinstance(ask.inputs, Chat):
            built = await self._prompts.of_messages(ask.inputs.messages, wording)
            pooled = [await run.inspect(self._backend, built)]
        else:
            groups = [(each,) for each in ask.inputs.values()]
            pooled = await self._pool(run, groups, wording, list(ask.inputs).__getitem__)
        return await offload(
            _is_long(pooled),
            lambda: self._vectors(pooled, ask.dimensions, ask.options.use_activation),
        )

    async def _score(self, run: Run, ask: ScoreAsk) -> np.ndarray:
        """An embedder gives its similarity."""
        queries, documents, options = ask.queries, ask.documents, ask.options
        if most := ask.document_tokens:
            options = options.model_copy(update={"truncate": True})
            cut = partial(
                self._prompts.cut_parts, tokens=most, side=options.truncation_side.lower()
            )
            documents = await asyncio.to_thread(lambda: list(map(cut, ask.documents)))
        name = "documents[{}]".format
        if self._settings.task == "rerank":
            pairs = list(zip(itertools.cycle(queries), documents))
            rows = await self._pool(run, pairs, self._wording(options, run), name)
            scores = np.array([row[0] for row in rows])
            asked = options.use_activation
            is_squashed = self._settings.sigmoid if asked is None else asked
            return np.exp(-np.logaddexp(0, -scores.astype(float))) if is_squashed else scores
        sides = []
        for role, inputs, namer in (
            ("query", queries, lambda _: "query"),
            ("document", documents, name),
        ):
            groups, wording = [(each,) for each in inputs], self._wording(options, run, role)
            sides.append(await self._pool(run, groups, wording, namer))
        compare = _SIMILARITIES[self._settings.similarity]
        return await offload(
            _is_long(sides[1]), lambda: compare(*(self._vectors(side) for side in sides))
        )

    def _vectors(
        self, rows: list[np.ndarray], dimensions: int | None = None, normalizes: bool | None = None
    ) -> np.ndarray:
        pooled = np.stack(rows)
        if dimensions and dimensions > pooled.shape[1]:
            raise RequestError(f"This model has {pooled.shape[1]} dimensions.", param="dimensions")
        vectors = pooled[:, : dimensions or self._settings.dimensions]
        normalizes = self._settings.normalizes if normalizes is None else normalizes
        return _unit(vectors) if normalizes else vectors

    async def _pool(
        self, run: Run, groups: Sequence[Group], wording: Wording, name: Callable[[int], str]
    ) -> list[np.ndarray]:
        prompts, found = self._prompts, dict[int, np.ndarray]()

        def build_plain() -> dict[int, Tokenized]:
            built = {}
            for index, group in enumerate(groups):
                if prompts.is_plain(group):
                    with _blaming(name(index)):
                        built[index] = prompts.plain(group, wording)
            return built

        async def pool(index: int) -> None:
            group: Any = groups[index]
            with _blaming(name(index)):
                plain = ready.pop(index, None)
                built = prompts.built(plain, wording) if plain else await prompts.of(group, wording)
                found[index] = await run.inspect(self._backend, built)

        # A text that is too long is refused before any work.
        ready = await asyncio.to_thread(build_plain)
        is_text = all(isinstance(each, str) for group in groups for each in group)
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
