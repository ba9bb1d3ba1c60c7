from concurrent.futures import ThreadPoolExecutor

import pytest

from dynamo_mm.engine.parallel import orders
from tests.parallel.conftest import FAMILY, LONG_ANSWER, QUESTIONS
from tests.parallel.threads import engines
from tests.support.asking import ask, paused
from tests.support.local import local_deployment

CHUNKED = {"max_num_tokens": 48, "tokens_per_block": 16}


@pytest.mark.parametrize(
    ("topology", "sizes", "graphs"),
    [("aggregated", {"aggregated": 2}, True), ("epd", {"prefill": 2, "decode": 2}, False)],
    ids=["replayed-and-overlapped", "epd"],
)
def test_ranks_batch_chunk_and_reuse_like_one_device(checkpoint, expected, topology, sizes, graphs):
    with local_deployment(
        checkpoint(FAMILY), topology, engine=CHUNKED, load_engine=engines(sizes, graphs=graphs)
    ) as deployment:
        for _ in range(2):
            with ThreadPoolExecutor(3) as pool:
                answers = list(pool.map(lambda asked: ask(deployment.client, asked), QUESTIONS))
            for answer, reference in zip(answers, expected[0], strict=True):
                answer.assert_same(reference)
        assert answers[0].usage.prompt_tokens_details.cached_tokens
        if topology == "epd":
            decode = deployment.stats()["decode"]
            assert decode["prompt_tokens_received"]
            assert not decode["failed_reads"]


def test_a_lost_rank_moves_requests_once_instead_of_failing_them(checkpoint, expected):
    with local_deployment(
        checkpoint(FAMILY), load_engine=engines({"aggregated": 2}), router={"migration_limit": 1}
    ) as deployment:
        worker = deployment.workers["aggregated-0"]
        with ThreadPoolExecutor(1) as pool:
            with paused(worker, lambda stats: stats.generated_tokens >= 5) as reached:
                answer = pool.submit(ask, deployment.client, QUESTIONS[0], LONG_ANSWER)
                assert reached.wait(30)
                orders.hang_up(worker.engine.others[0]._leader)
                deployment.add_worker("aggregated")
                assert worker.engine.wait(0)
            answer.result().assert_same(expected[1])
        assert worker.server.broken.is_set()
        worker.kill()
