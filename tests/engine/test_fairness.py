import random
import threading
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import pytest

from dynamo_mm.engine import shares
from dynamo_mm.engine.tiles.encoder import Owner
from dynamo_mm.protocol.fairness import FairQueue, Ledger, Standing
from dynamo_mm.protocol.messages import Compute, MediaReady, Output
from dynamo_mm.protocol.request import Generate, Sampling
from tests.engine.echo import MIXES, Echo, make_prompt
from tests.engine.test_scheduling import submit

HEAVY, LIGHT = Standing("heavy"), Standing("light")


def steps_until(echo, job):
    return next(count for count in range(5000) if job in echo.tokens or not echo.step())


@pytest.mark.parametrize("mix", ["full", "all"])
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    "lack", [{"max_batch_size": 4, "kv_max_tokens": 4096}, {"kv_max_tokens": 512}], ids=str
)
def test_a_tenant_that_fills_a_worker_makes_room_and_goes_on_unchanged(model, mix, overlap, lack):
    echo = Echo(model, MIXES[mix], overlap=overlap, tokens_per_block=4, **lack)
    wanted = {str(n): submit(echo, str(n), [n + 1] * 100, 300, standing=HEAVY) for n in range(9)}
    for _ in range(12):
        echo.step()
    assert echo.engine.stats().waiting
    wanted["light"] = submit(echo, "light", [50] * 100, 5, standing=LIGHT)
    assert steps_until(echo, "light") <= 4
    echo.finish()
    assert echo.tokens == wanted and not echo.held()


def test_tenants_that_both_have_more_to_do_are_served_by_their_weights(model):
    echo = Echo(model, max_batch_size=4, kv_max_tokens=4096, enable_block_reuse=False)
    for number in range(150):
        submit(echo, f"a{number}", [1] * 40, 6, standing=Standing("a", 3))
        submit(echo, f"b{number}", [2] * 40, 6, standing=Standing("b", 1))
    while len(echo.tokens) < 120:
        echo.step()
    assert 85 <= sum(job.startswith("a") for job in echo.tokens) <= 95


def first_served(echo, kind, count):
    """Steps until so many jobs have had an event of that kind, and gives their tenants."""
    while len(jobs := dict.fromkeys(e.job for e in echo.events if isinstance(e, kind))) < count:
        assert echo.engine.wait(10) and echo.step()
    return Counter(job[0] for job in list(jobs)[:count])


def test_the_tower_is_divided_by_weight(model):
    echo = Echo(model, pages=128, kv_max_tokens=8192, max_batch_size=128)
    echo.engine._tiles._encoder._batch_pixels = 1
    for number in range(120):
        standing = Standing("a", 3) if number >= 60 else Standing("b", 1)
        submit(echo, f"{standing.tenant}{number}", [(number, 9)], 1, standing=standing)
    assert 27 <= first_served(echo, MediaReady, 40)["a"] <= 33


def test_adapters_are_loaded_by_weight(model):
    echo = Echo(model, enable_lora=True, max_loras=1, kv_max_tokens=4096)
    for number in range(120):
        standing = Standing("a", 3) if number >= 60 else Standing("b", 1)
        prompt = replace(make_prompt([1] * 9)[0], adapter=bytes([number]), standing=standing)
        job = f"{standing.tenant}{number}"
        echo.engine.submit(Compute(job, job, prompt, Generate(Sampling(1))))
    assert 29 <= first_served(echo, Output, 40)["a"] <= 31


def test_the_grammars_of_a_tenant_that_has_used_less_for_its_weight_go_first(model):
    echo, gate, compiled = Echo(model), threading.Event(), []
    engine, standings = echo.engine, {"b": Standing("b", 1), "a": Standing("a", 3)}
    engine._constraints.compile = lambda asked, _: compiled.append(asked.grammar) or (None, None)
    engine._grammar_thread.submit(gate.wait, 30)
    for name, standing in standings.items():
        engine._scheduler.shares.charge(standing, 50 * standing.weight**0.5)
        submit(echo, name, [1], 1, standing=standing, grammar=name)
    echo.step()
    gate.set()
    assert first_served(echo, Output, 2) and compiled == ["a", "b"]


def test_pictures_count_towards_a_share(model):
    echo = Echo(model)
    shares = echo.engine._scheduler.shares
    submit(echo, "a", [(1, 9), 1], 1, standing=HEAVY)
    submit(echo, "b", [2] * 10, 1, standing=LIGHT)
    echo.finish()
    assert shares.used(HEAVY) > shares.used(LIGHT) > 0


def test_priority_orders_a_tenants_work_and_starves_none(model):
    echo = Echo(model, max_batch_size=1)
    submit(echo, "humble", [1], 1, standing=Standing(priority=9))
    for number in range(12):
        submit(echo, str(number), [2], 1, standing=Standing(priority=-number))
    echo.finish()
    assert list(echo.tokens)[:5] == ["11", "10", "9", "humble", "8"]


def test_batch_work_gives_way_and_still_advances(model):
    echo = Echo(model, max_batch_size=2, kv_max_tokens=4096, enable_block_reuse=False)
    for number in range(100):
        submit(echo, f"batch{number}", [1] * 20, 4, standing=Standing(is_batch=True))
        submit(echo, f"chat{number}", [2] * 20, 4)
    while len(echo.tokens) < 68:
        echo.step()
    assert 2 <= sum(job.startswith("batch") for job in echo.tokens) <= 7


def test_batches_take_short_steps_only_for_a_while_after_another_request(model, monkeypatch):
    def computed():
        return echo.engine.stats().prompt_tokens_computed + echo.engine.stats().generated_tokens

    def largest_step(name):
        batch, totals = Standing(is_batch=True), [computed()]
        jobs = {f"{name}{n}": [n + 1] * 20 for n in range(50)}
        wanted = {job: submit(echo, job, prompt, 9, standing=batch) for job, prompt in jobs.items()}
        while any(len(echo.tokens.get(job, ())) < 9 for job in jobs):
            echo.step()
            totals.append(computed())
        assert {job: echo.tokens[job] for job in jobs} == wanted
        return max(after - before for before, after in pairwise(totals))

    echo = Echo(model, kv_max_tokens=4096, max_batch_size=64, enable_block_reuse=False)
    assert largest_step("before") >= 50
    submit(echo, "chat", [1] * 8, 1)
    echo.finish()
    assert largest_step("beside") <= 32 + 2  # a prompt's last token also gives the answer's first
    monkeypatch.setattr(shares, "_WARY_SECONDS", 0)
    assert largest_step("after") >= 50


def test_a_prompt_does_not_wait_for_a_batchs_media(model):
    echo = Echo(model, kv_max_tokens=4096)
    echo.engine._tiles._encoder._batch_pixels = 1
    clip = [(frame, 9) for frame in range(40)]
    wanted = {"clip": submit(echo, "clip", clip, 1, standing=Standing(is_batch=True))}
    while not (encoded := echo.engine.stats().tiles_encoded):
        echo.step()
    wanted["chat"] = submit(echo, "chat", [2] * 20, 1)
    steps_until(echo, "chat")
    assert echo.engine.stats().tiles_encoded == encoded
    echo.finish()
    assert echo.tokens == wanted


def test_one_tenants_batch_passes_the_media_of_anothers(model):
    echo = Echo(model, kv_max_tokens=4096)
    echo.engine._tiles._encoder._batch_pixels = 1
    heavy, light = (Standing(name, is_batch=True) for name in "ab")
    wanted = {str(n): submit(echo, str(n), [(n, 9)], 1, standing=heavy) for n in range(20)}
    while not echo.engine.stats().tiles_encoded:
        echo.step()
    wanted["light"] = submit(echo, "light", [2] * 20, 1, standing=light)
    assert steps_until(echo, "light") <= 2
    echo.finish()
    assert echo.tokens == wanted


def test_short_prompts_pass_a_long_one_which_still_advances(model):
    echo = Echo(model, max_num_tokens=64, kv_max_tokens=4096, enable_block_reuse=False)
    wanted = submit(echo, "long", [1] * 1000, 1)
    echo.step()
    submit(echo, "short", [2] * 8, 1)
    assert steps_until(echo, "short") <= 2
    for number in range(80):
        submit(echo, str(number), [3] * 64, 1)
        echo.step()
    assert echo.tokens["long"] == wanted


def test_a_photo_passes_a_clip_in_the_tower(model):
    echo = Echo(model, kv_max_tokens=4096)
    echo.engine._tiles._encoder._batch_pixels = 1
    submit(echo, "clip", [(frame, 9) for frame in range(40)], 1)
    for _ in range(5):
        echo.step()
    submit(echo, "photo", [(99, 9)], 1)
    assert steps_until(echo, "photo") <= 6 and "clip" not in echo.tokens


def test_embeddings_are_let_go_once_their_kv_exists(model):
    echo = Echo(model, pages=3, kv_max_tokens=4096)
    wanted = {"first": submit(echo, "first", [(1, 9), (2, 9), (3, 9)], 400)}
    steps_until(echo, "first")
    wanted["second"] = submit(echo, "second", [(4, 9)], 2)
    assert steps_until(echo, "second") <= 6
    echo.finish()
    assert echo.tokens == wanted


def test_only_jobs_that_are_worked_on_are_said_to_advance(model):
    echo = Echo(model, max_batch_size=1, max_num_tokens=8)
    submit(echo, "running", [1] * 100, 1)
    submit(echo, "waiting", [2] * 100, 1)
    echo.step()
    assert echo.engine.advanced() == {"running"} and not echo.engine.advanced()


def test_a_ledger_forgets_old_use_and_idle_parties():
    ledger = Ledger(100)
    for number in range(10_000):
        ledger.charge(Standing(str(number)), 10)
    assert len(ledger._used) < 500
    assert ledger.used(Standing("9989")) == pytest.approx(ledger.used(Standing("9999")) / 2)
    queue = FairQueue(ledger)
    for name in ("9999", "0", "9990"):
        queue.add(Owner(name, Standing(name)))
    assert [owner.request for owner in queue.heads()] == ["0", "9990", "9999"]


def test_a_queue_keeps_the_ledgers_order():
    rng, ledger = random.Random(0), Ledger(100)
    queue, sizes, turns = FairQueue(ledger), {}, Counter()
    for number in range(500):
        standing = Standing((name := rng.choice("abc")), ord(name) - 96, rng.randint(-1, 1))
        ledger.charge(standing, rng.random())
        queue.add(owner := Owner(str(number), standing), size := rng.randrange(3))
        sizes[owner] = size
        if number > 100:
            first = ledger.order(sizes)[0].standing.tenant
            taken = ledger.order(sizes, sizes.get, turns[first])[0]
            assert queue.take() == taken
            del sizes[taken]
            turns[first] = (turns[first] + 1) * any(o.standing.tenant == first for o in sizes)
            ledger.charge(taken.standing, 5)
