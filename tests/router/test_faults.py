import json
import socket
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import openai
import pytest

from tests.support.asking import ask, cut_off, paused, question
from tests.support.local import local_deployment
from tests.support.waiting import wait_until

SAMPLED = {"temperature": 1.0, "top_p": 0.95, "seed": 5, "frequency_penalty": 0.3}
PICTURES = question("Compare these.", 1, 2)


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint("qwen2_5_vl")


@pytest.fixture(scope="module")
def undisturbed(folder):
    with local_deployment(folder) as deployment:
        return ask(deployment.client, PICTURES, 40, **SAMPLED)


@pytest.fixture
def background():
    with ThreadPoolExecutor(8) as pool:
        yield pool.submit


def health(deployment):
    try:
        return urllib.request.urlopen(f"{deployment.url}/health").status
    except urllib.error.HTTPError as error:
        return error.code


@pytest.mark.parametrize(
    ("topology", "role", "when"),
    [
        ("aggregated", "aggregated", lambda stats: stats.generated_tokens >= 7),
        ("split", "decode", lambda stats: stats.generated_tokens >= 7),
        ("split", "decode", lambda stats: True),
        ("split", "prefill", lambda stats: stats.steps >= 1),
        ("epd", "prefill", lambda stats: stats.running),
        ("epd", "encode", lambda stats: stats.running),
        ("epd", "decode", lambda stats: stats.generated_tokens >= 7),
    ],
)
def test_a_request_continues_unchanged_when_its_worker_is_lost(
    folder, undisturbed, background, topology, role, when
):
    engine = {"max_num_tokens": 16, "tokens_per_block": 8}
    with local_deployment(folder, topology, engine=engine) as deployment:
        victim = deployment.workers[f"{role}-0"]
        with paused(victim, when) as reached:
            asking = background(ask, deployment.client, PICTURES, 40, **SAMPLED)
            assert reached.wait(30)
            cut_off(deployment, victim)
            wait_until(lambda: health(deployment) == 503)
        victim.kill()
        deployment.add_worker(role)
        assert health(deployment) == 200
        answer = asking.result()
    answer.assert_same(undisturbed)
    assert answer.timing["migrations"] == 1


def test_without_a_worker_requests_get_503_and_service_resumes_with_the_next(folder):
    with local_deployment(folder, router={"worker_wait_timeout": 0.2}) as deployment:
        deployment.workers["aggregated-0"].kill()
        deployment.announce()
        with pytest.raises(openai.InternalServerError, match="No worker became ready") as caught:
            ask(deployment.client, question())
        assert caught.value.status_code == 503
        assert caught.value.response.headers["Retry-After"]
        deployment.add_worker("aggregated")
        assert len(ask(deployment.client, question()).tokens) == 8


def test_a_request_that_keeps_killing_workers_is_failed(folder):
    def crash():
        raise RuntimeError("a fault that no job can be blamed for")

    with local_deployment(folder, {"aggregated": 3}, router={"migration_limit": 1}) as deployment:
        workers = deployment.workers.values()
        for worker in workers:
            worker.engine.step = crash
        with pytest.raises(openai.InternalServerError, match="moved 1 times"):
            ask(deployment.client, question())
        assert sum(worker.server.broken.is_set() for worker in workers) == 2


def test_a_slow_step_is_not_taken_for_a_freeze(folder, background):
    with local_deployment(folder, router={"worker_silence_timeout": 2}) as deployment:
        with paused(deployment.workers["aggregated-0"]):
            asking = background(ask, deployment.client, question())
            with pytest.raises(TimeoutError):
                asking.result(4)
        assert asking.result().timing["migrations"] == 0


def test_overload_gives_429_while_admitted_requests_finish(folder, background):
    with local_deployment(folder, router={"max_requests": 2}) as deployment:
        with paused(deployment.workers["aggregated-0"]):
            admitted = [background(ask, deployment.client, question()) for _ in range(2)]
            wait_until(lambda: len(deployment.router._requests) == 2)
            with pytest.raises(openai.RateLimitError) as caught:
                ask(deployment.client, question())
            assert caught.value.response.headers["Retry-After"]
        assert [len(asking.result().tokens) for asking in admitted] == [8, 8]


def test_a_draining_worker_finishes_its_streams_and_takes_no_more(folder, undisturbed, background):
    with local_deployment(folder) as deployment:
        old = deployment.workers["aggregated-0"]
        with paused(old, lambda stats: stats.generated_tokens >= 7) as reached:
            asking = background(ask, deployment.client, PICTURES, 40, **SAMPLED)
            assert reached.wait(30)
            old.state = "draining"
            deployment.add_worker("aggregated")
            assert ask(deployment.client, PICTURES).route["decode_worker_id"] == "aggregated-1"
        asking.result().assert_same(undisturbed)
        assert asking.result().timing["migrations"] == 0
        wait_until(lambda: not old.server.routers)


def send_raw(deployment, messages, stream):
    body = json.dumps(
        {"messages": messages, "max_tokens": 300, "ignore_eos": True, "n": 2, "stream": stream}
    )
    connection = socket.create_connection(("127.0.0.1", urlsplit(deployment.url).port))
    connection.sendall(
        "POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    return connection


def test_hanging_up_in_any_phase_frees_every_block(folder):
    phases = [
        ("encode", "running", 0),
        ("encode", "leases", 0),
        ("prefill", "running", 0),
        ("prefill", "steps", 1),
        ("prefill", "leases", 0),
        ("decode", "steps", -1),
        ("decode", "running", 0),
        ("decode", "generated_tokens", 5),
    ]
    engine = {"max_num_tokens": 16, "tokens_per_block": 8, "kv_max_tokens": 512}
    with local_deployment(folder, "epd", engine=engine) as deployment:
        for seed, (stream, phase) in enumerate((s, p) for s in (False, True) for p in phases):
            role, figure, rise = phase
            before = deployment.stats()
            level = before[role][figure] + rise

            def has_risen(stats, figure=figure, level=level):
                return getattr(stats, figure) > level

            with ExitStack() as stack:
                reached = stack.enter_context(paused(deployment.workers[f"{role}-0"], has_risen))
                with send_raw(deployment, question("Look.", 100 + seed), stream):
                    assert reached.wait(30), phase
                wait_until(lambda: not deployment.router._requests)
            deployment.wait_drained()
            generated = deployment.stats()["decode"]["generated_tokens"]
            assert generated - before["decode"]["generated_tokens"] < 300
        filler = question("x" * 450)
        room = 512 - ask(deployment.client, filler, 1).usage.prompt_tokens
        assert ask(deployment.client, filler, room, salt="cold").usage.total_tokens == 512
