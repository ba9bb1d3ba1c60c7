import json
import time
from contextlib import contextmanager
from urllib.request import urlopen

import openai
import psutil

from dynamo_mm.config.deployment import DeploymentConfig, RoleConfig
from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.config.router import RouterConfig
from dynamo_mm.control.deployment import Deployment
from tests.parallel.conftest import FAMILY, LONG_ANSWER, QUESTIONS
from tests.support.asking import ask
from tests.support.waiting import wait_until


@contextmanager
def serving(model, backend="NIXL", **sizes):
    settings = {"dtype": "float32", "max_num_tokens": 64, "transfer_backend": backend}
    config = DeploymentConfig(
        str(model),
        FrontendConfig(served_model_name="test", port=0),
        {
            role: RoleConfig(1, EngineConfig(tensor_parallel_size=size, **settings), gpus=0)
            for role, size in sizes.items()
        },
        RouterConfig(disaggregation_strategy="prefill_first", worker_wait_timeout=200),
    )
    with (
        Deployment(config) as deployment,
        openai.OpenAI(base_url=f"{deployment.url}/v1", api_key="none", max_retries=0) as client,
    ):
        yield deployment.url, client


def worker(url, role):
    with urlopen(f"{url}/workers") as response:
        return next(row for row in json.load(response)["workers"] if row["role"] == role)


def follower_process():
    """Among the processes that this one started."""
    children = psutil.Process().children(recursive=True)
    (process,) = [child for child in children if child.name().startswith("ray::Follower")]
    return process


def assert_answers_come_from_received_kv(url, client, references):
    for messages, reference in zip(QUESTIONS, references, strict=True):
        ask(client, messages).assert_same(reference)
    stats = worker(url, "decode")
    assert stats["prompt_tokens_computed"] == 0
    assert not stats["failed_reads"]


def test_two_prefill_ranks_feed_one_decode_rank_and_then_rest(checkpoint, expected):
    with serving(checkpoint(FAMILY), prefill=2, decode=1) as (url, client):
        assert_answers_come_from_received_kv(url, client, expected[0])
        follower = follower_process()
        for process in (follower, psutil.Process(worker(url, "prefill")["pid"])):
            listeners = [c for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
            assert {c.laddr.ip.removeprefix("::ffff:") for c in listeners} == {"127.0.0.1"}
        before = sum(follower.cpu_times()[:2])
        time.sleep(2)
        assert sum(follower.cpu_times()[:2]) - before < 0.2


def test_one_prefill_rank_feeds_two_decode_ranks_which_die_together(checkpoint, expected):
    with serving(checkpoint(FAMILY), prefill=1, decode=2) as (url, client):
        assert_answers_come_from_received_kv(url, client, expected[0])
        leader = psutil.Process(worker(url, "decode")["pid"])
        moved = ask(client, QUESTIONS[0], LONG_ANSWER, midway=follower_process().kill)
        moved.assert_same(expected[1])
        wait_until(lambda: not leader.is_running())
        assert 0 < worker(url, "decode")["generated_tokens"] < LONG_ANSWER
