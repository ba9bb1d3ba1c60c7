"""Sends OpenTelemetry traces. It is imported only when they are on.

The frontend makes every span once a request has ended, from the times that workers report anyway.
So a trace is whole even if a worker died, and no two hosts' clocks have to agree.
"""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as OverGrpc
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as OverHttp
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from dynamo_mm.config.tracing import PROTOCOL
from dynamo_mm.serving.record import RunRecord

_NAME = "dynamo-mm"
_FLUSH_SECONDS = 2.0
_QUIET_MINUTES = 10
_OPERATIONS = {
    **dict.fromkeys(("chat_completions", "responses", "messages"), "chat"),
    "completions": "text_completion",
}


class _Occasional(logging.Handler):
    """The library complains of every try to reach a dead collector."""

    _quiet_until = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + 60 * _QUIET_MINUTES
            text = "Traces are being lost (said once in %d minutes): %s"
            logging.getLogger(__name__).warning(text, _QUIET_MINUTES, record.getMessage())


class Tracer:
    def __init__(self, variables: Mapping[str, str]) -> None:
        os.environ.update(variables)
        library = logging.getLogger("opentelemetry")
        library.handlers, library.propagate = [_Occasional(logging.WARNING)], False
        resource = Resource.create({"service.name": _NAME}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        exporter = OverGrpc() if variables[PROTOCOL] == "grpc" else OverHttp()
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("dynamo_mm")

    def send(self, record: RunRecord) -> None:
        ended = time.perf_counter()
        offset = time.time() - ended

        def nanoseconds(moment: float) -> int:
            return round((min(moment, ended) + offset) * 1e9)

        def add(name: str, start: float, end: float, attributes: dict[str, Any]) -> None:
            self._tracer.start_span(
                name, inside, attributes=_given(attributes), start_time=nanoseconds(start)
            ).end(nanoseconds(end))

        operation = _OPERATIONS.get(record.endpoint, record.endpoint)
        root = self._tracer.start_span(
            f"{operation} {record.model}".strip(),
            TraceContextTextMapPropagator().extract(dict(record.caller.trace_headers)),
            trace.SpanKind.SERVER,
            _given({"gen_ai.operation.name": operation, **_attributes(record)}),
            start_time=nanoseconds(record.arrived),
        )
        if root.is_recording():
            inside, moment, route = trace.set_span_in_context(root), record.arrived, record.route
            workers = {
                "encode": ",".join(route.encode_worker_ids) or route.prefill_worker_id,
                "prefill": route.prefill_worker_id,
                **dict.fromkeys(("transfer", "decode"), route.decode_worker_id),
            }
            for stage, seconds in record.stages().items():
                if seconds > 0:
                    add(stage, moment, moment + seconds, {"dynamo.worker": workers.get(stage)})
                    moment += seconds
            for move in record.moves:
                details = {"dynamo.cause": move.cause, "dynamo.worker": move.worker_id}
                add("move", move.began, move.ended or ended, details)
        if record.status >= 500:
            root.set_status(trace.StatusCode.ERROR, record.reason)
        root.end(nanoseconds(ended))

    async def close(self) -> None:
        """The library would keep trying a dead collector."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        await asyncio.to_thread(flushing.join, _FLUSH_SECONDS)


def _attributes(record: RunRecord) -> dict[str, Any]:
    asked = ("max_tokens", "temperature", "top_p") if record.sampling else ()
    return {
        "gen_ai.provider.name": _NAME,
        "gen_ai.request.model": record.model,
        **{f"gen_ai.request.{name}": getattr(record.sampling, name) for name in asked},
        "gen_ai.response.model": record.model,
        "gen_ai.response.id": record.id,
        "gen_ai.response.finish_reasons": [
            c.finish_reason for c in record.choices if c.finish_reason
        ],
        "gen_ai.response.time_to_first_chunk": record.first_token - record.arrived
        if record.first_token
        else None,
        "gen_ai.usage.input_tokens": record.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": record.total("cached_tokens"),
        "gen_ai.usage.output_tokens": record.output_tokens,
        "http.response.status_code": record.status,
        "error.type": str(record.status) if record.status >= 500 else None,
        "dynamo.tenant": record.caller.tenant[:128],
    }


def _given(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value not in (None, "", [])}
