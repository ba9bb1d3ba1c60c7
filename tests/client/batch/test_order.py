"""Lines that can share cached work run together."""

import json
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dynamo_mm.client.batch.requests import RequestFile
from tests.client.batch.lines import request, write

PARTS = {
    "link": lambda name: {"type": "image_url", "image_url": {"url": name, "detail": "low"}},
    "upload": lambda name: {"type": "file", "file": {"file_id": name}},
    "sound": lambda name: {"type": "input_audio", "input_audio": {"data": name}},
    "uuid": lambda name: {"type": "image_url", "uuid": name},
}


def running_order(folder, contents):
    bodies = [{"messages": [{"role": "user", "content": each}]} for each in contents]
    lines = [json.dumps({"custom_id": n, "body": body}) for n, body in enumerate(bodies)]
    return [each.custom_id for each in RequestFile(write(folder / "in", lines)).remaining({})]


@pytest.mark.parametrize("kind", PARTS)
def test_media_groups_lines_though_a_long_question_comes_first(tmp_path, kind):
    contents = [
        [{"type": "text", "text": question * 300}, PARTS[kind](name)]
        for question in "xy"
        for name in "abc"
    ]
    assert running_order(tmp_path, contents) == [0, 3, 1, 4, 2, 5]


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from("cdé")), min_size=1))
def test_every_line_runs_once_and_each_prefix_in_one_stretch(tmp_path_factory, kinds):
    contents = [rules * 200 + page * 2000 + str(n) for n, (rules, page) in enumerate(kinds)]
    order = running_order(tmp_path_factory.mktemp("order"), contents)
    assert sorted(order) == list(range(len(kinds)))
    for depth in (1, 2):
        stretches = [prefix for prefix, _ in groupby(kinds[n][:depth] for n in order)]
        assert len(stretches) == len(set(stretches))


def test_lines_that_share_nothing_keep_their_order(tmp_path):
    lines = RequestFile(write(tmp_path / "in", [request(n, f"{n} " * 99) for n in range(50)]))
    assert [each.custom_id for each in lines.remaining({})] == list(range(50))
