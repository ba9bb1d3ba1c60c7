"""Plays a trace in Mooncake's format, scaled to the server, and counts the hits of its caches."""

import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt, ValidationError

from dynamo_mm.bench.content import RandomContent
from dynamo_mm.bench.figures import HIT_FIGURES, latencies
from dynamo_mm.bench.plan import Dialogue, LoadPlan, TimedReply, User, ask
from dynamo_mm.bench.results import ServerInfo
from dynamo_mm.errors import StartupError

USUAL_REQUESTS = 100
_BLOCK_TOKENS = 512  # that one of `hash_ids` stands for
# The words that a block may shrink to. Fewer would not fill one of a server's own blocks.
_BLOCK_WORDS = (512, 256, 128, 64, 32)
_MEAN_PROMPT_SECONDS = 1.0
_UTILIZATION = 0.8  # of a server that cached nothing and batched nothing
_USABLE_CONTEXT = 0.9  # the rest is for the template, and for words of two tokens


class TraceLine(BaseModel):
    timestamp: float = Field(allow_inf_nan=False)  # in ms
    input_length: PositiveInt
    output_length: NonNegativeInt
    hash_ids: list[int] = Field(min_length=1)


def read_trace(path: Path) -> list[TraceLine]:
    try:
        texts = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise StartupError(f"Cannot read a trace from {path}: {error}") from error
    lines = []
    for number, text in enumerate(texts, 1):
        if not text.strip():
            continue
        try:
            lines.append(line := TraceLine.model_validate_json(text))
        except ValidationError as error:
            first = error.errors()[0]
            where = "".join(f"{part}: " for part in first["loc"])
            raise StartupError(f"{path}, line {number}: {where}{first['msg']}") from None
        if abs(len(line.hash_ids) - line.input_length / _BLOCK_TOKENS) >= 1:
            raise StartupError(
                f"{path}, line {number}: {line.input_length} tokens have {len(line.hash_ids)} "
                f"hash_ids, but each must stand for {_BLOCK_TOKENS}"
            )
    if not lines:
        raise StartupError(f"{path} holds no request")
    return sorted(lines, key=lambda line: line.timestamp)


def made_up_trace() -> list[TraceLine]:
    """An hour of conversations that share an opening, and grow with each turn."""
    random, ids, lines = np.random.default_rng(0), itertools.count(1), []
    for start in random.uniform(0, 3.6e6, 1000):
        blocks, new = [0], min(int(random.lognormal(2.5, 0.8)), 100)
        for time in start + random.exponential(3e5, random.geometric(0.4)).cumsum():
            blocks = blocks + list(itertools.islice(ids, new + 1))
            lengths = {"input_length": len(blocks) * _BLOCK_TOKENS, "output_length": 350}
            lines.append(TraceLine(timestamp=time, hash_ids=blocks, **lengths))
            new = int(random.integers(3))
    return sorted(lines, key=lambda line: line.timestamp)


def sample(lines: list[TraceLine], count: int) -> list[TraceLine]:
    """Whole conversations from all of the trace, since its first minutes hold no second turns."""
    uses = Counter(block for line in lines for block in line.hash_ids)
    conversations = defaultdict[int, list[int]](list)
    for place, line in enumerate(lines):
        # A block that very many use is an opening, such as a system prompt.
        own = (block for block in line.hash_ids if uses[block] <= count / 4)
        conversations[next(own, line.hash_ids[-1])].append(place)
    groups = list(conversations.values())
    order = np.random.default_rng(0).permutation(len(groups))
    places = [place for number in order for place in groups[number]][:count]
    return [lines[place] for place in sorted(places)]


@dataclass(frozen=True)
class TraceScale:
    block_words: int
    longest: float  # words in and tokens out, together
    rate: float  # requests a second, on average

    def lengths(self, line: TraceLine) -> tuple[int, int]:
        """Words in, and tokens out."""
        words, tokens = (
            max(1, round(length * self.block_words / _BLOCK_TOKENS))
            for length in (line.input_length, line.output_length)
        )
        tokens = int(min(tokens, self.longest / 2))
        return int(min(words, self.longest - tokens)), tokens


class TraceReplay:
    """The first server that it meets sets the scale for all."""

    def __init__(self, trace: Path | None, requests: int, rate: float | None = None) -> None:
        self._lines = sample(read_trace(trace) if trace else made_up_trace(), requests)
        self._rate = rate
        self._scale: TraceScale | None = None

    def play(self, content: RandomContent, server: ServerInfo) -> Dialogue:
        longest = _USABLE_CONTEXT * server.context if server.context else np.inf
        words = int(min(_BLOCK_TOKENS, longest / 2))
        (probe,) = yield LoadPlan([User([ask([content.text(words)], 8)])], note="speed")
        if probe.error:
            return [probe], {}
        scale = self._scale = self._scale or self._fit(probe, longest)
        users, new_words = self._write(content, scale)
        note = f"at 1/{_BLOCK_TOKENS // scale.block_words} of its lengths and {scale.rate:.3g}/s"
        replies = yield LoadPlan(users, skips_idle_time=True, note=note)
        if any(reply.error for reply in replies):
            return replies, {}
        total = sum(reply.prompt_tokens for reply in replies)
        hits = sum((Counter(reply.cached_tokens) for reply in replies), Counter[str]())
        figures = {name: 100 * hits[tier] / total for tier, name in HIT_FIGURES.items()}
        figures["hit_percent"] = 100 * hits.total() / total
        figures["possible_hit_percent"] = 100 * (1 - new_words / total)
        figures |= {"block_words": scale.block_words, "offered_per_s": scale.rate}
        return replies, figures | latencies(replies)

    def _fit(self, probe: TimedReply, longest: float) -> TraceScale:
        first = probe.token_times[0]
        per_word = (first - probe.sent) / max(probe.prompt_tokens, 1)
        per_token = (probe.finished - first) / max(probe.output_tokens - 1, 1)
        for block_words in _BLOCK_WORDS:
            sizes = np.array(list(map(TraceScale(block_words, np.inf, 0).lengths, self._lines)))
            is_quick = sizes[:, 0].mean() * per_word <= _MEAN_PROMPT_SECONDS
            if is_quick and sizes.sum(1).max() <= longest:
                break
        seconds = fmean(sizes @ [per_word, per_token])
        return TraceScale(block_words, longest, self._rate or _UTILIZATION / seconds)

    def _write(self, content: RandomContent, scale: TraceScale) -> tuple[list[User], int]:
        """Also gives the number of words that no earlier prompt had in the same place."""
        lines, users, new_words = self._lines, [], 0
        # A block is known by its id and by all before it. `sent` counts its words so far.
        numbers: dict[tuple[int, int], int] = {}
        blocks, sent = list[list[str]](), Counter[int]()
        span = lines[-1].timestamp - lines[0].timestamp or 1
        for line in lines:
            (length, max_tokens), words, number = scale.lengths(line), list[str](), -1
            for block in line.hash_ids:
                if (number := numbers.setdefault((number, block), len(blocks))) == len(blocks):
                    blocks.append(content.words(scale.block_words).split())
                part = blocks[number][: length - len(words)]
                new_words += max(0, len(part) - sent[number])
                sent[number] = max(sent[number], len(part))
                words += part
            start = (line.timestamp - lines[0].timestamp) / span * len(lines) / scale.rate
            users.append(
                User([ask([{"type": "text", "text": " ".join(words)}], max_tokens)], start)
            )
        return users, new_words
