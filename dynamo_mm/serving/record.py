"""What is known of a request, and how it is told: in the reply, the metrics and the log."""

import json
import logging
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from dynamo_mm.errors import RequestError
from dynamo_mm.logs import about
from dynamo_mm.protocol.request import Sampling
from dynamo_mm.protocol.status import FETCHED, FETCHED_TOKENS
from dynamo_mm.router.interface import Move, Trace
from dynamo_mm.serving.allowance import OverLimitError
from dynamo_mm.serving.caller import Caller
from dynamo_mm.serving.metrics import Metrics
from dynamo_mm.serving.output.choice import Choice
from dynamo_mm.serving.prompt.builder import BuiltPrompt

log = logging.getLogger("dynamo_mm.requests")

HUNG_UP = 499
_COUNTS = ("cached_tokens", "cached_tiles", "migrations", "drafted_tokens", "accepted_tokens")
_PREDICTED = ("accepted_prediction_tokens", "rejected_prediction_tokens")
_ERROR_TYPES = {
    200: "",
    401: "authentication",
    404: "not_found",
    429: "overload",
    HUNG_UP: "cancelled",
    503: "overload",
}


class RunRecord:
    """Its moments are those of `time.perf_counter`, and 0 until they have come."""

    def __init__(
        self, caller: Caller, endpoint: str, id_prefix: str, client_id: str, metrics: Metrics
    ) -> None:
        self.id = id_prefix + secrets.token_hex(16)
        self.created = int(time.time())
        self.caller, self.endpoint, self._client_id = caller, endpoint, client_id
        self.model = ""  # the name that replies give
        self.streams = False
        self.choices: list[Choice] = []
        self.prompt_tokens = self.output_tokens = 0
        self.route = Trace()  # of its first prompt, as is the sampling
        self.sampling: Sampling | None = None
        self.moves: list[Move] = []  # of the prompts that are settled
        self.status, self.reason = 200, ""
        self.arrived = time.perf_counter()
        self.first_token = self._submitted = self._last_token = self._media_seconds = 0.0
        self._traces: dict[int, Trace] = {}  # that may still grow, by their `id`
        self._settled = Counter[str]()
        self._has_prediction = False
        self._metrics = metrics  # the first model's, until the request has named its own
        self._count_waiting(1)

    def usage(self) -> dict[str, Any]:
        reasoning = sum(choice.reasoning_tokens for choice in self.choices)
        predicted = {name: self.total(name) for name in _PREDICTED if self._has_prediction}
        generated = sum(choice.tokens for choice in self.choices)
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": self.prompt_tokens + generated,
            "prompt_tokens_details": {
                "cached_tokens": self.total("cached_tokens"),
                **self.fetched(FETCHED_TOKENS),
            },
            "completion_tokens_details": {"reasoning_tokens": reasoning, **predicted},
        }

    def extension(self, wanted: Sequence[str]) -> dict[str, Any]:
        """The `nvext` field of a reply. Of several prompts, the first gives route and stages."""
        if not wanted:
            return {}
        workers = ("prefill_worker_id", "decode_worker_id", "encode_worker_ids")
        seconds = {
            **self.stages(),
            "ttft": self.first_token - self.arrived,
            "total_time": self._last_token - self.arrived,
        }
        timing = {f"{name}_ms": round(value * 1000, 3) for name, value in seconds.items()}
        timing |= {name: self.total(name) for name in _COUNTS} | self.fetched(FETCHED)
        known = {
            "worker_id": {name: getattr(self.route, name) for name in workers},
            "timing": timing,
        }
        return {"nvext": {name: known[name] for name in wanted}}

    def stages(self) -> dict[str, float]:
        """Seconds, of the first prompt. A request that ends early has the stages that it began."""
        now, trace = time.perf_counter(), self.route
        prepared = (self._submitted or now) - self.arrived
        stages = {"fetch": self._media_seconds, "tokenize": prepared - self._media_seconds}
        if not self.first_token:
            return stages | {"queue": now - (self._submitted or now)}
        worked = trace.encode_seconds + trace.prefill_seconds + trace.transfer_seconds
        return stages | {
            # This takes in the token's wait for our own loop, so that the stages add up.
            "queue": max(0.0, self.first_token - self._submitted - worked),
            "encode": trace.encode_seconds,
            "prefill": trace.prefill_seconds,
            "transfer": trace.transfer_seconds,
            "decode": self._last_token - self.first_token,
        }

    def total(self, name: str) -> int:
        """Of a count that each prompt's `Trace` has."""
        return self._settled[name] + sum(getattr(each, name) for each in self._traces.values())

    def fetched(self, names: Sequence[str]) -> dict[str, int]:
        """Those of the hits' parts that are not 0."""
        counts = self._settled.copy()
        for trace in self._traces.values():
            counts.update(trace.fetched)
        return {name: counts[name] for name in names if counts[name]}

    def _count_waiting(self, change: int) -> None:
        self._metrics.inflight.inc(change)
        self._metrics.queued.inc(change)

    def _note_model(self, model: str, metrics: Metrics) -> None:
        self._count_waiting(-1)
        self.model, self._metrics = model, metrics
        self._count_waiting(1)

    def _note_prompt(
        self, built: BuiltPrompt, samplings: Sequence[Sampling], trace: Trace, sent: float
    ) -> None:
        self._traces[id(trace)] = trace
        self._has_prediction = any(hint.source == "prediction" for hint in built.prompt.hints)
        self.prompt_tokens += built.prompt.length
        self._media_seconds += built.media_seconds
        if not self._submitted:
            self._submitted, self.route, self.sampling = sent, trace, next(iter(samplings), None)
            self._metrics.active.inc()
            self._metrics.images.observe(built.modalities.count("image"))
            self._metrics.videos.observe(built.modalities.count("video"))

    def _note_tokens(self, count: int, trace: Trace) -> None:
        now, metrics = time.perf_counter(), self._metrics
        if not self.first_token:
            self.first_token = now
            metrics.queued.dec()
            metrics.first_token.observe(now - self.arrived)
            metrics.count_stages(trace)
        elif self.choices:  # only their tokens stream
            metrics.output.observe_gap((now - self._last_token) / (count // len(self.choices) or 1))
        self._last_token = now
        self.output_tokens += count
        metrics.output.tokens += count

    def _settle(self, trace: Trace) -> None:
        """Keeps only its sums: thousands of traces would make the collector hold the loop."""
        del self._traces[id(trace)]
        self._settled.update({name: getattr(trace, name) for name in (*_COUNTS, *_PREDICTED)})
        self._settled.update(trace.fetched)
        self.moves += trace.moves

    def _note_end(self, failure: RequestError | None) -> None:
        if failure:
            self.status, self.reason = failure.status, str(failure)
        for trace in list(self._traces.values()):
            self._settle(trace)
        metrics, status, cached = self._metrics, self.status, self.total("cached_tokens")
        seconds = time.perf_counter() - self.arrived
        error_type = _ERROR_TYPES.get(status, "validation" if status < 500 else "internal")
        if isinstance(failure, OverLimitError):  # more workers would not help
            error_type = "rate_limit"
        metrics.count_request(self.endpoint, self.streams, error_type)
        used = {"prompt": self.prompt_tokens, "cached": cached, "output": self.output_tokens}
        metrics.count_usage(self.caller.tenant, status, used)
        metrics.inflight.dec()
        metrics.duration.observe(seconds)
        if self._submitted:
            metrics.active.dec()
            metrics.migrations.inc(len(self.moves))
        if self.first_token:
            metrics.input_length.observe(self.prompt_tokens)
            metrics.output_length.observe(self.output_tokens)
            metrics.cached_tokens.observe(cached)
        else:
            metrics.queued.dec()
        if error_type == "overload":
            metrics.rejections.inc()
        elif error_type == "cancelled":
            metrics.cancellations.inc()
            metrics.disconnected.inc()
        if log.isEnabledFor(logging.INFO):
            self._write_log(seconds)

    def _write_log(self, seconds: float) -> None:
        figures: dict[str, object] = {"status": self.status, "total_ms": round(seconds * 1000)}
        if self.first_token:
            figures |= {
                "ttft_ms": round((self.first_token - self.arrived) * 1000),
                "prompt_tokens": self.prompt_tokens,
                "cached_tokens": self.total("cached_tokens"),
                **self.fetched(FETCHED),
                "completion_tokens": self.output_tokens,
                "prefill": self.route.prefill_worker_id,
                "decode": self.route.decode_worker_id,
                "migrations": len(self.moves),
            }
        whose = {"model": self.model, "tenant": self.caller.tenant[:128]}
        texts = whose | {"request_id": self._client_id, "error": self.reason}
        words = [f"{name}={figure}" for name, figure in figures.items()]
        # Quoting keeps a client's text on this one line.
        words += [f"{name}={json.dumps(text)}" for name, text in texts.items() if text]
        extra = about(
            self.id, **figures, **whose, client_request_id=self._client_id, error=self.reason
        )
        log.info(" ".join([self.id, *words]), extra=extra)
