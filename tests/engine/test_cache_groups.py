"""What Full, Window and State groups hold, reuse and hand over, on the echo model."""

import random

import pytest

from dynamo_mm.protocol.messages import Cancel, Compute, Offer, Received
from dynamo_mm.protocol.request import Export, Generate, Sampling
from tests.engine.echo import FULL, MIXES, STATE, WINDOW, Echo, expected, make_prompt
from tests.engine.test_scheduling import predicting, random_pieces, spoiled, submit
from tests.support.local import nixl_transport
from tests.support.waiting import wait_until

BLOCK = 4


def answer(echo, pieces, count):
    """Its tokens, and how many of the prompt's were found in the cache."""
    before = echo.engine.stats().prompt_tokens_cached
    wanted = submit(echo, "turn", pieces, count)
    echo.finish()
    assert echo.tokens.pop("turn") == wanted
    return wanted, echo.engine.stats().prompt_tokens_cached - before


def most_held(echo, group):
    pool, most = echo.engine._groups[group].pool, 0
    while echo.step():
        most = max(most, pool.size - pool.free)
    return most


@pytest.mark.parametrize("mix", ["window", "full+chunk", "full+state"])
def test_a_sequences_memory_stops_growing_where_its_layers_forget(model, mix):
    def held(prompt, output):
        echo = Echo(model, MIXES[mix], tokens_per_block=BLOCK, max_num_tokens=8, kv_max_tokens=2048)
        wanted = submit(echo, "job", [2] * prompt, output)
        most = most_held(echo, -1)
        assert echo.tokens["job"] == wanted
        return most

    assert held(60, 60) == held(900, 60) == held(60, 600) <= (29 + 8) // BLOCK + 3


def test_the_longest_sequence_runs_in_a_window_pool_far_shorter_than_it(model):
    room = (2048 + 2048 // 4) * 8  # a token takes 8 bytes in each group
    echo = Echo(model, (FULL, WINDOW), max_num_tokens=32, max_seq_len=2048, kv_max_bytes=room)
    full, window = (group.pool.size for group in echo.engine._groups)
    assert 4 * window <= full
    answer(echo, [1, 2, 3] * 676, 20)


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize(("length", "output"), [(21, 14), (24, 1), (24, 9), (3, 30)])
def test_a_second_turn_reuses_the_first_up_to_its_last_whole_block(model, mix, length, output):
    echo = Echo(model, MIXES[mix], tokens_per_block=BLOCK, kv_max_tokens=512)
    first = [1, 2, 3] * (length // 3)
    reply, _ = answer(echo, first, output)
    # The last token of a reply is never run.
    assert answer(echo, [*first, *reply, 1, 2], 3)[1] == (length + output - 1) // BLOCK * BLOCK
    # Templates drop a reply's reasoning, so a second turn may part from the first at its prompt.
    assert answer(echo, [*first, 199, 199], 3)[1] == length // BLOCK * BLOCK


def test_a_recurrent_model_resumes_after_a_picture_and_learns_a_shared_opening(model):
    echo = Echo(model, (FULL, STATE), tokens_per_block=BLOCK, kv_max_tokens=512)
    assert [answer(echo, [1, (1, 20), *[n] * 9], 2)[1] for n in (1, 2)] == [0, 20]
    assert [answer(echo, [3] * 17 + [n] * 9, 2)[1] for n in (4, 5, 6)] == [0, 0, 16]


@pytest.fixture
def connect(model):
    opened = []

    def pair(mix, **settings):
        opened.extend(Echo(model, MIXES[mix], connect=nixl_transport, **settings) for _ in "pd")
        return opened[-2:]

    yield pair
    for echo in opened:
        echo.engine.close()


def relay(prefill, decode, lost=()):
    """One step of each, as a router would join them. Offers of `lost` jobs come too late."""
    prefill.step()
    decode.step()
    offers = [event for event in prefill.events if isinstance(event, Offer)]
    ended = [event.job for event in decode.events if isinstance(event, Received)]
    prefill.events.clear()
    decode.events.clear()
    for job in ended + [offer.job for offer in offers if offer.last and offer.job in lost]:
        prefill.engine.submit(Cancel(job))
    prefill.step()
    for offer in offers:
        decode.engine.submit(offer)


def split(prefill, decode, job, pieces, count, moved=0, predict=None):
    """A `moved` job has so many tokens from a worker that died."""
    prompt, seen = make_prompt(pieces, decode.two_way)
    tokens = expected(seen, count, decode.groups)
    if predict:
        prompt = predicting(prompt, predict(tokens))
    output = tuple(tokens[:moved])
    prefill.engine.submit(Compute(job, job, prompt, Export(Sampling(1)), output))
    decode.engine.submit(
        Compute(job, job, prompt, Generate(Sampling(count), expects_kv=True), output)
    )
    return tokens[moved:]


def settle(prefill, decode, lost=()):
    def is_idle():
        for _ in range(50):
            relay(prefill, decode, lost)
        return not (prefill.held() or decode.held() or prefill.step() or decode.step())

    wait_until(is_idle)
    assert not prefill.failures | decode.failures


def run_random_split(connect, mix, seed, predicts=False):
    rng = random.Random(seed)
    prefill, decode = connect(
        mix,
        two_way=seed % 3 == 2,
        overlap=seed % 2 == 1,
        tokens_per_block=rng.choice([2, 4, 16]),
        kv_max_tokens=rng.choice([96, 128, 512]),
        max_num_tokens=rng.choice([3, 8, 64]),
        max_batch_size=rng.choice([2, 16]),
        token_gap_target_ms=0 if predicts else 60,
    )
    wanted, lost, cancelled, earlier = {}, set(), set(), [[1]]
    for job in map(str, range(20)):
        count = rng.randint(1, 40)
        moved = rng.randrange(count) if rng.random() < 0.3 else 0
        pieces = random_pieces(rng, earlier)
        predict = (lambda right: spoiled(rng, right)) if predicts else None
        wanted[job] = split(prefill, decode, job, pieces, count, moved, predict)
        lost |= {job} if rng.random() < 0.15 else set()
        for _ in range(rng.choice([0, 1, 6])):
            relay(prefill, decode, lost)
        if rng.random() < 0.15:
            cancelled.add(victim := rng.choice(list(wanted)))
            for echo in (prefill, decode):
                echo.engine.submit(Cancel(victim))
    settle(prefill, decode, lost)
    for job, tokens in wanted.items():
        got = decode.tokens.get(job, [])
        assert got == (tokens[: len(got)] if job in cancelled else tokens), (seed, job)
    return decode.engine.stats()


@pytest.mark.parametrize("mix", MIXES)
def test_any_mix_of_hand_offs_moves_lost_leases_and_cancels_gives_the_right_tokens(connect, mix):
    runs = [run_random_split(connect, mix, seed) for seed in range(6)]
    for counter in ("prompt_tokens_received", "prompt_tokens_cached", "failed_reads"):
        assert sum(getattr(stats, counter) for stats in runs), counter


@pytest.mark.parametrize("mix", MIXES)
def test_drafts_change_no_token_through_hand_offs_and_moves(connect, mix, cheap_drafts):
    runs = [run_random_split(connect, mix, seed, predicts=True) for seed in range(4)]
    assert 0 < sum(s.accepted_tokens for s in runs) < sum(s.drafted_tokens for s in runs)


@pytest.mark.parametrize("mix", ["window", "state"])
def test_only_the_window_or_the_state_is_sent(connect, mix):
    prefill, decode = connect(mix, tokens_per_block=BLOCK, kv_max_tokens=1024)
    totals = []
    for job, length in enumerate([101, 801]):
        wanted = split(prefill, decode, str(job), [job + 1] * length, 3)
        settle(prefill, decode)
        assert decode.tokens[str(job)] == wanted
        totals.append(decode.engine.stats().kv_bytes_received)
    assert totals[1] == 2 * totals[0] > 0
    assert decode.engine.stats().prompt_tokens_computed == 0
