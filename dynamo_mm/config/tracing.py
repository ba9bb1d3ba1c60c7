"""Whether traces are sent, and how, by OpenTelemetry's standard variables."""

import os
from collections.abc import Mapping

from dynamo_mm.config.extras import require_extra
from dynamo_mm.config.values import one_of, read_value

_OTLP = "OTEL_EXPORTER_OTLP_"
PROTOCOL = f"{_OTLP}TRACES_PROTOCOL"


def otel_variables(endpoint: str | None) -> Mapping[str, str]:
    """Empty where traces are off. `endpoint` is the flag's, which outranks the variables."""
    given = {name: text for name, text in os.environ.items() if name.startswith("OTEL_") and text}
    if given.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return {}
    if endpoint:
        given[f"{_OTLP}TRACES_ENDPOINT"] = endpoint
    else:
        has_endpoint = given.keys() & {f"{_OTLP}ENDPOINT", f"{_OTLP}TRACES_ENDPOINT"}
        exporters = given.get("OTEL_TRACES_EXPORTER", "otlp" if has_endpoint else "none")
        if "otlp" not in exporters:
            return {}
    require_extra("tracing", "sending OpenTelemetry traces")
    name = PROTOCOL if PROTOCOL in given else f"{_OTLP}PROTOCOL"
    usual = "http/protobuf" if (endpoint or "").endswith("/v1/traces") else "grpc"
    protocol = read_value(name, one_of("grpc", "http/protobuf"), given.get(name, usual))
    return given | {PROTOCOL: protocol}
