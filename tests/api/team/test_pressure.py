"""Slow clients, large uploads and long waits."""

import asyncio
import json
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import openai
import pytest

from dynamo_mm.api import app
from dynamo_mm.api.http import wire
from dynamo_mm.media.memory import Claim, MemoryBudget
from dynamo_mm.protocol.fairness import Standing
from tests.api.client import image_part, picture, user
from tests.api.media.chat import ask, image, together
from tests.api.scripted import scripted_server
from tests.support.asking import paused
from tests.support.local import local_deployment
from tests.support.waiting import wait_until

HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\n"


def connect(server):
    return closing(socket.create_connection(("127.0.0.1", urlsplit(server.client.url).port), 30))


@pytest.mark.parametrize("sent", [b"", HEAD])
def test_a_connection_without_a_whole_header_is_closed(checkpoint, monkeypatch, sent):
    monkeypatch.setattr(app, "_HEADER_SECONDS", 0.3)
    with scripted_server(checkpoint("llama")) as server, connect(server) as connection:
        connection.sendall(sent)
        assert connection.recv(1000) == b""


def test_a_body_may_not_trickle(checkpoint, monkeypatch):
    monkeypatch.setattr(wire, "CLIENT_TIMEOUT_SECONDS", 0.5)
    with scripted_server(checkpoint("llama")) as server, connect(server) as connection:
        connection.sendall(HEAD + b"Content-Length: 1000\r\n\r\n")
        for _ in range(15):
            connection.sendall(b" ")
            time.sleep(0.1)
        assert connection.recv(1000, socket.MSG_DONTWAIT).startswith(b"HTTP/1.1 408")


def test_connections_beyond_the_limit_are_told_so(checkpoint):
    with scripted_server(checkpoint("llama"), max_connections=3) as server:
        with ExitStack() as held:
            for _ in range(3):
                connection = held.enter_context(connect(server))
                connection.sendall(b"GET /live HTTP/1.1\r\nHost: a\r\n\r\n")
                connection.recv(1000)
            with pytest.raises(openai.InternalServerError, match="--max-connections"):
                server.client.chat()
        wait_until(lambda: server.client.raw("/live").status == 200)


def test_uploads_wait_their_turn_and_all_succeed(checkpoint, monkeypatch):
    with scripted_server(checkpoint("smolvlm"), request_memory_mb=16) as server:
        budget, used = server.frontend.site.memory, []
        count = budget._count

        def counting(*change):
            count(*change)
            largest = max((claim.held for claim in budget._holders), default=0)
            used.append(budget.used - largest)  # one request may go beyond it

        monkeypatch.setattr(budget, "_count", counting)
        bodies = [
            json.dumps({"messages": user([image_part(picture(seed, (600, 500)))])}).encode()
            for seed in range(24)
        ]
        assert sum(map(len, bodies)) > budget.capacity
        replies = together(lambda body: server.client.raw("/v1/chat/completions", body), bodies)
        assert {reply.status for reply in replies} == {200}
        wait_until(lambda: not budget.used)
        assert budget.capacity / 4 < max(used) <= budget.capacity


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_of_claims_and_hang_ups_ends_with_nothing_held(seed):
    rng, budget = random.Random(seed), MemoryBudget(1000)

    async def pause():
        for _ in range(rng.randrange(5)):
            await asyncio.sleep(0)

    async def request():
        claim = Claim(budget, Standing(rng.choice("ab"), rng.choice([1, 3])))
        try:
            await claim.hold_body(rng.choice([0, 10, 300, 5000]))
            for _ in range(rng.randrange(4)):
                async with claim.room(size := rng.choice([5, 200, 1500])):
                    await pause()
                    claim.hold_media(size // 2)
            claim.drop_body()
            await pause()
        finally:
            claim.release()

    async def crowd():
        tasks = [asyncio.create_task(request()) for _ in range(30)]
        for victim in tasks[::5]:
            await pause()
            victim.cancel()
        await asyncio.wait_for(asyncio.gather(*(t for t in tasks if t not in tasks[::5])), 10)

    asyncio.run(crowd())
    assert not (budget.used or budget._needs or budget._holders or budget._ledger._used)


@pytest.mark.parametrize(("topology", "role"), [("aggregated", "aggregated"), ("epd", "encode")])
def test_the_queue_timeout_spares_work_that_advances(checkpoint, topology, role):
    settings = {"router": {"queue_timeout": 2}, "engine": {"max_num_tokens": 16}}
    with local_deployment(checkpoint("smolvlm"), topology, **settings) as deployment:
        engine = deployment.workers[f"{role}-0"].engine
        engine._tiles._encoder._batch_pixels, step = 1, engine.step
        engine.step = lambda: (time.sleep(0.15), step())[1]
        pictures = [image(seed=seed) for seed in range(8)]
        assert len(ask(deployment, *pictures, max_tokens=1).tokens) == 1
        assert engine.stats().tiles_encoded * 0.15 > 4


def test_the_queue_timeout_ends_work_that_only_waits(checkpoint):
    with (
        local_deployment(checkpoint("llama"), router={"queue_timeout": 0.5}) as deployment,
        paused(deployment.workers["aggregated-0"]),
        pytest.raises(openai.InternalServerError, match="for its turn"),
    ):
        ask(deployment, "Hi")


def test_a_long_answer_does_not_hold_its_pictures_from_the_next_request(checkpoint):
    with (
        local_deployment(checkpoint("smolvlm"), "split") as deployment,
        ThreadPoolExecutor() as pool,
    ):
        with paused(deployment.workers["decode-0"], lambda s: s.generated_tokens > 3) as reached:
            answer = pool.submit(ask, deployment, *map(image, (40, 50, 60)), max_tokens=30)
            assert reached.wait(30)
            assert not deployment.workers["decode-0"].engine.stats().embedding_pages_used
        assert len(answer.result().tokens) == 30
