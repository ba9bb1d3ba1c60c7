"""Drives one request's prompts through a backend."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from dynamo_mm.errors import RequestError
from dynamo_mm.logs import REQUEST_ID
from dynamo_mm.media.requester import requester
from dynamo_mm.protocol.request import Findings, Prompt, Sampling, Token
from dynamo_mm.router.interface import Backend, Generation
from dynamo_mm.serving.adapters import Adapter
from dynamo_mm.serving.caller import Caller
from dynamo_mm.serving.metrics import Metrics
from dynamo_mm.serving.output.choice import Choice, Delta
from dynamo_mm.serving.prompt.builder import BuiltPrompt
from dynamo_mm.serving.record import RunRecord

_TOKENS_AT_ONCE = 128  # of the backlog that a slow reader leaves, which may be any length

Start = Callable[[Backend, BuiltPrompt, Sequence[Sampling]], Generation]
Events = AsyncGenerator[list[Any], None]  # each `Ask` says of what kind


def start_generation(
    backend: Backend, built: BuiltPrompt, choices: Sequence[Sampling]
) -> Generation:
    return backend.submit(built.prompt, built.assets, choices, inspection=built.inspection)


class Run(RunRecord):
    """Its owner must call `end`, which frees everything that the request holds."""

    def __init__(
        self, caller: Caller, endpoint: str, id_prefix: str, client_id: str, metrics: Metrics
    ) -> None:
        super().__init__(caller, endpoint, id_prefix, client_id, metrics)
        self.is_detached = False  # it outlives its connection, and another owner ends it
        self.paid_tokens = 0  # that the key was charged for before a takeover
        self.held = ExitStack()  # until it has ended and been reported
        self.start: Start = start_generation
        self.keeps_prompts = False  # for `prompt_of`
        self._prompts: list[Prompt] = []
        self._generations: list[Generation] = []  # but for those that `complete` has ended
        self._unfinished = 0

    @property
    def finished(self) -> bool:
        return self._unfinished == 0

    def bind(self, model: str, adapter: Adapter | None, metrics: Metrics, priority: int) -> None:
        REQUEST_ID.set(self.id)
        self._note_model(model, metrics)
        self._adapter = adapter
        self._standing = requester().standing = replace(self.caller.standing, priority=priority)

    def submit(
        self,
        backend: Backend,
        built: BuiltPrompt,
        samplings: Sequence[Sampling],
        choices: Sequence[Choice],
    ) -> Generation:
        """Start one prompt. Every prompt of a request has the same number of choices."""
        now = time.perf_counter()
        built = replace(built, prompt=replace(built.prompt, standing=self._standing))
        if self._adapter:
            built = self._adapter.applied_to(built)
        self._generations.append(generation := self.start(backend, built, samplings))
        self._spend(built.prompt.length)
        self._note_prompt(built, samplings, generation.trace, now)
        self.choices += choices
        self._unfinished += len(choices)
        if self.keeps_prompts:
            self._prompts.append(built.prompt)
        return generation

    async def deltas(self) -> AsyncGenerator[list[Delta], None]:
        """Yield what has arrived, until every choice has ended. Refusals come before any."""
        generations, choices = self._generations, self.choices
        each = len(choices) // len(generations)
        batches = aiter(generations[0]) if len(generations) == 1 else _merge(generations, each)
        async for pairs in _in_portions(batches):
            deltas = []
            for index, token in pairs:
                choice = choices[index]
                if choice.finish_reason:
                    continue
                deltas.append(choice.feed(token))
                if choice.finish_reason:
                    self._unfinished -= 1
                    if token.finish_reason is None:
                        generations[index // each].stop(index % each)
            if not deltas:
                continue
            self._note_tokens(len(deltas), self.route)
            self._spend(len(deltas))
            yield deltas
            if not self._unfinished:
                return
        raise _incomplete()

    async def complete(
        self, backend: Backend, built: BuiltPrompt, samplings: Sequence[Sampling]
    ) -> tuple[list[list[Token]], Findings | None]:
        """Each choice's tokens, for a request whose later prompts depend on earlier answers."""
        generation = self.submit(backend, built, samplings, ())
        answers: list[list[Token]] = [[] for _ in samplings]
        async for pairs in generation:
            self._note_tokens(len(pairs), generation.trace)
            self._spend(len(pairs))
            for index, token in pairs:
                answers[index].append(token)
        self._note_tokens(0, generation.trace)  # a prompt that is pooled has had none
        generation.close()
        self._generations.remove(generation)
        self._settle(generation.trace)
        if not all(tokens and tokens[-1].finish_reason for tokens in answers):
            raise _incomplete()
        return answers, generation.findings

    async def inspect(self, backend: Backend, built: BuiltPrompt) -> np.ndarray:
        """What a prompt is pooled to."""
        _, findings = await self.complete(backend, built, ())
        if not isinstance(findings, np.ndarray):
            raise _incomplete()
        return findings

    def prompt_of(self, choice: int) -> tuple[Prompt, Findings | None]:
        number = choice * len(self._prompts) // len(self.choices)
        return self._prompts[number], self._generations[number].findings

    def end(self, failure: RequestError | None = None) -> None:
        with self.held:
            for generation in self._generations:
                generation.close()
            self._note_end(failure)

    def _spend(self, tokens: int) -> None:
        if self.caller.allowance:
            paid = min(tokens, self.paid_tokens)
            self.paid_tokens -= paid
            self.caller.allowance.spend(tokens - paid)


def _incomplete() -> RequestError:
    return RequestError("The answer ended before it was complete.", 500)


async def _in_portions(
    batches: AsyncIterator[list[tuple[int, Token]]],
) -> AsyncIterator[list[tuple[int, Token]]]:
    async for pairs in batches:
        yield pairs[:_TOKENS_AT_ONCE]
        for start in range(_TOKENS_AT_ONCE, len(pairs), _TOKENS_AT_ONCE):
            await asyncio.sleep(0)
            yield pairs[start : start + _TOKENS_AT_ONCE]


async def _merge(
    generations: Sequence[Generation], each: int
) -> AsyncIterator[list[tuple[int, Token]]]:
    """Join several prompts' tokens, starting once every prompt has been accepted."""
    sources = [aiter(generation) for generation in generations]

    def read(source: int) -> asyncio.Future[Any]:
        reading = asyncio.ensure_future(anext(sources[source], None))
        reading.add_done_callback(lambda done: done.cancelled() or done.exception())
        return reading

    readings = {read(source): source for source in range(len(sources))}
    until = asyncio.FIRST_EXCEPTION
    try:
        while readings:
            done, _ = await asyncio.wait(readings, return_when=until)
            until = asyncio.FIRST_COMPLETED
            pairs = []
            for reading in done:
                source = readings.pop(reading)
                if (batch := reading.result()) is not None:
                    pairs += [(source * each + choice, token) for choice, token in batch]
                    readings[read(source)] = source
            yield pairs
    finally:
        for reading in readings:
            reading.cancel()
