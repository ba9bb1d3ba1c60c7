"""Requests through the official client, reduced to what tests compare."""

import threading
from contextlib import contextmanager
from typing import NamedTuple

import pytest

from tests.support.media import image_url
from tests.support.waiting import wait_until


class Answer(NamedTuple):
    tokens: list[str]
    logprobs: list[float]
    usage: object
    route: dict
    timing: dict

    def assert_same(self, other):
        assert self.tokens == other.tokens
        assert self.logprobs == pytest.approx(other.logprobs, abs=2e-3)
        assert self.usage.prompt_tokens == other.usage.prompt_tokens


def question(text="What is this?", *pictures):
    """`pictures` are seeds."""
    parts = [{"type": "image_url", "image_url": {"url": image_url(seed=s)}} for s in pictures]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def open_stream(client, messages, max_tokens=8, *, salt=None, ignore_eos=True, **options):
    extras = {"ignore_eos": ignore_eos, "nvext": {"extra_fields": ["worker_id", "timing"]}}
    extras |= options.pop("extra_body", {})
    return client.chat.completions.create(
        messages=messages,
        max_tokens=max_tokens,
        stream=True,
        stream_options={"include_usage": True},
        logprobs=True,
        extra_body=extras | ({"cache_salt": salt} if salt else {}),
        **{"model": "test", "temperature": 0} | options,
    )


def ask(client, messages, max_tokens=8, *, midway=None, **options):
    """`midway` is called once the first token has arrived."""
    entries, usage, extension = [], None, {}
    with open_stream(client, messages, max_tokens, **options) as stream:
        for chunk in stream:
            usage = chunk.usage or usage
            extension |= getattr(chunk, "nvext", None) or {}
            for choice in chunk.choices:
                entries += choice.logprobs.content if choice.logprobs else []
            if entries and midway:
                midway()
                midway = None
    tokens, logprobs = [e.bytes for e in entries], [e.logprob for e in entries]
    return Answer(tokens, logprobs, usage, extension["worker_id"], extension["timing"])


@contextmanager
def paused(worker, when=lambda stats: True):
    """Hold a local worker before its first step at which `when` holds. Yields that event."""
    reached, resumed = threading.Event(), threading.Event()
    step = worker.engine.step

    def gated():
        if when(worker.engine.stats()):
            reached.set()
            resumed.wait(60)
        return step()

    worker.engine.step = gated
    try:
        yield reached
    finally:
        worker.engine.step = step
        resumed.set()


def cut_off(deployment, worker):
    """As `kill`, for a worker that is being held in a step."""
    deployment.loop.call_soon_threadsafe(worker.server._hang_up)
    wait_until(lambda: not worker.server.routers)
