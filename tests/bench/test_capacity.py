import json
import re
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

from dynamo_mm.bench.capacity import profile as profiling
from dynamo_mm.bench.capacity import rehearsal, sizing
from dynamo_mm.bench.capacity.profile import StepProfile, measure_profile
from dynamo_mm.bench.capacity.simulation import Simulator
from dynamo_mm.bench.capacity.sizing import TOPOLOGIES, Sizer
from dynamo_mm.bench.capacity.traffic import Specimen, Traffic
from dynamo_mm.bench.content import RandomContent
from dynamo_mm.bench.goodput import arrivals
from dynamo_mm.bench.results import Targets
from dynamo_mm.bench.workloads import mixed_queries
from dynamo_mm.cli.main import main
from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.engine import torch_engine
from dynamo_mm.engine.loading import Needs, load
from dynamo_mm.models.registry import open_model
from dynamo_mm.protocol.request import TileData
from tests.engine.echo import make_prompt
from tests.support.local import local_deployment

# An image takes 0.5 s, a prompt's token 1 ms, and a stream's step 10 ms. A block is 1 MB.
PROFILE = StepProfile(
    subject={},
    hardware="",
    decode={1: 0.01, 16: 0.04},
    prefill={1: 0.01, 10: 0.01, 1000: 1.0},
    seconds_per_value=0.0005,
    tower_pieces=10,
    frontend_seconds=[0.02],
    pools=[(512, 10**6)],
    embedding_pages=64,
    max_seq_len=4096,
)


@pytest.fixture(scope="module")
def simulator(checkpoint):
    prompt, _ = make_prompt([(1, 64), *[5] * 136])
    key = prompt.items[0].tiles[0].key
    specimen = Specimen(prompt, {key: TileData(key, np.zeros(1000, np.uint8))}, 0)
    model, targets = open_model(checkpoint("smolvlm")), Targets(first_token_ms=2000, gap_ms=250)
    return Simulator(model, EngineConfig(), PROFILE, [specimen], 5, targets, network_gbps=1000)


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(profiling, "_LEAST_SECONDS", 0)
    monkeypatch.setattr(sizing, "_LEAST_REQUESTS", 50)
    monkeypatch.setattr(sizing, "_WINDOW", 8)


def first_tokens(run):
    return [reply.token_times[0] - reply.sent for reply in run.replies]


@pytest.mark.parametrize("roles", TOPOLOGIES.values(), ids=list(TOPOLOGIES))
def test_a_lone_request_takes_the_sum_of_its_stages_and_no_cache_helps_the_next(simulator, roles):
    run = simulator.run(dict.fromkeys(roles, 1), [0, 10])
    assert first_tokens(run) == pytest.approx([0.02 + 0.5 + 0.2] * 2, abs=0.01)
    assert np.diff(run.replies[0].token_times) == pytest.approx([0.01] * 4)
    assert sum(run.busy.values()) == pytest.approx(2 * 0.74 / 10.76, rel=0.01)
    assert torch_engine.time is time


def test_a_slow_network_delays_only_a_split_request(simulator):
    slow = replace(simulator, network_gbps=0.056)  # a second for its seven blocks
    [whole], [split] = (
        first_tokens(slow.run(fleet, [0]))
        for fleet in ({"aggregated": 1}, {"prefill": 1, "decode": 1})
    )
    assert whole == pytest.approx(0.72, abs=0.01) and 0.8 < split - whole < 1.01


def test_one_prefill_worker_queues_as_theory_says(simulator):

    starts = arrivals(200, 0.5 / 0.7)
    run = replace(simulator, output_tokens=1).run({"prefill": 1, "decode": 1}, starts)
    free, waits = 0, []
    for start in starts:
        free = max(free, start + 0.02) + 0.7
        waits.append(free - start)
    # The engine interleaves requests, so each ends no sooner than in a plain queue.
    assert np.mean(waits) <= np.mean(first_tokens(run)) < 1.2 * np.mean(waits)
    assert run.busy["prefill"] == pytest.approx(0.5, abs=0.02)


def test_workers_go_to_the_role_that_lacks_them(simulator):
    sized = Sizer(simulator, TOPOLOGIES["epd"]).fewest_workers(6)
    assert (
        4 <= sized.fleet["encode"] <= 6
        and sized.fleet["prefill"] == 2
        and sized.fleet["decode"] == 1
    )
    assert sum(seconds <= 2 for seconds in first_tokens(sized.run)) >= 0.9 * len(sized.run.replies)
    short = simulator.run({**sized.fleet, "encode": 2}, arrivals(60, 6))
    assert short.misses.most_common(1)[0][0] == "encode"


def test_more_workers_take_more_each_but_never_more_than_their_work_allows(simulator, monkeypatch):
    monkeypatch.setattr(sizing, "LARGEST_SEARCHED", 6)
    sizer = Sizer(simulator, TOPOLOGIES["pd"])
    two, six, twelve = map(sizer.highest_rate, (2, 6, 12))
    assert (two.fleet, six.fleet) == ({"prefill": 1, "decode": 1}, {"prefill": 5, "decode": 1})
    assert 0.4 < two.rate < six.rate / 5 < 1.1 / 0.7
    assert (twelve.fleet, twelve.rate) == ({"prefill": 10, "decode": 2}, 2 * six.rate)


def test_targets_that_a_lone_request_misses_are_impossible(simulator):
    hurried = replace(simulator, targets=Targets(first_token_ms=700, gap_ms=250))
    assert not Sizer(hurried, TOPOLOGIES["aggregated"]).is_possible


def test_the_default_load_is_the_benchmarks_mixed():
    assert Traffic().queries(RandomContent(1), 4) == mixed_queries(RandomContent(1), 4)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_windows_and_recurrent_states_are_profiled_and_simulated(simulator, checkpoint, family):
    model = open_model(checkpoint(family))
    config = EngineConfig(dtype="float32", kv_max_tokens=1024, max_num_tokens=64)
    specimens = [Specimen(make_prompt([5] * 200)[0], {}, 0)]
    loaded = load(model, config, Needs(tower=False), torch.device("cpu"))
    profile = measure_profile(loaded, specimens, 5, {})
    assert 1 in profile.decode and max(profile.decode) <= 5  # the pool holds no more
    own = replace(simulator, model=model, config=config, profile=profile, specimens=specimens)
    run = own.run({"prefill": 1, "decode": 1}, [0, 0, 0])
    assert [len(reply.token_times) for reply in run.replies] == [5] * 3


def test_the_command_profiles_once_then_plans_and_is_checked_against_a_server(
    checkpoint, tmp_path, capsys, monkeypatch, request
):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    file, model = tmp_path / "profile.json", checkpoint("smolvlm")
    line = f"plan {model} --profile {file} --threads 1 --max-batch-size 4 --max-num-tokens 64 "
    line += "--output-tokens 3 --prompt-words 5 --images 0.1 --image-size 64x48 "

    def plan(more):
        return main((line + more).split()), *capsys.readouterr()

    status, out, err = plan("--rate 0.01 --first-token-ms 60000 --gap-ms 60000")
    assert status == 0 and "Profiling" in err and "Simulated" in out
    answers = ["--workers 1", "--prefill 1 --decode 1", "--encode 1 --prefill 1 --decode 1"]
    assert re.findall(r"^(--.*?)  ", out, re.MULTILINE) == answers
    assert json.loads(file.read_text())["seconds_per_value"] > 0

    status, out, err = plan("--rate 1 --first-token-ms 0.001")
    assert status == 1 and "need faster workers" in out and "Profiling" not in err
    status, _, err = plan("--rate 1 --quantization int8")
    assert status == 1 and "measured with --quantization None, not int8" in err

    monkeypatch.setattr(rehearsal, "_SECONDS", 0)
    with local_deployment(model, "split") as deployment:
        status, out, _ = plan(f"--rate 20 --check {deployment.url}")
        assert deployment.stats()["decode"]["generated_tokens"] == 3 * (4 + 30)
    assert status == 0 and "30 requests at 20/s with --prefill 1 --decode 1" in out
    assert re.search(r"^real .*% \d+%\nsimulated .*% \d+%$", out, re.MULTILINE)
