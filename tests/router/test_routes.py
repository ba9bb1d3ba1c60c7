import random
from types import SimpleNamespace

import pytest

from dynamo_mm.protocol.messages import Report
from dynamo_mm.protocol.request import Tile
from dynamo_mm.protocol.status import WorkerStats
from dynamo_mm.router.cache_index import CacheIndex
from dynamo_mm.router.peer import Peer
from dynamo_mm.router.policy import Demand, Policy
from tests.support.asking import ask, question
from tests.support.local import local_deployment


@pytest.mark.parametrize("seed", range(5))
def test_the_index_agrees_with_plain_sets(seed):
    rng = random.Random(seed)
    index, held = CacheIndex(), {}
    keys = [bytes([number]) for number in range(6)]
    for _ in range(300):
        if len(held) < 2 or rng.random() < 0.15:
            held[index.join()] = set()
        slot = rng.choice(list(held))
        if rng.random() < 0.05:
            index.leave(slot)
            del held[slot]
            continue
        stored, guessed = rng.sample(keys, 3), rng.sample(keys, 2)
        evicted = set(rng.sample(keys, 1)) - set(stored)
        index.expect(slot, guessed)
        index.update(slot, stored, evicted)
        index.settle(slot, guessed)
        held[slot] = (held[slot] | set(stored)) - evicted
        prefixes, rows = index.prefix_blocks(keys), index.tile_rows(Tile(k, 3) for k in keys)
        for slot, own in held.items():
            assert prefixes[slot] == [*(key in own for key in keys), False].index(False)
            assert rows[slot] == 3 * len(own)


@pytest.mark.parametrize(
    ("mode", "backlog", "waiting", "chosen"),
    [
        ("kv", 100, 0, {0}),
        ("kv", 100, 2, {1, 2}),
        ("kv", 10_000, 0, {1, 2}),
        ("least-loaded", 100, 0, {1, 2}),
        ("round-robin", 10_000, 0, {0, 1, 2}),
    ],
)
def test_each_mode_weighs_caches_and_load_its_own_way(mode, backlog, waiting, chosen):
    index = CacheIndex()
    engine = SimpleNamespace(block_size=32, disk="")
    peers = [Peer(str(number), engine, None, index, "") for number in range(3)]
    hashes = [bytes([number]) for number in range(10)]
    index.update(0, hashes, ())
    peers[0].expect(peers[0].open(None), backlog, ())
    peers[0].take(Report((), WorkerStats(waiting=waiting)))
    policy = Policy(mode, index)
    picks = [policy.for_prompt("prefill", peers, Demand(330, hashes, [])) for _ in range(6)]
    assert {pick.peer.slot for pick in picks} == chosen


@pytest.mark.parametrize(
    ("backlog", "disks", "lends", "read_cost", "chosen", "borrows"),
    [
        (100, "aab", True, 0.1, 0, False),  # the holder is hardly busy
        (3000, "aab", True, 0.1, 1, False),  # it shares its disk with one of the idle
        (3000, "abc", True, 0.1, 1, True),
        (3000, "abc", False, 0.1, 0, False),
        (3000, "aab", True, 0.9, 0, False),  # reading is nearly as slow as computing
        (30_000, "aab", True, 2.0, 1, False),
    ],
)
def test_a_busy_worker_that_has_the_prefix_is_weighed_against_idle_ones_that_must_read_it(
    backlog, disks, lends, read_cost, chosen, borrows
):
    index, hashes = CacheIndex(), tuple(bytes([number]) for number in range(125))
    peers = [Peer("", SimpleNamespace(block_size=32, disk=d), None, index, "") for d in disks]
    for peer in peers:
        peer.take(Report((), read_costs=(("disk", read_cost), ("peer", read_cost))))
    peers[0].take(Report((), stored=hashes, disk_stored=hashes))
    peers[0].expect(peers[0].open(None), backlog, ())
    demand = Demand(4010, hashes, [])
    pick = Policy("kv", index).for_prompt("prefill", peers, demand, peers if lends else ())
    assert (pick.peer, pick.lender) == (peers[chosen], peers[0] if borrows else None)
    assert pick.uncached_tokens == (10 if read_cost < 1 else 4010)


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
@pytest.mark.parametrize("counts", [{"aggregated": 3}, {"prefill": 3, "decode": 1}])
def test_a_picture_returns_to_the_worker_that_has_seen_it(checkpoint, family, counts):
    with local_deployment(checkpoint(family), counts) as deployment:
        first = {seed: ask(deployment.client, question("One?", seed)).route for seed in range(3)}
        assert len({route["prefill_worker_id"] for route in first.values()}) == 3
        for seed in (2, 0, 0, 1):
            # Other text in front leaves only the embedding to be found.
            messages = [{"role": "system", "content": f"Be brief {seed}."}, *question("Two?", seed)]
            again = ask(deployment.client, messages)
            assert again.route["prefill_worker_id"] == first[seed]["prefill_worker_id"]
            assert again.route["encode_worker_ids"] == []


def test_a_false_belief_about_caches_changes_no_answer(checkpoint):
    routing = {"disaggregation_strategy": "decode_first"}
    with local_deployment(checkpoint("smolvlm"), "epd", router=routing) as deployment:
        honest = ask(deployment.client, question("Which?", 1))
        index = deployment.router._connections.index
        index.prefix_blocks = lambda hashes: index._add_up({0b111: len(hashes)})
        index.tile_rows = lambda tiles: index._add_up({0b111: sum(tile.rows for tile in tiles)})
        misled = ask(deployment.client, question("Which?", 1), salt="cold")
    misled.assert_same(honest)
    assert (misled.route["prefill_worker_id"], misled.timing["cached_tokens"]) == ("decode-0", 0)


def test_short_and_cached_prompts_stay_on_the_decode_worker(checkpoint):
    routing = {"disaggregation_strategy": "decode_first", "max_local_prefill_tokens": 64}
    short, long, picture = question("Hi"), question("word " * 40), question("Hi", 1)
    with local_deployment(checkpoint("qwen2_vl"), "split", router=routing) as deployment:
        answers = [ask(deployment.client, m) for m in (short, long, long, picture, picture)]
    places = [answer.route["prefill_worker_id"].partition("-")[0] for answer in answers]
    assert places == ["decode", "prefill", "decode", "prefill", "decode"]
    answers[2].assert_same(answers[1])
    answers[4].assert_same(answers[3])


def test_the_stages_add_up_to_the_time_of_the_first_token(checkpoint):
    with local_deployment(checkpoint("smolvlm"), "epd") as deployment:
        answer = ask(deployment.client, question("Hi", 1))
    stages = ["fetch", "tokenize", "queue", "encode", "prefill", "transfer"]
    times = [answer.timing[f"{stage}_ms"] for stage in stages]
    assert min(times) > 0
    assert sum(times) == pytest.approx(answer.timing["ttft_ms"], rel=0.25)
    assert answer.route == {
        "encode_worker_ids": ["encode-0"],
        "prefill_worker_id": "prefill-0",
        "decode_worker_id": "decode-0",
    }
