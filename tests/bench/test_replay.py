import json
from collections import Counter

import pytest

from dynamo_mm.bench.replay import made_up_trace, read_trace, sample
from dynamo_mm.errors import StartupError
from tests.bench.scripted import ROLE, finish, run_bench, scripted_server, token


def line(time, length, *ids, output=32):
    fields = {"timestamp": time, "input_length": length, "output_length": output, "hash_ids": ids}
    return json.dumps(fields)


def words(body):
    return body["messages"][0]["content"][0]["text"].split()


def shared(one, other):
    return [*(a == b for a, b in zip(one, other, strict=False)), False].index(False)


def perfect_cache():
    """It finds every word that it has seen, and says that a quarter of them came from the disk."""
    seen = [[]]

    def answer(body):
        prompt = words(body)
        hits = max(shared(prompt, earlier) for earlier in seen)
        hits *= hits > 2  # and not by chance
        seen.append(prompt)
        details = {"cached_tokens": hits, "cached_tokens_disk": hits // 4}
        usage = {"prompt_tokens": len(prompt), "completion_tokens": body["max_tokens"]}
        end = {"choices": [], "usage": usage | {"prompt_tokens_details": details}}
        # So slow that the trace shrinks as far as it can.
        return [ROLE, 2.2 if len(seen) == 3 else 0, *[token()] * body["max_tokens"], finish(), end]

    return answer


def test_a_cache_that_forgets_nothing_gets_the_most_that_the_trace_allows(tmp_path, capsys):
    long = range(100, 120)
    lines = [line(0, 10240, *long), line(9000, 10496, *long, 7), line(5000, 1024, 100, 8)]
    # The last has a known id, but behind another prefix.
    lines += ["", line(9500, 1024, 9, 101, output=0)]
    (trace := tmp_path / "t.jsonl").write_text("\ufeff" + "\r\n".join(lines), encoding="utf-8")
    with scripted_server(perfect_cache()) as server:
        flags = "--trace", trace, "--output", tmp_path / "r.json", "--seed", 1
        assert run_bench("replay", "--url", server.url, *flags) == 0
    sent = [(len(words(body)), body["max_tokens"]) for body in server.bodies[2:]]
    assert sent == [(640, 2), (64, 2), (656, 2), (64, 1)]
    figures = json.loads((tmp_path / "r.json").read_text())["trials"][1]["figures"]
    possible = pytest.approx(100 * (32 + 640) / 1424)
    assert figures["hit_percent"] == figures["possible_hit_percent"] == possible
    assert "pool 35.4%, peer 0.0%, host 0.0%, disk 11.8%; the trace allows 47.2%" in (
        capsys.readouterr().out
    )


def test_a_sample_keeps_conversations_whole():
    whole = made_up_trace()
    part = sample(whole, 100)
    turns, kept = (Counter(line.hash_ids[1] for line in lines) for lines in (whole, part))
    assert len(part) == 100 and sum(turns[each] != kept[each] for each in kept) <= 1
    assert len(kept) < 60 and part == sorted(part, key=lambda line: line.timestamp)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "holds no request"),
        (line(0, 5, 1) + "\n{", "line 2: Invalid JSON"),
        ('{"timestamp": 0, "input_length": 5, "output_length": 1}', "line 1: hash_ids: Field"),
        (line(0, 128, 1, 2), "128 tokens have 2 hash_ids"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line(tmp_path, text, reason):
    (tmp_path / "t").write_text(text)
    with pytest.raises(StartupError, match=reason):
        read_trace(tmp_path / "t")
