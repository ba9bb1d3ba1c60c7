"""Real processes are killed and frozen under real requests."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import psutil
import pytest

from tests.support.asking import ask, open_stream, question
from tests.support.local import local_deployment
from tests.support.server import START_SECONDS, is_alive, running, serve_command
from tests.support.waiting import wait_until

ROLES = ("encode", "prefill", "decode")
SAMPLED = {"temperature": 1.0, "top_p": 0.95, "seed": 5}
LONG = (question("Compare these.", 1, 2), 800)
MIXED = [
    (question(text, *pictures), tokens, options)
    for text, pictures in [("Hi", ()), ("word " * 60, ()), ("And?", (3,)), ("Which?", (4, 5, 6))]
    for tokens in (1, 40)
    for options in ({}, SAMPLED)
]
CHAOS_REQUESTS = 504
MOST_GROWTH_BYTES = 64 << 20


@pytest.fixture(scope="module")
def undisturbed(checkpoint):
    with local_deployment(checkpoint("qwen2_5_vl")) as alone:
        mixed = [ask(alone.client, m, tokens, **options) for m, tokens, options in MIXED]
        return ask(alone.client, *LONG, **SAMPLED), mixed


@pytest.fixture(scope="module")
def server(checkpoint):
    counts = [part for role in ROLES for part in (f"--{role}", 2)]
    flags = ["--worker-silence-timeout", 4, "--threads", 1, "--max-num-tokens", 64]
    with running(serve_command(checkpoint("qwen2_5_vl"), *counts, *flags)) as server:
        yield server


def test_chaos_gives_no_wrong_answer_and_leaves_nothing_held(server, undisturbed):
    def one_request(seed):
        rng = random.Random(seed)
        number = rng.randrange(len(MIXED))
        messages, tokens, options = MIXED[number]
        options = options | {"salt": str(seed) if rng.random() < 0.7 else None, "timeout": 120}
        if rng.random() < 0.15:
            with open_stream(server.client, messages, 500, **options) as stream:
                for _ in zip(range(rng.randrange(10)), stream, strict=False):
                    pass
            return 0
        answer = ask(server.client, messages, tokens, **options)
        answer.assert_same(undisturbed[1][number])
        return answer.timing["migrations"]

    faults = [(r, harm) for harm in (psutil.Process.kill, psutil.Process.suspend) for r in ROLES]
    # The second worker of each role is never harmed.
    survivors = [psutil.Process(w["pid"]) for w in server.workers() if w["id"].endswith("-1")]
    survivors.append(server.frontend())
    victims, sizes, moves = [], [], []
    with ThreadPoolExecutor(12) as pool:
        for turn, (role, harm) in enumerate(faults):
            wait_until(partial(is_replaced, server, role, victims), START_SECONDS)
            victim = psutil.Process(server.workers(role)[0]["pid"])
            seeds = range(turn, CHAOS_REQUESTS, len(faults))
            requests = [pool.submit(one_request, seed) for seed in seeds]
            requests[12].result()
            harm(victim)
            victims.append(victim)
            moves.append(sum(request.result() for request in requests))
            sizes.append([process.memory_info().rss for process in survivors])
    server.wait_all_ready(without=[victim.pid for victim in victims])
    server.wait_drained()
    assert sum(moves) > 0
    wait_until(lambda: not any(map(is_alive, victims)))
    assert all(map(is_alive, survivors))
    growth = [last - early for early, last in zip(sizes[2], sizes[-1], strict=True)]
    assert max(growth) < MOST_GROWTH_BYTES


def is_replaced(server, role, victims):
    worker = server.workers(role)[0]
    return worker["state"] == "ready" and worker["pid"] not in [each.pid for each in victims]


@pytest.mark.parametrize("harm", [psutil.Process.kill, psutil.Process.suspend])
def test_a_sampled_stream_goes_on_unchanged_without_its_worker(server, undisturbed, harm):
    def harm_its_worker():
        (busy,) = [worker for worker in server.workers("decode") if worker["running"]]
        harm(psutil.Process(busy["pid"]))

    server.wait_all_ready()
    server.wait_drained()
    answer = ask(server.client, *LONG, midway=harm_its_worker, **SAMPLED)
    answer.assert_same(undisturbed[0])
    assert answer.timing["migrations"] == 1


def test_health_fails_while_a_role_is_gone_and_a_request_waits_for_it(server, undisturbed):
    for worker in server.workers("prefill"):
        with suppress(psutil.NoSuchProcess):
            psutil.Process(worker["pid"]).kill()
    wait_until(lambda: server.health() == 503)
    messages, tokens, options = MIXED[-1]
    answer = ask(server.client, messages, tokens, salt="gone", **options)
    answer.assert_same(undisturbed[1][-1])
    assert server.health() == 200


def test_a_dead_frontend_comes_back_on_its_port(server, undisturbed):
    frontend = server.frontend()
    frontend.kill()
    wait_until(lambda: not is_alive(frontend) and server.health() == 200, START_SECONDS)
    messages, tokens, options = MIXED[-1]
    ask(server.client, messages, tokens, **options).assert_same(undisturbed[1][-1])
