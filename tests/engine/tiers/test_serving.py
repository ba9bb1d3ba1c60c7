"""Tiers behind the router and the API, on tiny checkpoints of real families."""

import json
import os
import shutil
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.engine.loading import Needs, load
from dynamo_mm.engine.tiers.opening import open_stores, stamp
from dynamo_mm.models.loading.checkpoint import Checkpoint
from dynamo_mm.models.registry import open_model
from tests.parallel.threads import engines
from tests.support.asking import ask, cut_off, paused, question
from tests.support.local import local_deployment, with_tiers
from tests.support.waiting import wait_until

pytestmark = pytest.mark.usefixtures("cheap_reads")

ASKED = question("What comes next? " * 60, 1)


@contextmanager
def served(folder, topology="aggregated", load_engine=with_tiers, router=None, **engine):
    how = {"engine": engine, "load_engine": load_engine, "router": router}
    with local_deployment(folder, topology, **how) as deployment:
        yield deployment
        deployment.wait_written()


def hits(answer):
    return answer.usage.prompt_tokens_details.model_dump(exclude_none=True)


def whole_blocks(answer):
    return (answer.usage.prompt_tokens - 1) // 32 * 32


def total(deployment, counter):
    deployment.wait_drained()
    return sum(stats[counter] for stats in deployment.stats().values())


@pytest.mark.parametrize(
    ("family", "topology", "engine"),
    [
        ("smolvlm", "aggregated", {"dtype": "bfloat16"}),
        ("smolvlm", "aggregated", {"dtype": "bfloat16", "kv_cache_dtype": "int8"}),
        ("gemma3", "split", {}),
        ("qwen3_5", "epd", {}),
    ],
)
def test_after_a_restart_the_answer_is_the_same_and_says_where_it_came_from(
    checkpoint, family, topology, engine
):
    with served(checkpoint(family), topology, **engine) as deployment:
        first, from_pool = (ask(deployment.client, ASKED) for _ in range(2))
    with served(checkpoint(family), topology, **engine) as deployment:
        again = ask(deployment.client, ASKED)
        assert not total(deployment, "tiles_encoded")
        metrics = urllib.request.urlopen(f"{deployment.url}/metrics").read().decode()
    again.assert_same(first)
    assert again.logprobs == (first if engine else from_pool).logprobs
    cached = whole_blocks(first)
    assert (hits(first), hits(from_pool)) == ({"cached_tokens": 0}, {"cached_tokens": cached})
    assert hits(again) == {"cached_tokens": cached, "cached_tokens_disk": cached}
    assert again.timing["cached_tiles_disk"] == again.timing["cached_tiles"] > 0
    rows = [
        row
        for row in metrics.splitlines()
        if row.startswith("dynamo_worker_prompt_tokens_from_disk")
    ]
    assert sum(float(row.split()[-1]) for row in rows) == cached


def change_one_weight(folder):
    """In place, with the file's size and time kept, where the quick identity does not look."""
    path, identity = folder / "model.safetensors", open_model(folder).identity
    before = path.stat()
    whole = bytearray(path.read_bytes())
    largest = max(Checkpoint(folder)._tensors.values(), key=lambda each: each.end - each.start)
    whole[largest.start + (largest.end - largest.start) // 28 * 4] ^= 1
    path.write_bytes(whole)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert open_model(folder).identity == identity


def test_nothing_that_changes_the_bits_or_the_owner_ever_hits(checkpoint, tmp_path):
    def found(folder, **engine):
        with served(folder, **engine) as deployment:
            timing = ask(deployment.client, ASKED, 1).timing
        return timing["cached_tokens"] > 0, timing["cached_tiles"] > 0

    copy = shutil.copytree(checkpoint("smolvlm"), tmp_path / "copy")
    assert found(checkpoint("smolvlm")) == (False, False)
    with served(copy) as deployment:
        others = {"salt": "other"}, {"extra_headers": {"X-Tenant-Id": "other"}}
        for whose in others:
            timing = ask(deployment.client, ASKED, 1, **whose).timing
            assert not (timing["cached_tokens"] or timing["cached_tiles"])
        timing = ask(deployment.client, question("What comes next? " * 60, 2), 1).timing
        assert not (timing["cached_tokens"] or timing["cached_tiles"])
    assert found(copy) == (True, True)
    assert found(copy, disk_cache_gb=0) == (False, False)
    assert found(copy, dtype="float16") == (False, False)
    assert found(copy, quantization="int8") == (False, False)
    assert found(copy, kv_cache_dtype="int8") == (False, True)
    assert found(copy, tokens_per_block=16) == (False, True)
    settings = next(copy.glob("*process*.json"))
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"image_std": [0.4] * 3}))
    assert found(copy) == (False, False)
    change_one_weight(copy)
    assert found(copy) == (False, False)


def test_weights_that_change_while_they_load_are_kept_off_the_disk(checkpoint, tmp_path, caplog):
    model = open_model(shutil.copytree(checkpoint("smolvlm"), tmp_path / "copy"))
    stamps = stamp(model)
    loaded = load(model, EngineConfig(dtype="float32"), Needs(), torch.device("cpu"))
    assert open_stores(loaded, stamps)
    change_one_weight(model.directory)
    assert not open_stores(loaded, stamps)
    assert "changed while it was loaded" in caplog.text


def test_another_instruction_set_never_hits(checkpoint, monkeypatch):
    from dynamo_mm.kernels.cpu.backend import instruction_sets

    if len(names := list(instruction_sets())) < 2:
        pytest.skip("this processor runs one instruction set")
    for name in (names[0], names[-1]):
        monkeypatch.setenv("DYNAMO_MM_INSTRUCTION_SET", name)
        with served(checkpoint("smolvlm"), dtype="bfloat16") as deployment:
            assert hits(ask(deployment.client, ASKED, 1)) == {"cached_tokens": 0}


@pytest.mark.parametrize("counts", [{"aggregated": 2}, {"prefill": 2, "decode": 1}])
def test_a_worker_reads_from_another_what_it_lacks(checkpoint, counts):
    router = {"router_mode": "round-robin"}
    with served(checkpoint("qwen3_5"), counts, router=router, disk_cache_gb=0) as deployment:
        first = ask(deployment.client, ASKED)
        again = ask(deployment.client, ASKED)
        assert total(deployment, "tiles_encoded") == again.timing["cached_tiles_peer"]
    again.assert_same(first)
    assert again.route["prefill_worker_id"] != first.route["prefill_worker_id"]
    assert hits(again)["cached_tokens_peer"] == whole_blocks(first)


@pytest.mark.parametrize("fault", ["silent", "dead"])
def test_a_lender_that_does_not_answer_costs_only_the_hit(checkpoint, monkeypatch, fault):
    monkeypatch.setattr(
        "dynamo_mm.router.borrowing._PATIENCE_SECONDS", 0.1 if fault == "silent" else 60
    )
    router = {"router_mode": "round-robin"}
    with served(
        checkpoint("smolvlm"), {"aggregated": 2}, router=router, disk_cache_gb=0
    ) as deployment:
        first = ask(deployment.client, ASKED)
        deployment.wait_drained()
        lender = deployment.workers[first.route["decode_worker_id"]]
        with ThreadPoolExecutor(1) as pool, paused(lender) as reached:
            asking = pool.submit(ask, deployment.client, ASKED)
            assert reached.wait(30)
            if fault == "dead":
                cut_off(deployment, lender)
            again = asking.result()
        lender.kill()
    again.assert_same(first)
    assert (hits(again), again.timing["migrations"]) == ({"cached_tokens": 0}, 0)


def test_a_moved_stream_encodes_nothing_again(checkpoint):
    with served(checkpoint("smolvlm")) as deployment:
        reference, victim = (
            ask(deployment.client, ASKED, 20, salt="a"),
            deployment.workers["aggregated-0"],
        )
        with ThreadPoolExecutor(1) as pool:
            with paused(victim, lambda stats: stats.generated_tokens >= 25) as reached:
                asking = pool.submit(ask, deployment.client, ASKED, 20)
                assert reached.wait(30)
                wait_until(lambda: not victim.engine.stats().pages_unwritten)
                cut_off(deployment, victim)
            victim.kill()
            heir = deployment.add_worker("aggregated")
            asking.result().assert_same(reference)
        deployment.wait_drained()
        assert not heir.server.stats.tiles_encoded
        assert heir.server.stats.prompt_tokens_from_disk >= whole_blocks(reference)


def test_a_worker_of_two_ranks_keeps_and_borrows_every_ranks_part(checkpoint):
    folder, ranks = checkpoint("qwen3_5"), engines({"aggregated": 2}, tiers=True)
    with served(folder, load_engine=ranks) as deployment:
        first = ask(deployment.client, ASKED)
    with served(folder, load_engine=ranks) as deployment:
        from_disk = ask(deployment.client, ASKED)
    how = {"router": {"router_mode": "round-robin"}, "disk_cache_gb": 0}
    with served(folder, {"aggregated": 2}, ranks, **how) as deployment:
        _, from_peer = (ask(deployment.client, ASKED) for _ in range(2))
    for answer, part in ((from_disk, "cached_tokens_disk"), (from_peer, "cached_tokens_peer")):
        answer.assert_same(first)
        assert hits(answer)[part] == whole_blocks(first)
