import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from dynamo_mm.errors import StartupError
from dynamo_mm.models.registry import open_model
from tests.engine.trtllm.conftest import answer, create, only_on_stand_in, text, url
from tests.support.media import image_url
from tests.support.waiting import wait_until

FAMILY = "qwen2_5_vl"


def library(deployment, worker):
    return deployment.workers[worker].engine._llm


def test_a_client_that_leaves_ends_its_request(trtllm, topology):
    deployment = trtllm(FAMILY, topology)

    def generated():
        deployment.wait_drained()
        return sum(stats["generated_tokens"] for stats in deployment.stats().values())

    before = generated()
    with create(deployment, max_tokens=4000, stream=True) as stream:
        next(stream)
    assert generated() - before < 4000


@only_on_stand_in
def test_an_abort_waits_for_the_transfer(trtllm):
    deployment = trtllm(FAMILY, "split")
    decode = library(deployment, "decode-0")
    earlier = len(decode.results)
    decode.may_transfer.clear()
    with pytest.raises(openai.APITimeoutError):
        create(deployment, max_tokens=4000, timeout=1)
    wait_until(lambda: not any(deployment.router._requests))
    job, _ = wait_until(lambda: next(iter(deployment.workers["decode-0"].engine._jobs.values())))
    wait_until(lambda: job._cancelled)
    decode.may_transfer.set()
    (result,) = decode.results[earlier:]
    wait_until(result.aborted)
    assert not result.aborted_in_transfer


@only_on_stand_in
def test_a_stalled_transfer_is_retried_and_an_overlong_prompt_stays_whole(serving, ours):
    transfer = {"max_tokens_in_buffer": 64, "kv_transfer_timeout_ms": 500}
    with serving("llama", "split", cache_transceiver_config=transfer) as deployment:
        long = text("long " * 30)
        assert answer(deployment, long) == answer(ours("llama"), long)
        decode = library(deployment, "decode-0")
        decode.may_transfer.clear()
        with ThreadPoolExecutor(1) as pool:
            pending = pool.submit(answer, deployment)
            wait_until(lambda: deployment.stats()["decode"]["failed_reads"])
            decode.may_transfer.set()
            assert pending.result() == answer(ours("llama"))


@only_on_stand_in
def test_requests_move_off_a_library_that_has_stopped(serving, ours):
    part, options = url(image_url(seed=9)), {"max_tokens": 30, "frequency_penalty": 1}
    with serving(FAMILY, "split") as deployment, ThreadPoolExecutor(2) as pool:
        first = library(deployment, "decode-0")
        first.may_step.clear()
        moved = pool.submit(answer, deployment, part, **options)
        wait_until(lambda: deployment.stats()["decode"]["generated_tokens"])
        first.shutdown()
        worker, finding_out = deployment.workers["decode-0"], pool.submit(answer, deployment, n=4)
        wait_until(worker.server.broken.is_set)
        deployment.add_worker("decode")
        assert finding_out.result()[2] == 48
        assert moved.result() == answer(ours(FAMILY), part, **options)
        first.may_step.set()
        worker.kill()


@only_on_stand_in
def test_a_failed_executor_moves_its_request_and_ends_its_worker(serving, ours):
    with serving("llama") as deployment, ThreadPoolExecutor(1) as pool:
        worker, first = deployment.workers["aggregated-0"], library(deployment, "aggregated-0")
        first.may_step.clear()
        moved = pool.submit(answer, deployment)
        wait_until(lambda: deployment.stats()["aggregated"]["generated_tokens"])
        first.has_failed = True
        first.may_step.set()
        wait_until(worker.server.broken.is_set)
        deployment.add_worker("aggregated")
        assert moved.result() == answer(ours("llama"))
        worker.kill()


@only_on_stand_in
@pytest.mark.parametrize("limit", ["max_num_tokens", "max_seq_len"])
def test_a_prompt_that_the_library_finds_too_long_gets_a_400(serving, limit):
    with serving("llama") as deployment:
        setattr(library(deployment, "aggregated-0").args, limit, 64)
        with pytest.raises(openai.BadRequestError, match="TensorRT-LLM refused"):
            create(deployment, text("long " * 80))
        assert answer(deployment)[2] == 12


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("llama", {"token_gap_target_ms": 5}, "invalid argument: token_gap_target_ms"),
        ("llama", {"kv_cache_config": {"free_gpu_memory_fraction": 2}}, "free_gpu_memory_fraction"),
        (FAMILY, {"guided_decoding_backend": "llguidance"}, "vocab_size_padded"),
        (FAMILY, {"lora_config": {}}, "only for models of text"),
        ("llama", {"speculative_config": {"decoding_type": "Eagle"}}, "not by Eagle"),
        ("smolvlm", {}, "does not serve the model type smolvlm; it serves llama"),
    ],
)
def test_a_start_that_cannot_work_names_its_cause(serving, family, settings, cause):
    with pytest.raises(StartupError, match=cause), serving(family, **settings):
        pass


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_a_format_that_only_our_engine_reads_is_refused(serving, checkpoint, tmp_path, method):
    from dynamo_mm.engine.trtllm.engine import TrtllmEngine

    shutil.copytree(checkpoint("llama"), tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": method, "bits": 4, "group_size": 32}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=f"cannot read {method} checkpoints"):
        TrtllmEngine(open_model(tmp_path, settings_only=True), {}, "aggregated")
