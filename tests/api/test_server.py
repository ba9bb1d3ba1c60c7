"""The server around the API: probes, the key, scaling, metrics, logs and shutting down."""

import copy
import http.client
import json
import logging
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import openai
import pytest

from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.errors import RequestError, StartupError
from tests.api.client import image_part, picture, user
from tests.api.scripted import HANG, scripted_server
from tests.support.waiting import wait_until

CHAT = "/v1/chat/completions"


def test_health_follows_the_backend_and_live_does_not(scripted):
    assert scripted.client.raw("/health").status == 200
    scripted.backend.ready = False
    assert [scripted.client.raw(path).status for path in ("/health", "/live")] == [503, 200]
    assert [model.id for model in scripted.client.openai.models.list()] == ["tiny"]
    assert scripted.client.openai.models.retrieve("tiny").max_model_len == 4096


def test_a_full_queue_gives_429_with_retry_after(scripted):
    scripted.backend.refusal = RequestError("The queue is full.", 429)
    with pytest.raises(openai.RateLimitError) as caught:
        scripted.client.chat(stream=True)
    assert caught.value.response.headers["Retry-After"] == "1"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("before", ["", "some text"])
def test_hanging_up_closes_the_generation(scripted, stream, before):
    scripted.backend.say(before, HANG)
    cancelled = scripted.client.metric("dynamo_frontend_model_cancellation_total")
    body = json.dumps({"messages": user("Hi"), "stream": stream})
    address = urlsplit(scripted.client.url)
    with socket.create_connection((address.hostname, address.port), 10) as connection:
        head = f"POST {CHAT} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        assert scripted.backend.submitted.wait(10)
        assert scripted.client.metric("dynamo_frontend_active_requests") == 1
        assert scripted.client.metric("dynamo_frontend_queued_requests") == (not before)
    assert scripted.backend.generations[0].closed.wait(10)
    assert scripted.client.metric("dynamo_frontend_model_cancellation_total") == cancelled + 1
    for gauge in ("inflight", "active", "queued"):
        assert scripted.client.metric(f"dynamo_frontend_{gauge}_requests") == 0


def test_the_key_guards_all_but_the_page_the_probes_and_metrics(checkpoint):
    with scripted_server(checkpoint("llama"), api_key="sésame".encode().hex()) as server:
        client = server.client
        assert client.text() == "ok"
        for path in ("/", "/live", "/health", "/metrics"):
            assert client.raw(path).status == 200
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer \xff"}):
            for path in (
                "/v1/models",
                "/workers",
                "/openapi.json",
                "/unknown",
                "/health/../workers",
            ):
                assert client.raw(path, headers=headers).status == 401
            for path in (CHAT, "/v1/completions", "/v1/responses", "/tokenize", "/scale"):
                assert client.raw(path, {}, headers).json()["error"]["code"] == "invalid_api_key"


@pytest.mark.parametrize("key", [None, "key"])
def test_only_a_local_program_or_the_key_may_scale(checkpoint, key):
    asked = []

    async def resize(order, counts=None, *more):
        if counts.get("decode") == 0:
            raise RequestError("At least one decode worker is needed.")
        asked.append(counts)

    with scripted_server(checkpoint("llama"), resize, api_key=key) as server:

        def scale(body, headers=()):
            signed = {"Authorization": f"Bearer {key}", **dict(headers)}
            return server.client.raw("/scale", body, signed).status

        assert scale({"prefill": 2, "encode": 0}) == 200
        assert asked == [{"prefill": 2, "encode": 0}]
        for body in ({}, {"decode": 0}, {"decode": -1}, {"decode": True}, {"decoder": 1}):
            assert scale(body) == 400
        for name in ("Origin", "Forwarded", "X-Forwarded-For", "X-Real-IP", "Content-Type"):
            assert scale({"decode": 1}, {name: "text/plain"}) == (200 if key else 403)
        assert len(asked) == (6 if key else 1)


def test_draining_finishes_running_requests_and_refuses_new_ones(checkpoint):
    with scripted_server(checkpoint("llama")) as server, ThreadPoolExecutor() as pool:
        server.backend.say("first ", HANG, "second")
        running = pool.submit(server.client.text, stream=True)
        assert server.backend.submitted.wait(10)
        draining = server.schedule(server.frontend.drain(30))
        assert server.client.raw("/health").status == 503
        refused = server.client.raw(CHAT, {"messages": user("Hi")})
        assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
        server.loop.call_soon_threadsafe(server.backend.resume.set)
        assert running.result(10) == "first second"
        draining.result(10)
        with pytest.raises(OSError, match="refused"):
            server.client.raw("/live")


def test_requests_that_outlast_the_drain_are_told_so(checkpoint, caplog):
    caplog.set_level(logging.INFO, "dynamo_mm.requests")
    with scripted_server(checkpoint("llama")) as server, ThreadPoolExecutor() as pool:
        server.backend.say("first ", HANG)
        client, responses = server.client, server.client.openai.responses
        made = responses.create(model="", input="?", background=True)
        streams = [
            client.chat(stream=True),
            responses.create(model="", input="?", stream=True),
            responses.create(model="", input="?", stream=True, background=True),
            responses.retrieve(made.id, stream=True),
        ]
        whole = pool.submit(client.raw, CHAT, {"messages": user("Hi")})
        anthropic = pool.submit(client.raw, "/v1/messages", {"messages": user("?"), "stream": True})
        uploading = http.client.HTTPConnection(urlsplit(client.url).netloc, timeout=10)
        uploading.request("POST", CHAT, b"{", {"Content-Length": "9"})
        wait_until(lambda: client.metric("dynamo_frontend_inflight_requests") == 7)
        wait_until(lambda: client.metric("dynamo_frontend_queued_requests") == 1)
        draining = server.schedule(server.frontend.drain(0.05))
        for stream in streams:
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)
        assert (whole.result(10).status, whole.result().headers["Retry-After"]) == (503, "1")
        assert b"event: error" in anthropic.result(10).body
        with closing(uploading):
            assert uploading.getresponse().status == 503
        draining.result(30)
        assert all(generation.closed.is_set() for generation in server.backend.generations)
    assert re.findall(r"status=(\d+)", caplog.text) == ["503"] * 7


def test_a_page_of_another_origin_cannot_post_a_form(scripted):
    def status(origin):
        headers = {"Origin": origin, "Content-Type": "text/plain"}
        return scripted.client.raw(CHAT, {"messages": user("Hi")}, headers).status

    assert [status("https://example.com"), status("null")] == [403, 403]
    assert not scripted.backend.generations and status(scripted.client.url) == 200


def test_a_tenants_salts_stay_apart(scripted):
    asked = [("", "a"), ("a", None), ("a", "a"), ("a", "b"), ("b", "a")]
    prompts = [
        scripted.prompt_for("Hi", headers={"X-Tenant-Id": tenant}, cache_salt=salt)
        for tenant, salt in asked
    ]
    assert len({prompt.salt for prompt in prompts}) == len(asked)


def test_a_taken_port_is_one_clear_line(checkpoint, scripted):
    port = urlsplit(scripted.client.url).port
    with (
        pytest.raises(StartupError, match=f"port {port}: address already in use"),
        scripted_server(checkpoint("llama"), port=port),
    ):
        pass


def test_metrics_count_requests_tokens_workers_and_media(checkpoint):
    with scripted_server(checkpoint("smolvlm")) as server:
        client = server.client
        for stream in (False, True):
            client.answer(user([image_part(picture(0))]), stream=stream)
        client.raw(CHAT, {})
        requests = "dynamo_frontend_requests_total"
        assert client.metric(requests, model="tiny", status="success", request_type="stream") == 1
        assert client.metric(requests, endpoint="chat_completions", error_type="validation") == 1
        assert client.metric("dynamo_frontend_output_tokens_total") == 6
        assert client.metric("dynamo_frontend_time_to_first_token_seconds_count") == 2
        assert client.metric("dynamo_frontend_inter_token_latency_seconds_count") == 4
        for bound in ("300.0", "+Inf"):
            assert (
                client.metric("dynamo_frontend_inter_token_latency_seconds_bucket", le=bound) == 4
            )
        assert client.metric("dynamo_frontend_images_per_request_sum") == 2
        assert client.metric("dynamo_frontend_media_cache_hits_total") == 1
        assert client.metric("dynamo_worker_kv_blocks_total", worker="w0", role="aggregated") == 7
        assert client.metric("dynamo_worker_state", state="ready") == 1
        assert client.metric("dynamo_worker_state") == 1


def test_each_request_logs_one_line_with_its_id(scripted, caplog):
    with caplog.at_level(logging.INFO, "dynamo_mm.requests"):
        reply = scripted.client.raw(CHAT, {"messages": user("Hi")}, {"X-Request-Id": "mine"})
        refused = scripted.client.raw(CHAT, {"messages": user("Hi"), "top\np": 1})
    served, failed = (r.getMessage() for r in caplog.records if r.name == "dynamo_mm.requests")
    assert served.startswith(reply.json()["id"] + " status=200")
    assert 'request_id="mine"' in served
    assert reply.headers["X-Request-Id"] == "mine"
    assert failed.startswith(refused.headers["X-Request-Id"] + " status=400")
    assert "\n" not in failed


def test_the_manual_names_every_metric_and_route(scripted):
    docs = Path(__file__).parents[2] / "docs"
    manual = (docs / "api.md").read_text() + (docs / "operations.md").read_text()
    exported = scripted.client.raw("/metrics").body.decode()
    names = re.findall(r"# TYPE dynamo_(?:frontend|worker)_(\w+)", exported)
    assert "requests_total" in names
    assert [n for n in names if f"`{n}`" not in manual and not n.endswith("_created")] == []
    for path in scripted.client.raw("/openapi.json").json()["paths"]:
        assert re.sub(r"{\w+_id}", "ID", path.replace("{model}", "NAME")) + "`" in manual


def test_health_waits_for_every_model_to_start_and_the_list_does_not(scripted, monkeypatch):
    class Starting:
        ready = False

        @property
        def max_seq_len(self):
            raise RequestError("The workers are still starting.", 503)

    catalog = scripted.frontend.site.catalog
    late = copy.copy(catalog.serving[0])
    late.backend, late.config, late.is_awaited = Starting(), FrontendConfig("late"), True
    monkeypatch.setattr(catalog, "serving", [*catalog.serving, late])
    assert scripted.client.raw("/health").status == 503
    assert [card.id for card in scripted.client.openai.models.list()] == ["tiny", "late"]
    late.is_awaited = False
    assert scripted.client.raw("/health").status == 200
