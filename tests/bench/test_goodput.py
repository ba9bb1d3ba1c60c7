import itertools
import json
import math
import random

import pytest

from dynamo_mm.bench import goodput
from dynamo_mm.bench.client import HttpServer
from dynamo_mm.bench.content import RandomContent
from dynamo_mm.bench.figures import meets
from dynamo_mm.bench.plan import GIVEN_UP, LoadPlan, Patience, TimedReply, User, ask
from dynamo_mm.bench.results import Targets
from dynamo_mm.bench.workloads import CustomLoad
from tests.bench.scripted import ROLE, full_answer, run_bench, scripted_server, token

TARGETS = Targets(first_token_ms=2000, gap_ms=250)


def queue(plan, seconds):
    """The replies of a server that takes one request at a time."""
    replies, free = [], 0
    for user in plan.users:
        free = max(free, user.start_s) + seconds
        replies.append(TimedReply(1, sent=user.start_s, finished=free, token_times=[free]))
    return replies


def searched(seconds, server=queue):
    dialogue = goodput.search(CustomLoad(prompt_words=1).queries, 30, RandomContent(0), TARGETS, 1)
    plans = [next(dialogue)]
    try:
        while True:
            plans.append(dialogue.send(server(plans[-1], seconds)))
    except StopIteration as end:
        return plans, end.value[1]["highest_rate_per_s"]


@pytest.mark.parametrize("seed", range(20))
def test_the_search_ends_within_a_tenth_of_the_limit(seed):
    limit, search, runs = 2 ** random.Random(seed).uniform(-5, 8), goodput.RateSearch(1), 0
    while not search.is_over:
        search.record(passed=search.rate <= limit)
        runs += 1
    assert limit / 1.1 <= search.best <= limit and runs <= 13


@pytest.mark.parametrize("seconds", [0.01, 0.5, 1.9])
def test_a_fast_server_is_not_credited_with_a_burst_that_it_could_not_keep_up(seconds):
    plans, rate = searched(seconds)
    assert 0 < rate * seconds < 1.12
    [best] = [plan for plan in plans if plan.note == f"at {rate:.3g}/s"]
    assert sum(meets(r, TARGETS) for r in queue(best, seconds)) >= 0.9 * len(best.users)


def test_a_server_that_is_late_even_when_idle_has_no_goodput():
    assert searched(2.1)[1] == 0


def send(server, **how):
    query, alone_s = ask([{"type": "text", "text": "a"}], 2), how.pop("alone_s", math.inf)
    users = [User([query], start, alone_s=alone_s) for start in how.pop("starts")]
    client = HttpServer("it", server.url, model=None, api_key=None, timeout_s=60)
    return client.run(LoadPlan(users, skips_idle_time=True, **how), lambda: None)


def test_idle_time_is_skipped_but_those_that_would_overlap_still_do():
    with scripted_server(lambda body: [1.0, *full_answer(body)]) as server:
        replies = send(server, starts=[3600, 3600.01, 7200])
    assert not any(reply.error for reply in replies) and server.most_active == 2
    assert replies[2].sent >= replies[1].finished


def test_a_request_whose_time_alone_is_known_is_sent_again_only_if_it_would_meet_another():
    with scripted_server(lambda body: [1.0, *full_answer(body)]) as server:
        replies = send(server, starts=[0, 3600, 3600.01, 7200], alone_s=1)
    assert [bool(reply.sent) for reply in replies] == [False, True, True, False]
    assert not any(reply.error for reply in replies)


def test_remembered_replies_spare_requests_and_change_no_result():
    def remembering(plan, seconds):
        replies, free = queue(plan, seconds), 0
        for place, (user, following) in enumerate(itertools.pairwise(plan.users)):
            is_idle, free = free <= user.start_s, replies[place].finished
            if is_idle and user.start_s + user.alone_s < following.start_s:
                replies[place] = TimedReply(1)
                spared.append(place)
        return replies

    spared = []
    assert searched(1.9, remembering)[1] == searched(1.9)[1] and len(spared) > 30


@pytest.mark.parametrize("script", [[ROLE, 600], [ROLE, token(), 600]], ids=["first", "gap"])
def test_a_run_is_given_up_while_its_late_requests_still_wait(script):
    targets = Targets(first_token_ms=400, gap_ms=400)
    with scripted_server(lambda body: script) as server:
        patience = Patience(lambda reply: meets(reply, targets), 1)
        replies = send(server, starts=[0, 0, 3600], patience=patience)
    assert [reply.error for reply in replies] == [GIVEN_UP] * 3 and len(server.bodies) == 2
    # Or a suite would take the server for hung, and stop it.
    assert replies[2].finished - replies[2].sent == 0


def test_the_command_searches_with_a_load_of_ones_own(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(goodput, "_HIGHEST_RATE", 2.5)
    monkeypatch.setattr(goodput, "_LEAST_WINDOW", 0)
    flags = "--requests 5 --prompt-words 3 --output-tokens 2 --first-token-ms 6e4 --gap-ms 6e4"
    with scripted_server() as server:
        run_bench("goodput", "--url", server.url, *flags.split(), "--output", tmp_path / "r.json")
    assert sum(len(b["messages"][0]["content"][0]["text"].split()) == 3 for b in server.bodies) == 9
    trial = json.loads((tmp_path / "r.json").read_text())["trials"][1]
    assert trial["figures"]["highest_rate_per_s"] == 2 and "requests_per_s" not in trial["figures"]
    assert "highest rate with 90% on target" in capsys.readouterr().out
