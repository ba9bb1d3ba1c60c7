import random
from dataclasses import replace

import numpy as np
import pytest

from dynamo_mm.protocol.fairness import Standing
from dynamo_mm.protocol.messages import Cancel, Compute, NeedAssets
from dynamo_mm.protocol.request import Generate, Hint, Sampling
from tests.engine.echo import MIXES, POISON, Echo, expected, make_prompt


def predicting(prompt, tokens):
    return replace(prompt, hints=(Hint("prediction", np.array(tokens, np.int32)),))


def submit(echo, job, pieces, count, predict=None, standing=None, **sampling):
    """`predict` makes a prediction of the right answer."""
    prompt, seen = make_prompt(pieces, echo.two_way)
    prompt = replace(prompt, standing=standing or Standing())
    right = expected(seen, count, echo.groups)
    if predict:
        prompt = predicting(prompt, predict(right))
    echo.engine.submit(Compute(job, job, prompt, Generate(Sampling(count, **sampling))))
    return right


def spoiled(rng, tokens):
    """Right, partly right or wrong: tokens are changed, left out and put in."""
    rate = rng.choice([0, 0.1, 0.3, 1])
    edits = ([[], [rng.randrange(200)], [token, rng.randrange(200)]] for token in tokens)
    return [
        each
        for token, edit in zip(tokens, edits, strict=True)
        for each in (rng.choice(edit) if rng.random() < rate else [token])
    ]


def test_a_prompt_advances_in_useful_chunks_where_every_step_misses_the_gap_target(model):
    echo = Echo(model, token_gap_target_ms=1e-6, kv_max_tokens=1024)
    submit(echo, "stream", [1], 500)
    for _ in range(3):
        echo.step()
    wanted = submit(echo, "long", [2] * 320, 1)
    for _ in range(21):
        echo.step()
    assert echo.tokens["long"] == wanted


def random_pieces(rng, earlier):
    pieces = list(rng.choice(earlier))[: rng.randint(0, 25)] if rng.random() < 0.6 else []
    while len(pieces) < 25 and rng.random() < 0.93:
        is_picture = rng.random() < 0.1 and sum(isinstance(p, tuple) for p in pieces) < 3
        pieces.append((rng.randrange(4), rng.choice([1, 9])) if is_picture else rng.randint(1, 3))
    earlier.append(pieces or [1])
    return earlier[-1]


def random_standing(rng):
    return Standing(rng.choice("aaabc"), rng.choice([1, 4]), rng.randint(-1, 1), rng.random() < 0.2)


def run_random_load(model, mix, seed, predicts=False):
    rng = random.Random(seed)
    echo = Echo(
        model,
        MIXES[mix],
        two_way=seed % 3 == 2,
        overlap=seed % 2 == 1,
        pages=rng.choice([3, 16]),
        tokens_per_block=rng.choice([2, 4, 16]),
        kv_max_tokens=rng.choice([96, 128, 512]),
        max_num_tokens=rng.choice([3, 8, 64]),
        max_batch_size=rng.choice([2, 16]),
        enable_chunked_prefill=rng.random() < 0.8,
        enable_block_reuse=rng.random() < 0.8,
        token_gap_target_ms=0 if predicts else 60,
    )
    wanted, cancelled, earlier = {}, set(), [[1]]
    for job in map(str, range(25)):
        stop = tuple(rng.sample(range(200), rng.choice([0, 10])))
        pieces = random_pieces(rng, earlier)
        predict = (lambda right: spoiled(rng, right)) if predicts else None
        standing = random_standing(random.Random(f"{seed} {job}")) if seed % 5 > 1 else None
        tokens = submit(
            echo, job, pieces, rng.randint(1, 40), predict, standing, stop_token_ids=stop
        )
        ends = [place + 1 for place, token in enumerate(tokens) if token in stop]
        wanted[job] = tokens[: min(ends, default=None)]
        for _ in range(rng.choice([0, 0, 1, 6])):
            echo.step()
        if rng.random() < 0.2:
            cancelled.add(victim := rng.choice(list(wanted)))
            echo.engine.submit(Cancel(victim))
    echo.finish()

    assert not echo.failures
    for job, tokens in wanted.items():
        got = echo.tokens.get(job, [])
        assert got == (tokens[: len(got)] if job in cancelled else tokens), (seed, job)
    assert not echo.held()
    return echo.engine.stats()


@pytest.mark.parametrize("mix", MIXES)
def test_any_mix_of_chunks_hits_preemptions_and_cancels_gives_the_right_tokens(model, mix):
    runs = [run_random_load(model, mix, seed) for seed in range(40 if mix == "full" else 18)]
    assert mix == "state" or sum(stats.preemptions for stats in runs)  # a state never grows
    assert sum(stats.prompt_tokens_cached for stats in runs)


@pytest.mark.parametrize("mix", MIXES)
def test_right_wrong_and_partly_right_drafts_change_no_token(model, mix, cheap_drafts):
    runs = [run_random_load(model, mix, seed, predicts=True) for seed in range(18)]
    assert mix == "state" or sum(stats.preemptions for stats in runs)
    drafted, accepted = np.sum([(s.drafted_tokens, s.accepted_tokens) for s in runs], 0)
    assert 500 < accepted < drafted - 500


@pytest.mark.parametrize("mix", ["full", "all"])
def test_a_draft_that_breaks_the_model_is_only_dropped(model, mix, cheap_drafts):
    echo = Echo(model, MIXES[mix], kv_max_tokens=512)
    right = submit(echo, "a", [1, 2], 20, lambda tokens: [*tokens[:9], POISON, *tokens[10:]])
    echo.finish()
    assert echo.tokens == {"a": right} and not echo.held()


def test_a_prediction_is_found_again_after_each_kind_of_edit(model, cheap_drafts):
    echo = Echo(model, kv_max_tokens=512)
    right = submit(
        echo, "a", [1], 160, lambda t: [*t[:30], 0, *t[31:70], *t[75:110], 0, 0, *t[110:]]
    )
    echo.finish()
    assert echo.tokens["a"] == right and echo.engine.stats().steps < 25


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("poison", [POISON, (255, 3)])
@pytest.mark.parametrize("mix", ["full", "all"])
def test_a_job_that_breaks_the_model_fails_alone(model, mix, overlap, poison):
    echo = Echo(model, MIXES[mix], overlap=overlap, kv_max_tokens=512)
    running = submit(echo, "running", [1, 2, 3], 20)
    for _ in range(3):
        echo.step()
    submit(echo, "bad", [1, poison, 2], 5)
    beside = submit(echo, "beside", [2, (1, 9), 3], 5)
    echo.finish()
    assert echo.tokens == {"running": running, "beside": beside}
    assert {job: failed.status for job, failed in echo.failures.items()} == {"bad": 500}
    assert not echo.held()


def test_what_can_never_fit_is_refused_and_what_fits_in_turn_finishes(model):
    echo = Echo(model, pages=2, kv_max_tokens=256)
    submit(echo, "too long", [1] * 250, 7)
    submit(echo, "too much media", [(1, 129), 1], 1)
    wanted = {str(name): submit(echo, str(name), [(name, 100), 1], 3) for name in range(3)}
    wanted["whole pool"] = submit(echo, "whole pool", [2] * 250, 6)
    echo.finish()
    assert echo.tokens == wanted
    assert {job: failed.status for job, failed in echo.failures.items()} == {
        "too long": 400,
        "too much media": 400,
    }


def test_a_stream_gets_a_token_in_every_step_of_a_long_prefill(model):
    echo = Echo(model, kv_max_tokens=1024, max_num_tokens=16, drafts=False)
    submit(echo, "stream", [1], 800)
    echo.step()
    submit(echo, "long", [2] * 150, 1)
    while "long" not in echo.tokens:
        before = len(echo.tokens["stream"])
        echo.step()
        assert len(echo.tokens["stream"]) == before + 1
    assert len(echo.tokens["stream"]) > 150 // 16


@pytest.mark.parametrize("mix", ["full", "window", "full+state", "all"])
def test_requests_that_arrive_together_compute_their_common_prefix_once(model, mix):
    echo = Echo(model, MIXES[mix], kv_max_tokens=1024, tokens_per_block=4)
    for job in range(4):
        submit(echo, str(job), [(1, 39), 1, job + 1], 2)
    echo.finish()
    stats = echo.engine.stats()
    assert (stats.prompt_tokens_computed, stats.tiles_encoded) == (40 + 4, 1)


@pytest.mark.parametrize(("pieces", "adapter"), [([(1, 9)], b""), ([1], b"a")])
def test_an_asset_is_asked_for_again_when_the_job_that_asked_has_left(model, pieces, adapter):
    echo = Echo(model, enable_lora=True, max_loras=1)
    for number in (1, 2):
        prompt, seen = make_prompt([number, *pieces])
        prompt = replace(prompt, adapter=adapter)
        echo.engine.submit(Compute(str(number), str(number), prompt, Generate(Sampling(3))))
    (unanswered,) = (e for e in echo.engine.step().events if isinstance(e, NeedAssets))
    echo.engine.submit(Cancel(unanswered.job))
    echo.finish()
    assert echo.tokens == {"2": expected(seen, 3)} and not echo.held()
