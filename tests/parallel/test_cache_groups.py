"""Windows, recurrent states and experts, between workers of unequal ranks and through a death."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.parallel.threads import engines
from tests.router.test_faults import cut_off
from tests.support.asking import ask, paused, question
from tests.support.local import local_deployment
from tests.support.tiny_models import IMAGE_FAMILIES
from tests.support.tiny_others import SERVED_IMAGES

ENGINE = {"max_num_tokens": 24, "tokens_per_block": 8}
TOKENS = 30
MIXES = ("mistral", "llama4", "nemotron_h_omni", "qwen3_5_moe", "gemma4", "gemma4_with_audio")


@pytest.fixture(scope="module")
def case(request, checkpoint):
    """A folder, a question, and the answer of one worker with one rank."""
    pictures = (1,) * (request.param in (*IMAGE_FAMILIES, *SERVED_IMAGES))
    folder, asked = checkpoint(request.param), question("What comes next? " * 4, *pictures)
    with local_deployment(folder) as deployment:
        return folder, asked, ask(deployment.client, asked, TOKENS)


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("case", MIXES, indirect=True)
def test_two_ranks_and_one_hand_over_every_group(case, role):
    folder, asked, reference = case
    load = engines({role: 2}, graphs=True)
    with local_deployment(folder, "split", engine=ENGINE, load_engine=load) as deployment:
        for _ in range(2):
            answer = ask(deployment.client, asked, TOKENS)
            answer.assert_same(reference)
        deployment.wait_drained()
        decode = deployment.stats()["decode"]
    assert answer.usage.prompt_tokens_details.cached_tokens >= answer.usage.prompt_tokens - 8
    assert decode["prompt_tokens_received"]
    assert not decode["prompt_tokens_computed"]


@pytest.mark.parametrize(
    ("role", "counter"), [("prefill", "steps"), ("decode", "generated_tokens")]
)
@pytest.mark.parametrize("case", [*MIXES, "gemma2", "glm4v"], indirect=True)
def test_an_answer_goes_on_unchanged_when_its_worker_dies(case, role, counter):
    folder, asked, reference = case
    with local_deployment(folder, "split", engine=ENGINE) as deployment:
        victim, count = deployment.workers[f"{role}-0"], 2 if role == "prefill" else 11
        with ThreadPoolExecutor(1) as pool:
            with paused(victim, lambda stats: getattr(stats, counter) >= count) as reached:
                asking = pool.submit(ask, deployment.client, asked, TOKENS)
                assert reached.wait(30)
                cut_off(deployment, victim)
            victim.kill()
            deployment.add_worker(role)
            answer = asking.result()
    answer.assert_same(reference)
    assert answer.timing["migrations"] == 1


@pytest.mark.parametrize(
    ("family", "dtype", "ranks"),
    [("gemma4", "bfloat16", 1), ("qwen3_5_moe", "bfloat16", 1), ("mistral", "float32", 2)],
)
def test_8_bit_kv_gives_one_answer_in_fewer_bytes(checkpoint, family, dtype, ranks):
    folder, asked = checkpoint(family), question("What comes next? " * 4)

    def run(topology, kv, **options):
        engine = ENGINE | {"dtype": dtype, "kv_cache_dtype": kv, "tokens_per_block": 16}
        with local_deployment(folder, topology, engine=engine, **options) as deployment:
            answer = ask(deployment.client, asked, TOKENS)
            deployment.wait_drained()
            return answer, deployment.stats()["decode"]["kv_bytes_received"]

    wide, wide_bytes = run("split", "auto")
    narrow, narrow_bytes = run("split", "int8", load_engine=engines({"prefill": ranks}))
    narrow.assert_same(run("aggregated", "int8")[0])
    assert narrow.logprobs != wide.logprobs
    assert narrow.logprobs[0] == pytest.approx(wide.logprobs[0], abs=0.1)
    assert 0 < narrow_bytes < wide_bytes
