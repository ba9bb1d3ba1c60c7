import pytest

from dynamo_mm.protocol.fairness import FairQueue, Ledger, Standing
from tests.engine.echo import MIXES, Echo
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
    assert ledger.used(("9989", False)) == pytest.approx(ledger.used(("9999", False)) / 2)
    queue = FairQueue(ledger)
    for name in ("9999", "0", "9990"):
        queue.add(name, Standing(name))
    assert list(queue.heads()) == ["0", "9990", "9999"]
