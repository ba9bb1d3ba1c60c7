"""One server for the tests of logs, traces and monitoring, with a real collector."""

import gzip
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.server import running, serve_command
from tests.support.waiting import wait_until

KEY = "a-key-that-no-log-shows"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True
    return False


@contextmanager
def listening(port, *command):
    with subprocess.Popen(list(map(str, command))) as process:
        try:
            wait_until(lambda: is_listening(port) or process.poll() is not None)
            assert process.poll() is None
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="package")
def collector():
    """Rotel takes OTLP over gRPC and HTTP, and passes on to us what it has accepted."""
    spans = []

    class Sink(BaseHTTPRequestHandler):
        def do_POST(self):
            body = gzip.decompress(self.rfile.read(int(self.headers["Content-Length"])))
            for group in ExportTraceServiceRequest.FromString(body).resource_spans:
                spans.extend((group.resource, s) for each in group.scope_spans for s in each.spans)
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    program = Path(find_spec("rotel").origin).with_name("rotel-agent")
    grpc, http = free_port(), free_port()
    with ThreadingHTTPServer(("127.0.0.1", 0), Sink) as sink:
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        flags = [
            f"--otlp-grpc-endpoint=127.0.0.1:{grpc}",
            f"--otlp-http-endpoint=127.0.0.1:{http}",
            f"--otlp-exporter-endpoint=http://127.0.0.1:{sink.server_port}",
            "--otlp-exporter-protocol=http",
            "--otlp-exporter-compression=gzip",
        ]
        with listening(grpc, program, "start", *flags) as process:
            yield SimpleNamespace(grpc=grpc, http=http, spans=spans, process=process)
        sink.shutdown()


@pytest.fixture(scope="package")
def server(checkpoint, collector):
    flags = ["--prefill", 1, "--decode", 2, "--log-format", "json", "--log-level", "debug"]
    flags += ["--otlp-traces-endpoint", f"grpc://127.0.0.1:{collector.grpc}", "--api-key", KEY]
    variables = {"OTEL_SERVICE_NAME": "ours", "OTEL_BSP_SCHEDULE_DELAY": 100}
    with running(serve_command(checkpoint("smolvlm"), *flags), **variables) as server:
        server.client.api_key = KEY
        yield server
