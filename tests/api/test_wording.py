"""A large reply is the same JSON as a small one, and takes turns with other work."""

import asyncio
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dynamo_mm.api.http import wording
from tests.api.client import user

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=12
)


@settings(derandomize=True, deadline=None)
@given(VALUES)
def test_the_pieces_are_the_json(value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wording, "_SLICE_CHARACTERS", 3)
        patch.setattr(wording, "_NUMBERS_AT_ONCE", 2)
        lazy = [value, iter([value, value]), np.arange(5), np.arange(0), iter([])]
        text = asyncio.run(wording.joined(wording.json_text(lazy)))
    assert json.loads(text) == [value, [value, value], [0, 1, 2, 3, 4], [], []]


def test_many_replies_together_word_one_slice_for_each_turn_of_the_loop():
    made, counts = [], []

    def rows():
        for _ in range(20):
            made.append(1)
            yield "x" * wording._SLICE_CHARACTERS

    async def main():
        replies = asyncio.gather(*(wording.joined(rows()) for _ in range(10)))
        while not replies.done():
            await asyncio.sleep(0)
            counts.append(len(made))

    asyncio.run(main())
    assert counts[-1] == 200 and max(np.diff(counts)) == 1


LOGPROBS = {"top_logprobs": 1, "max_output_tokens": 3000}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": user("?"), "logprobs": True}),
        ("/v1/chat/completions", {"messages": user("x" * 999), "prompt_logprobs": 9}),
        ("/v1/completions", {"prompt": "x" * 999, "echo": True, "logprobs": 9}),
        ("/v1/responses", {"input": "?", **LOGPROBS}),
        ("/v1/responses", {"input": "?", "background": True, "stream": True, **LOGPROBS}),
    ],
)
def test_no_reply_is_encoded_in_one_go(scripted, monkeypatch, path, body, stream):
    sizes, encode = [], json.JSONEncoder.iterencode

    def watched(*arguments, **options):
        sizes.append(len(text := "".join(encode(*arguments, **options))))
        return [text]

    scripted.backend.say("x" * 3000, batch=3000)
    monkeypatch.setattr(json.JSONEncoder, "iterencode", watched)
    reply = scripted.client.raw(path, {"stream": stream, **body})
    assert reply.status == 200 and reply.headers["X-Request-Id"]
    assert max(sizes) < 2000 and len(reply.body) > wording._SLICE_CHARACTERS
    lines = [line.removeprefix(b"data: ") for line in reply.body.splitlines()]
    texts = "".join(str(json.loads(line)) for line in lines if line.startswith(b"{"))
    assert texts.count("-0.5") >= 3000 or "prompt_logprobs" in texts
