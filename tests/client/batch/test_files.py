import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dynamo_mm.client.batch.requests import read_lines, survey
from dynamo_mm.client.batch.results import open_results
from dynamo_mm.client.connection import HttpReply
from dynamo_mm.errors import StartupError
from dynamo_mm.serving.batch.lines import Line, parse
from tests.client.batch.lines import request, rows, write

LINES = [request("a", "café \u2028 \x85 😀"), request("b"), request(0)]


def contents(path):
    return [(r.id, r.custom_id, r.body, r.fault) for r in map(parse, read_lines(path))]


@pytest.mark.parametrize("separator", ["\r\n", "\r", " \n\n\t\n", "\n\ufeff"])
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, separator):
    saved = tmp_path / "saved.jsonl"
    saved.write_bytes(separator.join(LINES).encode("utf-8-sig"))
    clean = contents(write(tmp_path / "clean.jsonl", LINES))
    assert contents(saved) == clean
    assert [json.loads(body) for _, _, body, _ in clean] == [json.loads(x)["body"] for x in LINES]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n", "holds no request$"),
        (request("a").encode("utf-16"), "line 1: .*save the file as UTF-8"),
        (request("a", "café").encode("cp1252"), "UTF-8"),
        (json.dumps([json.loads(request("a"))], indent=1).encode(), "one whole request"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"body": {}}', "custom_id must be given"),
        (b'{"custom_id": "a"}', "body must be given"),
        (b'{"custom_id": "a", "body": NaN}', "body must be given"),
        (b'{"custom_id": "a", "custom_id": "b", "body": {}}', "'custom_id' is given twice"),
        (b'{"custom_id": "a", "body": {}, "max_tokens": 1}', "options go in body"),
        (b'{"custom_id": "a", "body": {}, "method": "GET"}', "method must be POST"),
        (b'{"custom_id": "a", "body": {}, "url": "/scale"}', "url must be one of"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_with_no_request_is_refused_with_the_cause(tmp_path, content, message):
    (tmp_path / "in").write_bytes(content)
    with pytest.raises(StartupError, match=message):
        survey(tmp_path / "in")


values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(), inner, max_size=2),
    max_leaves=3,
)
fields = st.dictionaries(st.sampled_from(["custom_id", "method", "url", "body"]), values)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.text() | fields.map(json.dumps))
def test_any_line_is_a_request_or_has_a_fault(text):
    parsed = parse(Line(1, "id", text))
    assert bool(parsed.fault) != bool(parsed.body and parsed.custom_id is not None)


def finish(source, output):
    """Answers what is left, and returns how many lines that was."""
    with open_results(output, survey(source)) as results:
        left = [parse(line) for line in read_lines(source) if line.id not in results.kept]
        for each in left:
            results.add(each, HttpReply(200, "r", {"text": "é\n\ud800"}), None)
    return len(left)


@pytest.mark.parametrize("tail", [b"", b"\0\0\0"])
def test_an_output_cut_at_any_byte_is_completed(tmp_path, monkeypatch, tail):
    monkeypatch.setattr("os.fsync", lambda _: None)  # hundreds of them take seconds
    source, output = write(tmp_path / "in", LINES[1:]), tmp_path / "out"
    assert finish(source, output) == 2
    whole = output.read_bytes()
    for size in range(len(whole) + 1):
        output.write_bytes(whole[:size] + tail)
        intact = whole[: size + (not tail)].count(b"\n")
        assert finish(source, output) == 2 - intact
        assert output.read_bytes() == whole
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]


def test_answers_are_kept_when_the_input_is_reordered_and_grows(tmp_path):
    output = tmp_path / "out"
    finish(write(tmp_path / "in", LINES[:2]), output)
    assert finish(write(tmp_path / "in", LINES[::-1]), output) == 1
    assert [row["custom_id"] for row in rows(output)] == ["a", "b", 0]


def test_an_output_that_belongs_to_something_else_is_left_alone(tmp_path):
    stale, notes = tmp_path / "stale", tmp_path / "notes"
    finish(write(tmp_path / "in", [request("a", "before")]), stale)
    source = write(tmp_path / "in", [request("a", "after")])
    notes.write_text("no newline")
    for output in (stale, notes, source):
        before = output.read_bytes()
        with pytest.raises(StartupError, match="line 1, is not the result"):
            finish(source, output)
        assert output.read_bytes() == before


@pytest.mark.parametrize("content", [b"", b'{"id": "ba'])
def test_two_runs_cannot_share_an_output(tmp_path, content):
    source, output = write(tmp_path / "in", LINES), tmp_path / "out"
    output.write_bytes(content)
    with open_results(output, survey(source)), pytest.raises(StartupError, match="another batch"):
        finish(source, output)
