"""Prometheus metrics, under NVIDIA Dynamo's names where it has them."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import (
    CounterMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.utils import floatToGoString

from dynamo_mm.router.interface import Trace

PREFIX = "dynamo_frontend_"
OTHER_TENANTS = "(other)"
_SECONDS = (
    0.001,
    0.0025,
    0.005,
    0.01,
    0.025,
    0.05,
    0.1,
    0.25,
    0.5,
    1,
    2.5,
    5,
    10,
    30,
    60,
    120,
    300,
)
_TOKENS = (0, *(2**power for power in range(3, 19)))
_ITEMS = (0, 1, 2, 4, 8, 16, 32, 64)
_MOST_TENANTS = 1024  # a header can name any number


class TokenMeter:
    """The two metrics that every token moves. Only the event loop touches them, so they do
    without the library's locks, which cost more than turning the token into text.
    """

    def __init__(self, model: str) -> None:
        self.tokens = 0
        self._model = model
        self._gaps = [0] * (len(_SECONDS) + 1)
        self._seconds = 0.0

    def observe_gap(self, seconds: float) -> None:
        self._gaps[bisect_left(_SECONDS, seconds)] += 1
        self._seconds += seconds

    def collect(self) -> Iterator[Metric]:
        tokens = CounterMetricFamily(PREFIX + "output_tokens", "Generated tokens", labels=["model"])
        tokens.add_metric([self._model], self.tokens)
        yield tokens
        gaps = HistogramMetricFamily(
            PREFIX + "inter_token_latency_seconds", "Token gaps", labels=["model"]
        )
        bounds = map(floatToGoString, (*_SECONDS, "inf"))
        gaps.add_metric(
            [self._model], list(zip(bounds, accumulate(self._gaps), strict=True)), self._seconds
        )
        yield gaps


class Metrics:
    """Of the requests for one model."""

    def __init__(self, model: str) -> None:
        self.registry = CollectorRegistry()
        self._model = model
        self._tenants: set[str] = set()
        self.output = TokenMeter(model)

        self._requests = Counter(
            PREFIX + "requests",
            "Requests that have ended",
            ["model", "endpoint", "request_type", "status", "error_type"],
            registry=self.registry,
        )
        self._stages = Counter(
            PREFIX + "stage_seconds",
            "Time before first tokens, by stage",
            ["model", "stage"],
            registry=self.registry,
        )
        self._tenant_requests, self._tenant_tokens = (
            Counter(PREFIX + name, text, ["model", "tenant", label], registry=self.registry)
            for name, text, label in (
                ("tenant_requests", "Requests that have ended, by HTTP status", "status"),
                ("tenant_tokens", "Prompt, cached and output tokens", "kind"),
            )
        )
        self.migrations = self._add(Counter, "model_migration", "Moves to another worker")
        self.cancellations = self._add(Counter, "model_cancellation", "Requests that were hung up")
        self.rejections = self._add(Counter, "model_rejection", "Refusals for lack of capacity")
        self.inflight = self._add(Gauge, "inflight_requests", "Requests in the frontend")
        self.active = self._add(Gauge, "active_requests", "Requests handed to the router")
        self.queued = self._add(Gauge, "queued_requests", "Requests with no token yet")
        self.disconnected = self._add(Gauge, "disconnected_clients", "Clients that hung up")
        self.duration = self._histogram("request_duration_seconds", "Whole requests", _SECONDS)
        self.first_token = self._histogram("time_to_first_token_seconds", "First tokens", _SECONDS)
        self.input_length = self._histogram("input_sequence_tokens", "Prompt lengths", _TOKENS)
        self.output_length = self._histogram("output_sequence_tokens", "Answer lengths", _TOKENS)
        self.cached_tokens = self._histogram("cached_tokens", "Prefix cache hits", _TOKENS)
        self.images = self._histogram("images_per_request", "Images in a prompt", _ITEMS)
        self.videos = self._histogram("videos_per_request", "Videos in a prompt", _ITEMS)

    def count_stages(self, trace: Trace) -> None:
        """Call it at a request's first token."""
        for stage in ("queue", "encode", "prefill", "transfer"):
            seconds = max(0.0, getattr(trace, f"{stage}_seconds"))
            self._stages.labels(self._model, stage).inc(seconds)

    def latency_totals(self) -> dict[str, float]:
        """Sums of seconds, and their counts, for the planner."""
        _, gaps = self.output.collect()
        first_token, token_gap = (
            {sample.name.rpartition("_")[2]: sample.value for sample in family.samples}
            for family in (self.first_token.collect()[0], gaps)
        )
        stages = {
            sample.labels["stage"]: sample.value
            for family in self._stages.collect()
            for sample in family.samples
            if sample.name.endswith("_total")
        }
        return {
            "first_token": first_token["sum"],
            "first_tokens": first_token["count"],
            "token_gap": token_gap["sum"],
            "token_gaps": token_gap["count"],
            "encode_stage": stages.pop("encode", 0.0),
            "other_stages": sum(stages.values()),
        }

    def count_request(self, endpoint: str, streams: bool, error_type: str) -> None:
        request_type, status = (
            "stream" if streams else "unary",
            "error" if error_type else "success",
        )
        self._requests.labels(self._model, endpoint, request_type, status, error_type).inc()

    def count_usage(self, tenant: str, status: int, tokens: Mapping[str, int]) -> None:
        if len(self._tenants) < _MOST_TENANTS:
            self._tenants.add(tenant)
        label = tenant[:128] if tenant in self._tenants else OTHER_TENANTS
        self._tenant_requests.labels(self._model, label, status).inc()
        for kind, count in tokens.items():
            self._tenant_tokens.labels(self._model, label, kind).inc(count)

    def _add(self, kind: Any, name: str, text: str, **options: Any) -> Any:
        metric = kind(PREFIX + name, text, ["model"], registry=self.registry, **options)
        return metric.labels(self._model)

    def _histogram(self, name: str, text: str, buckets: Sequence[float]) -> Any:
        return self._add(Histogram, name, text, buckets=buckets)
