import pytest

from dynamo_mm.bench.figures import measure
from dynamo_mm.bench.plan import TimedReply
from dynamo_mm.bench.results import Series, Targets, Trial

TARGETS = Targets(first_token_ms=1500, gap_ms=600)


def reply(*times, tokens=None, sent=0.0, **fields):
    tokens = tokens or len(times)
    return TimedReply(
        tokens, sent=sent, finished=times[-1], token_times=times, output_tokens=tokens, **fields
    )


def series(*values, figure, failures=None):
    common = {"workload": "w", "server": "s", "requests": 1, "failures": failures or {}}
    return Series([Trial(repeat=1, figures={figure: value}, **common) for value in values])


def test_figures_of_one_stream():
    figures = measure([reply(11, 11.25, 11.5, 12, sent=10)], TARGETS)
    assert figures["first_token_p50_ms"] == 1000
    assert (figures["gap_p50_ms"], figures["gap_max_ms"]) == (250, 500)
    assert (figures["decode_tokens_per_s"], figures["output_tokens_per_s"]) == (3, 2)


def test_rates_count_tokens_from_usage_not_chunks():
    figures = measure([reply(1, 2, tokens=11)], TARGETS)
    assert (figures["decode_tokens_per_s"], figures["tokens_per_chunk"]) == (10, 5.5)


def test_goodput_leaves_out_late_starts_stalls_and_failures():
    replies = [reply(1, 1.5), reply(2, 2.5), reply(1, 2), reply(4, error="cut")]
    figures = measure(replies, TARGETS)
    assert (figures["goodput_per_s"], figures["requests_per_s"]) == (1 / 4, 3 / 4)


def test_background_requests_stay_out_of_the_latencies():
    images = [reply(3, 5, background=True), reply(5, 6, sent=2, background=True)]
    figures = measure([reply(1, 1.25), *images], TARGETS)
    assert (figures["first_token_p99_ms"], figures["gap_max_ms"]) == (1000, 250)
    assert (figures["background_first_token_p50_ms"], figures["background_overlaps"]) == (3000, 1)


def test_one_stall_of_four_streams_shows_in_the_p999_gap():
    times = [index / 100 + (index > 100) for index in range(256)]
    assert measure([reply(*times)] * 4, TARGETS)["gap_p999_ms"] == pytest.approx(1010)


def test_a_single_chunk_gives_no_gap_and_no_decode_rate():
    assert not {"gap_p50_ms", "decode_tokens_per_s"} & measure([reply(1)], TARGETS).keys()


@pytest.mark.parametrize(("figure", "ratio"), [("requests_per_s", 0.5), ("gap_p999_ms", 2)])
def test_a_ratio_of_medians_is_above_one_for_the_better_server(figure, ratio):
    ours, theirs = series(1, 2, 90, figure=figure), series(4, figure=figure)
    assert ours.advantage_over(theirs, figure) == ratio
    assert ours.advantage_over(series(4, figure=figure, failures={"cut": 1}), figure) is None
