import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dynamo_mm.bench.plan import TimedReply
from dynamo_mm.bench.stream import read_stream
from tests.bench.scripted import ROLE, event, finish, token, usage


def read(*chunks):
    """Chunk number n arrives at second n."""
    reply = TimedReply(max_tokens=3)
    read_stream([(second, event(chunk)) for second, chunk in enumerate(chunks)], reply)
    return reply


def test_role_finish_and_usage_chunks_are_not_tokens():
    reply = read(ROLE, token(), token(), finish(), usage(5, prompt_tokens=7))
    assert (reply.error, reply.token_times, reply.finished) == (None, [1, 2], 3)
    assert (reply.prompt_tokens, reply.output_tokens) == (7, 5)


@pytest.mark.parametrize(
    "delta", [{"role": "assistant", "content": "a"}, {"content": ""}, {"reasoning_content": "a"}]
)
def test_any_chunk_that_carries_a_token_counts(delta):
    assert read({"choices": [{"delta": delta}]}, finish(), usage(1)).token_times == [0]


def test_an_answer_without_text_has_its_first_token_at_the_finish():
    assert read(ROLE, finish(), usage(1)).token_times == [1]


@pytest.mark.parametrize(
    ("chunks", "cause"),
    [
        ([token()], "without a finish_reason"),
        ([token(), finish()], "no usage"),
        ([token(), finish("abort"), usage(1)], "finish_reason was abort"),
        ([token(), {"error": "worker\x1b[2J\ndied"}], "worker [2J died"),
        ([[1]], "other than chat completion chunks"),
        ([finish(), {"usage": {"total_tokens": 1}}], "other than chat completion chunks"),
    ],
)
def test_a_broken_stream_is_a_failure_that_names_its_cause(chunks, cause):
    assert cause in read(*chunks).error


@settings(derandomize=True, deadline=None, database=None)
@given(st.sets(st.integers(0, 400)), st.sampled_from([b"\n", b"\r\n"]))
def test_a_token_arrives_with_the_last_byte_of_its_line_wherever_reads_are_cut(cuts, newline):
    parts = [event(ROLE), b": ping\n\n", event(token("é\u2028")), event(finish()), event(usage(1))]
    parts = [part.replace(b"\n", newline) for part in parts]
    data = b"".join(parts)
    ends = [*sorted(cut for cut in cuts if cut < len(data)), len(data)]
    reply = TimedReply(max_tokens=1)
    read_stream(
        [(end, data[start:end]) for start, end in zip([0, *ends], ends, strict=False)], reply
    )
    line_end = len(b"".join(parts[:3])) - len(newline)
    assert reply.error is None
    assert reply.token_times == [min(end for end in ends if end >= line_end)]
