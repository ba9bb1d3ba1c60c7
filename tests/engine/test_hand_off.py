"""Two engines with real NIXL between them, stepped by hand."""

import pytest

from dynamo_mm.protocol.messages import Cancel, Compute, Offer, Received
from dynamo_mm.protocol.request import Export, Generate, Sampling
from tests.engine.echo import Echo, expected, make_prompt
from tests.support.local import nixl_transport
from tests.support.waiting import wait_until

PROMPT, SEEN = make_prompt([1, 2, 3] * 7 + [(1, 9), 2])


@pytest.fixture
def pair(model):
    settings = {"tokens_per_block": 4, "kv_max_tokens": 48, "max_num_tokens": 8}
    engines = [Echo(model, connect=nixl_transport, **settings) for _ in range(2)]
    yield engines
    for echo in engines:
        echo.engine.close()


def prefill(echo, job="p", prompt=PROMPT):
    echo.engine.submit(Compute(job, job, prompt, Export(Sampling(1))))
    echo.finish()
    return [event for event in echo.events if isinstance(event, Offer) and event.job == job]


def start_decode(echo, offers):
    echo.engine.submit(Compute("d", "d", PROMPT, Generate(Sampling(5), expects_kv=True)))
    for offer in offers:
        echo.engine.submit(Offer("d", offer.handoff, offer.last))


def decode(echo, offers):
    start_decode(echo, offers)
    wait_until(lambda: echo.finish() or len(echo.tokens.get("d", ())) == 5)
    assert echo.tokens.pop("d") == expected(SEEN, 5)
    assert Received("d") in echo.events
    assert not echo.held()
    return echo.engine.stats()


def test_kv_is_offered_chunk_by_chunk_and_no_token_is_computed_again(pair):
    offers = prefill(pair[0])
    assert [offer.last for offer in offers] == [False] * (len(offers) - 1) + [True]
    assert len(offers) > 2
    stats = decode(pair[1], offers)
    assert (stats.prompt_tokens_received, stats.prompt_tokens_computed) == (len(SEEN), 0)
    assert pair[0].held() == {"leases": 1, "kv_blocks_used": 8}
    pair[0].engine.submit(Cancel("p"))
    pair[0].finish()
    assert not pair[0].held()


def test_the_first_token_leaves_before_the_decode_worker_runs_a_step(pair):
    start_decode(pair[1], prefill(pair[0]))
    wait_until(lambda: pair[1].step() and pair[1].tokens)
    assert pair[1].tokens == {"d": expected(SEEN, 1)}
    assert pair[1].engine.stats().steps == 0


@pytest.mark.parametrize("overlap", [False, True])
def test_a_step_that_both_samples_and_exports_keeps_their_logits_apart(model, pair, overlap):
    both = Echo(
        model, connect=nixl_transport, overlap=overlap, tokens_per_block=4, kv_max_tokens=256
    )
    try:
        before, after = make_prompt([2, 3]), make_prompt([3, 1, 2])
        both.engine.submit(Compute("before", "before", before[0], Generate(Sampling(9))))
        both.engine.submit(Compute("p", "p", PROMPT, Export(Sampling(1))))
        both.engine.submit(Compute("after", "after", after[0], Generate(Sampling(9))))
        both.finish()
        assert both.tokens == {"before": expected(before[1], 9), "after": expected(after[1], 9)}
        offers = [event for event in both.events if isinstance(event, Offer)]
        assert decode(pair[1], offers).prompt_tokens_computed == 0
    finally:
        both.engine.close()


def test_decode_reads_only_the_blocks_that_it_lacks(pair):
    offers = prefill(pair[0])
    first = decode(pair[1], offers)
    second = decode(pair[1], offers)
    assert second.kv_bytes_received - first.kv_bytes_received == first.kv_bytes_received // 8


def test_kv_whose_lease_has_ended_is_not_used(pair):
    offers = prefill(pair[0])
    pair[0].engine.submit(Cancel("p"))
    prefill(pair[0], "churn", make_prompt([3] * 47)[0])
    stats = decode(pair[1], offers)
    assert (stats.failed_reads, stats.prompt_tokens_computed) == (1, len(SEEN))


class HeldReads:
    name = "held"

    def __init__(self):
        self.pending = []

    def read(self, read, done):
        self.pending.append(done)


@pytest.mark.parametrize("ending", ["cancel", "timeout"])
def test_blocks_under_a_read_stay_reserved_until_it_ends(model, pair, ending):
    transport = HeldReads()
    timeout = 1 if ending == "timeout" else 60_000
    echo = Echo(
        model,
        connect=lambda _: transport,
        tokens_per_block=4,
        kv_max_tokens=64,
        kv_transfer_timeout_ms=timeout,
    )
    start_decode(echo, prefill(pair[0]))
    echo.finish()
    if ending == "cancel":
        echo.engine.submit(Cancel("d"))
        echo.finish()
    else:
        assert wait_until(lambda: echo.finish() or echo.tokens) == {"d": expected(SEEN, 5)}
    assert echo.held() == {"kv_blocks_used": 2}
    transport.pending.pop()(True)
    echo.finish()
    assert not echo.held()
