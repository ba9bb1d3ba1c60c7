"""One generating request, from its arrival to its line in the log."""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dynamo_mm.errors import RequestError
from dynamo_mm.logs import REQUEST_ID
from dynamo_mm.media.requester import requester
from dynamo_mm.protocol.request import Findings, Prompt, Sampling, Token
from dynamo_mm.router.interface import Backend, Generation, Move, Trace
from dynamo_mm.serving.adapters import Adapter
from dynamo_mm.serving.allowance import OverLimitError
from dynamo_mm.serving.caller import Caller
from dynamo_mm.serving.metrics import Metrics
from dynamo_mm.serving.output.choice import Choice, Delta
from dynamo_mm.serving.prompt.builder import BuiltPrompt
from dynamo_mm.serving.summary import Summary, log

HUNG_UP = 499
_TOKENS_AT_ONCE = 128  # of the backlog that a slow reader leaves, which may be any length
_COUNTS = ("cached_tokens", "cached_tiles", "migrations", "drafted_tokens", "accepted_tokens")
_PREDICTED = ("accepted_prediction_tokens", "rejected_prediction_tokens")
_ERROR_TYPES = {200: "", 404: "not_found", 429: "overload", HUNG_UP: "cancelled", 503: "overload"}

Start = Callable[[Backend, BuiltPrompt, Sequence[Sampling]], Generation]
Events = AsyncGenerator[list[Any], None]  # each `Ask` says of what kind


class Reports(NamedTuple):
    metrics: Metrics  # until the request has named its model
    record_trace: Callable[[Summary], None] | None


def start_generation(
    backend: Backend, built: BuiltPrompt, choices: Sequence[Sampling]
) -> Generation:
    return backend.submit(built.prompt, built.assets, choices, inspection=built.inspection)


class Run:
    """Its owner must call `end`, which frees everything that the request holds."""

    def __init__(
        self, caller: Caller, endpoint: str, id_prefix: str, client_id: str, reports: Reports
    ) -> None:
        self.id = id_prefix + secrets.token_hex(16)
        self.created = int(time.time())
        self.caller = caller
        self.model = ""  # the name that replies give
        self.streams = False
        self.is_detached = False  # it outlives its connection, and another owner ends it
        self.paid_tokens = 0  # that the key was charged for before a takeover
        self.held = ExitStack()  # until its end
        self.start: Start = start_generation
        self.choices: list[Choice] = []
        self.keeps_prompts = False  # for `prompt_of`
        self._prompts: list[Prompt] = []
        self._metrics = metrics = reports.metrics
        self._record_trace = reports.record_trace
        self._endpoint = endpoint
        self._client_id = client_id
        self._generations: list[Generation] = []  # but for those that `inspect` has ended
        self._route = Trace()  # of its first prompt
        self._ended_counts, self._ended_moves = Counter[str](), list[Move]()
        self.prompt_tokens = 0
        self._completed_tokens = 0  # by `complete`, which has no choices to count them
        self._unfinished = 0
        self._has_prediction = False
        self._sampling: Sampling | None = None
        self._media_seconds = 0.0
        self._arrived = time.perf_counter()
        self._submitted = self._first_token = self._last_token = 0.0
        metrics.inflight.inc()
        metrics.queued.inc()

    @property
    def finished(self) -> bool:
        return self._unfinished == 0

    def bind(self, model: str, adapter: Adapter | None, metrics: Metrics, priority: int) -> None:
        REQUEST_ID.set(self.id)
        self.model, self._adapter = model, adapter
        self._standing = requester().standing = replace(self.caller.standing, priority=priority)
        if metrics is not self._metrics:
            self._metrics.inflight.dec()
            self._metrics.queued.dec()
            metrics.inflight.inc()
            metrics.queued.inc()
            self._metrics = metrics

    def submit(
        self,
        backend: Backend,
        built: BuiltPrompt,
        samplings: Sequence[Sampling],
        choices: Sequence[Choice],
    ) -> None:
        """Start one prompt. Every prompt of a request has the same number of choices."""
        now = time.perf_counter()
        built = replace(built, prompt=replace(built.prompt, standing=self._standing))
        if self._adapter:
            built = self._adapter.applied_to(built)
        self._generations.append(self.start(backend, built, samplings))
        self._spend(built.prompt.length)
        self.choices += choices
        self._has_prediction = any(hint.source == "prediction" for hint in built.prompt.hints)
        if self.keeps_prompts:
            self._prompts.append(built.prompt)
        self._unfinished += len(choices)
        self.prompt_tokens += built.prompt.length
        self._media_seconds += built.media_seconds
        if not self._submitted:
            self._route = self._generations[0].trace
            self._submitted, self._sampling = now, next(iter(samplings), None)
            self._metrics.active.inc()
            self._metrics.images.observe(built.modalities.count("image"))
            self._metrics.videos.observe(built.modalities.count("video"))

    async def deltas(self) -> AsyncGenerator[list[Delta], None]:
        """Yield what has arrived, until every choice has ended. Refusals come before any."""
        generations, choices, metrics = self._generations, self.choices, self._metrics
        meter = metrics.output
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
            now = time.perf_counter()
            if self._first_token:
                steps = len(deltas) // len(choices) or 1
                meter.observe_gap((now - self._last_token) / steps)
            else:
                self._note_first_token(now, generations[0])
            self._last_token = now
            meter.tokens += len(deltas)
            self._spend(len(deltas))
            yield deltas
            if not self._unfinished:
                return
        raise _incomplete()

    async def complete(
        self, backend: Backend, built: BuiltPrompt, samplings: Sequence[Sampling]
    ) -> tuple[list[list[Token]], Findings | None]:
        """Each choice's tokens, for a request whose later prompts depend on earlier answers."""
        self.submit(backend, built, samplings, ())
        generation = self._generations[-1]
        answers: list[list[Token]] = [[] for _ in samplings]
        async for pairs in generation:
            self._last_token = time.perf_counter()
            if not self._first_token:
                self._note_first_token(self._last_token, generation)
            self._completed_tokens += len(pairs)
            self._metrics.output.tokens += len(pairs)
            self._spend(len(pairs))
            for index, token in pairs:
                answers[index].append(token)
        if not all(tokens and tokens[-1].finish_reason for tokens in answers):
            raise _incomplete()
        return answers, generation.findings

    async def inspect(self, backend: Backend, built: BuiltPrompt) -> np.ndarray:
        """What a prompt is pooled to."""
        self.submit(backend, built, (), ())
        generation = self._generations[-1]
        async for _ in generation:
            pass
        generation.close()
        self._generations.remove(generation)  # thousands would make the collector hold the loop
        self._ended_counts.update({name: getattr(generation.trace, name) for name in _COUNTS})
        self._ended_moves += generation.trace.moves
        self._last_token = time.perf_counter()
        if not self._first_token:
            self._note_first_token(self._last_token, generation)
        if not isinstance(generation.findings, np.ndarray):
            raise _incomplete()
        return generation.findings

    def prompt_of(self, choice: int) -> tuple[Prompt, Findings | None]:
        number = choice * len(self._prompts) // len(self.choices)
        return self._prompts[number], self._generations[number].findings

    def usage(self) -> dict[str, Any]:
        generated = sum(choice.tokens for choice in self.choices)
        reasoning = sum(choice.reasoning_tokens for choice in self.choices)
        predicted = {name: self._total(name) for name in _PREDICTED if self._has_prediction}
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": self.prompt_tokens + generated,
            "prompt_tokens_details": {"cached_tokens": self._total("cached_tokens")},
            "completion_tokens_details": {"reasoning_tokens": reasoning, **predicted},
        }

    def extension(self, wanted: Sequence[str]) -> dict[str, Any]:
        """The `nvext` field of a reply. Of several prompts, the first gives route and stages."""
        if not wanted:
            return {}
        trace = self._route
        route = {
            "prefill_worker_id": trace.prefill_worker_id,
            "decode_worker_id": trace.decode_worker_id,
            "encode_worker_ids": trace.encode_worker_ids,
        }
        seconds = {
            **self._stages(),
            "ttft": self._first_token - self._arrived,
            "total_time": self._last_token - self._arrived,
        }
        timing = {f"{name}_ms": round(value * 1000, 3) for name, value in seconds.items()}
        timing |= {name: self._total(name) for name in _COUNTS}
        known = {"worker_id": route, "timing": timing}
        return {"nvext": {name: known[name] for name in wanted}}

    def end(self, failure: RequestError | None = None) -> None:
        status, reason = (failure.status, str(failure)) if failure else (200, "")
        for generation in self._generations:
            generation.close()
        self.held.close()
        metrics = self._metrics
        seconds = time.perf_counter() - self._arrived
        generated = self._completed_tokens + sum(choice.tokens for choice in self.choices)
        error_type = _ERROR_TYPES.get(status, "validation" if status < 500 else "internal")
        if isinstance(failure, OverLimitError):  # more workers would not help
            error_type = "rate_limit"
        metrics.count_request(self._endpoint, self.streams, error_type)
        used = {"prompt": self.prompt_tokens, "cached": self._total("cached_tokens")}
        used["output"] = generated
        metrics.count_usage(self.caller.tenant, status, used)
        metrics.inflight.dec()
        metrics.duration.observe(seconds)
        if self._submitted:
            metrics.active.dec()
            metrics.migrations.inc(self._total("migrations"))
        if self._first_token:
            metrics.input_length.observe(self.prompt_tokens)
            metrics.output_length.observe(generated)
            metrics.cached_tokens.observe(self._total("cached_tokens"))
        else:
            metrics.queued.dec()
        if error_type == "overload":
            metrics.rejections.inc()
        elif error_type == "cancelled":
            metrics.cancellations.inc()
            metrics.disconnected.inc()
        if self._record_trace or log.isEnabledFor(logging.INFO):
            summary = self._summary(status, reason, seconds, used)
            summary.write_log()
            if self._record_trace:
                self._record_trace(summary)

    def _spend(self, tokens: int) -> None:
        if self.caller.allowance:
            paid = min(tokens, self.paid_tokens)
            self.paid_tokens -= paid
            self.caller.allowance.spend(tokens - paid)

    def _note_first_token(self, now: float, generation: Generation) -> None:
        self._first_token = now
        self._metrics.queued.dec()
        self._metrics.first_token.observe(now - self._arrived)
        self._metrics.count_stages(generation.trace)

    def _stages(self) -> dict[str, float]:
        """Seconds, of the first prompt. A request that ends early has the stages that it began."""
        now = time.perf_counter()
        prepared = (self._submitted or now) - self._arrived
        stages = {"fetch": self._media_seconds, "tokenize": prepared - self._media_seconds}
        if not self._first_token:
            return stages | {"queue": now - (self._submitted or now)}
        trace = self._route
        worked = trace.encode_seconds + trace.prefill_seconds + trace.transfer_seconds
        return stages | {
            # This takes in the token's wait for our own loop, so that the stages add up.
            "queue": max(0.0, self._first_token - self._submitted - worked),
            "encode": trace.encode_seconds,
            "prefill": trace.prefill_seconds,
            "transfer": trace.transfer_seconds,
            "decode": self._last_token - self._first_token,
        }

    def _summary(self, status: int, reason: str, seconds: float, tokens: dict[str, int]) -> Summary:
        moves = [move for generation in self._generations for move in generation.trace.moves]
        return Summary(
            id=self.id,
            client_id=self._client_id,
            endpoint=self._endpoint,
            model=self.model,
            caller=self.caller,
            status=status,
            reason=reason,
            arrived=self._arrived,
            seconds=seconds,
            first_token_seconds=self._first_token - self._arrived if self._first_token else None,
            stages=self._stages(),
            route=self._route,
            moves=self._ended_moves + moves,
            tokens=tokens,
            sampling=self._sampling,
            finish_reasons=[
                choice.finish_reason for choice in self.choices if choice.finish_reason
            ],
        )

    def _total(self, name: str) -> int:
        return self._ended_counts[name] + sum(
            getattr(each.trace, name) for each in self._generations
        )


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
