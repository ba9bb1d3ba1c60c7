"""An operator follows a request across workers, in the log and in a trace."""

import asyncio
import json
import os
import secrets
import signal
import socket

import pytest

from dynamo_mm.config.flags import read_deployment
from dynamo_mm.config.tracing import PROTOCOL
from dynamo_mm.errors import StartupError
from dynamo_mm.serving.tracing import Tracer
from dynamo_mm.workers.network import choose_nccl_interface, network_in_use
from tests.deploy.conftest import KEY
from tests.support.asking import question
from tests.support.local import local_deployment
from tests.support.waiting import wait_until

PARENT = "00f067aa0ba902b7"
STAGES = ["fetch", "tokenize", "queue", "encode", "prefill", "transfer", "decode"]


def entries(server, **wanted):
    found = map(json.loads, server.output.rpartition("\n")[0].splitlines())
    return [entry for entry in found if wanted.items() <= entry.items()]


def traced(client, picture, max_tokens=8, **options):
    trace_id = secrets.token_hex(16)
    return trace_id, client.chat.completions.create(
        model="test",
        messages=question("A private question", picture),
        max_tokens=max_tokens,
        extra_headers={"traceparent": f"00-{trace_id}-{PARENT}-01"},
        extra_body={"ignore_eos": "tools" not in options},
        **options,
    )


def spans_of(collector, trace_id):
    """By name. The root is sent last."""

    def found():
        spans = {s.name: s for _, s in list(collector.spans) if s.trace_id.hex() == trace_id}
        return "chat test" in spans and spans

    return wait_until(found, 30)


def attributes(holder):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in holder.attributes}


def test_a_request_is_found_on_every_process_that_it_reached(server):
    _, reply = traced(server.client, 1)
    roles = {"frontend", "prefill", "decode"}
    wait_until(lambda: {entry["role"] for entry in entries(server, request_id=reply.id)} == roles)
    (line,) = entries(server, request_id=reply.id, status=200)
    assert (line["worker"], line["level"], line["completion_tokens"]) == ("frontend-0", "info", 8)
    assert entries(server, request_id=reply.id, worker=line["decode"], level="debug")
    assert entries(server, role="supervisor")
    assert "private" not in server.output and KEY not in server.output


def test_a_trace_continues_the_clients_through_every_stage(server, collector):
    trace_id, reply = traced(server.client, 2)
    spans = spans_of(collector, trace_id)
    root = spans.pop("chat test")
    assert root.parent_span_id.hex() == PARENT
    assert {span.parent_span_id for span in spans.values()} == {root.span_id}
    assert sorted(spans, key=lambda name: spans[name].start_time_unix_nano) == STAGES
    assert spans["decode"].end_time_unix_nano <= root.end_time_unix_nano
    assert attributes(spans["prefill"]) == {"dynamo.worker": "prefill-0"}
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.response.id": reply.id,
        "gen_ai.request.max_tokens": 8,
        "gen_ai.usage.input_tokens": reply.usage.prompt_tokens,
        "gen_ai.usage.output_tokens": 8,
    }
    assert {name: attributes(root)[name] for name in expected} == expected
    assert "ours" in {attributes(resource)["service.name"] for resource, _ in collector.spans}
    assert "private" not in str(collector.spans)


def test_a_trace_ends_for_the_reason_that_the_client_got(server, collector):
    tools = [
        {
            "type": "function",
            "function": {
                "name": "f",
                "parameters": {"type": "object", "additionalProperties": False},
            },
        }
    ]
    trace_id, reply = traced(
        server.client, 9, 200, tools=tools, tool_choice="required", parallel_tool_calls=False
    )
    root = spans_of(collector, trace_id)["chat test"]
    (reason,) = attributes(root)["gen_ai.response.finish_reasons"].values
    assert reason.string_value == reply.choices[0].finish_reason == "tool_calls"


def test_a_crash_shows_its_cause_and_the_move(server, collector):
    trace_id, stream = traced(server.client, 3, 3000, stream=True)
    request_id = next(stream).id
    (busy,) = wait_until(lambda: [row for row in server.workers("decode") if row["running"]])
    os.kill(busy["pid"], signal.SIGSEGV)
    assert list(stream)[-1].choices[0].finish_reason == "length"
    move = attributes(spans_of(collector, trace_id)["move"])
    assert move["dynamo.cause"] == "A worker was lost." and "decode" in move["dynamo.worker"]
    wait_until(lambda: "Segmentation fault" in str(entries(server, worker=busy["id"])))
    assert "The request moves" in str(entries(server, request_id=request_id))
    server.wait_all_ready(without=[busy["pid"]])


def test_traces_go_over_http_and_a_frozen_collector_holds_up_no_request(
    checkpoint, collector, monkeypatch
):
    variables = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.http}",
        "OTEL_EXPORTER_OTLP_TIMEOUT": "600",
        "OTEL_BSP_SCHEDULE_DELAY": "10",
        PROTOCOL: "http/protobuf",
    }
    for name, text in variables.items():
        monkeypatch.setenv(name, text)
    tracer = Tracer(read_deployment({}).frontend.otel_variables)
    with local_deployment(checkpoint("smolvlm")) as deployment:
        deployment.frontend.site.catalog.tracer = tracer
        collector.process.send_signal(signal.SIGSTOP)
        try:
            trace_ids = [traced(deployment.client, picture, timeout=60)[0] for picture in range(4)]
        finally:
            collector.process.send_signal(signal.SIGCONT)
        assert all("decode" in spans_of(collector, each) for each in trace_ids)
    asyncio.run(tracer.close())


def test_a_dead_collector_costs_one_line_of_the_log(monkeypatch, caplog):
    monkeypatch.setattr(os, "environ", {"OTEL_EXPORTER_OTLP_TIMEOUT": "0.2"})
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{unheard.getsockname()[1]}/v1/traces"
        tracer = Tracer(read_deployment({"otlp_traces_endpoint": endpoint}).frontend.otel_variables)
        for _ in range(3):
            tracer._tracer.start_span("lost").end()
            tracer._provider.force_flush()
        asyncio.run(tracer.close())
    (line,) = caplog.messages
    assert line.startswith("Traces are being lost")


@pytest.mark.parametrize(
    ("variables", "endpoint", "protocol"),
    [
        ({"OTEL_SERVICE_NAME": "a"}, None, None),
        ({}, "collector:4317", "grpc"),
        ({}, "http://collector:4318/v1/traces", "http/protobuf"),
        ({"OTEL_SDK_DISABLED": "true"}, "collector:4317", None),
        ({"OTEL_TRACES_EXPORTER": "otlp"}, None, "grpc"),
        ({"OTEL_TRACES_EXPORTER": "none", "OTEL_EXPORTER_OTLP_ENDPOINT": "http://a"}, None, None),
    ],
)
def test_the_standard_variables_turn_traces_on_and_off(monkeypatch, variables, endpoint, protocol):
    for name, text in variables.items():
        monkeypatch.setenv(name, text)
    config = read_deployment({"otlp_traces_endpoint": endpoint})
    assert config.frontend.otel_variables.get(PROTOCOL) == protocol


def test_a_protocol_that_cannot_be_spoken_is_named(monkeypatch):
    monkeypatch.setenv(PROTOCOL, "http/json")
    with pytest.raises(StartupError, match=PROTOCOL):
        read_deployment({"otlp_traces_endpoint": "collector:4317"})


def test_workers_show_their_network(server, tmp_path):
    assert {(row["transport"], row["network"]) for row in server.workers()} == {("nixl", "tcp")}
    (tmp_path / "7").symlink_to("/dev/infiniband/uverbs0")
    assert (network_in_use("nixl", tmp_path), network_in_use("ray", tmp_path)) == ("rdma", "tcp")


@pytest.mark.parametrize(("given", "used"), [({}, "=lo"), ({"NCCL_SOCKET_IFNAME": "ib"}, "ib")])
def test_nccl_is_told_its_interface_unless_the_operator_has(monkeypatch, given, used):
    monkeypatch.setattr(os, "environ", dict(given))
    choose_nccl_interface("127.0.0.1")
    assert os.environ["NCCL_SOCKET_IFNAME"] == used
