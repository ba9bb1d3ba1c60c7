"""A recurrent state cannot be rewound, so no token may pass through it twice."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.api.media.chat import ask, counted, image, request
from tests.api.media.reference import expected
from tests.support.asking import paused
from tests.support.local import local_deployment
from tests.support.waiting import wait_until

FAMILY = "NemotronH_Nano_VL_V2"
BLOCK = 16


@pytest.mark.parametrize("overhang", [-1, 0, 1])
def test_prompts_that_end_at_a_block_boundary(overhang, deploy, topology, oracle, salt):
    deployment, shortest = deploy(FAMILY, topology), expected(oracle(FAMILY), "x", max_tokens=1)
    question = "x" * (3 * BLOCK + overhang - shortest.prompt_tokens + 1)
    wanted = expected(oracle(FAMILY), question)
    assert wanted.prompt_tokens == 3 * BLOCK + overhang
    assert ask(deployment, question, cache_salt=salt) == wanted
    again = ask(deployment, question, cache_salt=salt)
    assert again == wanted and again.cached_tokens >= 2 * BLOCK
    for choice in request(deployment, question, n=3, cache_salt=f"new {salt}").choices:
        logprobs = [entry.logprob for entry in choice.logprobs.content]
        assert logprobs == pytest.approx(wanted.logprobs, abs=1e-3)


def test_decode_takes_the_state_with_the_kv(deploy, oracle, salt):
    deployment = deploy(FAMILY, "split")
    before = counted(deployment, "prompt_tokens_computed", "decode")
    assert ask(deployment, image(), "?", cache_salt=salt) == expected(oracle(FAMILY), image(), "?")
    assert counted(deployment, "prompt_tokens_computed", "decode") == before


def test_a_request_that_moves_rebuilds_its_state(checkpoint, oracle):
    with local_deployment(checkpoint(FAMILY), "split") as deployment:
        worker = deployment.workers["decode-0"]
        with ThreadPoolExecutor(1) as pool:
            with paused(worker, lambda stats: stats.generated_tokens >= 5) as reached:
                answer = pool.submit(ask, deployment, image(), "?", max_tokens=20)
                assert reached.wait(30)
                deployment.loop.call_soon_threadsafe(worker.server._hang_up)
                wait_until(lambda: not worker.server.routers)
            worker.kill()
            deployment.add_worker("decode")
            assert answer.result() == expected(oracle(FAMILY), image(), "?", max_tokens=20)
