"""Reads a recorded answer, after the clock has stopped."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from dynamo_mm.bench.plan import TimedReply, WholeQuery
from dynamo_mm.client.terminal import one_line

OUTER_TIERS = ("peer", "host", "disk")
_TOKEN_FIELDS = ("content", "reasoning_content", "reasoning", "refusal", "tool_calls")


def read_stream(reads: Iterable[tuple[float, bytes]], reply: TimedReply) -> None:
    """Fill `reply` from (arrival time, bytes) pairs, which may be cut anywhere."""
    try:
        reply.error = _read_chunks(_chunks(reads), reply)
    except (ValueError, LookupError, TypeError, AttributeError):
        reply.error = "the stream holds something other than chat completion chunks"


def read_whole(body: bytes, request: WholeQuery, reply: TimedReply) -> None:
    reply.token_times = [reply.finished]
    try:
        reply.figures = request.score(json.loads(body), reply.finished - reply.sent)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        reply.error = f"the answer is not that of /v1/{request.route}: {one_line(error)}"


def _chunks(reads: Iterable[tuple[float, bytes]]) -> Iterator[tuple[float, Any]]:
    rest = b""
    for arrived, data in reads:
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()) != b"[DONE]":
                yield arrived, json.loads(payload)


def _read_chunks(chunks: Iterable[tuple[float, Any]], reply: TimedReply) -> str | None:
    finished = usage = None
    for arrived, chunk in chunks:
        if error := chunk.get("error"):
            return f"error in the stream: {one_line(error)}"
        usage = chunk.get("usage") or usage
        for choice in chunk.get("choices") or ():
            if _carries_token(choice):
                reply.token_times.append(arrived)
                reply.text += choice["delta"].get("content") or ""
            if reason := choice.get("finish_reason"):
                if reason not in ("length", "stop"):
                    return f"finish_reason was {one_line(reason)}"
                finished = arrived
    if finished is None:
        return "the stream ended without a finish_reason"
    if usage is None:
        return "the stream had no usage, though stream_options.include_usage was set"
    reply.finished = finished
    reply.token_times = reply.token_times or [finished]
    reply.prompt_tokens = int(usage["prompt_tokens"])
    reply.output_tokens = int(usage["completion_tokens"])
    details = usage.get("prompt_tokens_details") or {}
    parts = {tier: int(details.get(f"cached_tokens_{tier}") or 0) for tier in OUTER_TIERS}
    own = int(details.get("cached_tokens") or 0) - sum(parts.values())
    reply.cached_tokens = {"pool": own, **parts}
    return None


def _carries_token(choice: dict[str, Any]) -> bool:
    delta = choice.get("delta") or {}
    if any(delta.get(name) for name in _TOKEN_FIELDS):
        return True
    # Amid a stream, empty content stands for a special token or a part of a character.
    return delta.get("content") == "" and not delta.get("role") and not choice.get("finish_reason")
