"""Chats with media, as a client sends them and as transformers takes them."""

import base64
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import openai
import pytest

from tests.support.media import clip_bytes, clip_frames, data_url, image_bytes, picture
from tests.support.sounds import tones, wav_bytes

FPS = 10


@dataclass(frozen=True)
class Media:
    content: bytes
    for_oracle: dict

    @property
    def part(self):
        return url_part(self.content, f"{self.for_oracle['type']}_url")


def image(width=64, height=48, seed=0):
    pixels = picture(width, height, seed)
    return Media(image_bytes(pixels), {"type": "image", "image": pixels})


def clip(frames=None):
    frames = frames or clip_frames(40, 56, 40)
    return Media(clip_bytes(frames, FPS), {"type": "video", "video": frames, "fps": FPS})


def sound(seconds=1.3, seed=0):
    samples = tones(seconds, seed)
    return Media(wav_bytes(samples), {"type": "audio", "audio": samples.astype("f") / 2**15})


def url_part(source, kind="image_url", **fields):
    url = data_url(source) if isinstance(source, bytes) else source
    return {"type": kind, kind: {"url": url}} | fields


def embeds_part(**tensors):
    fields = {name: base64.b64encode(content).decode() for name, content in tensors.items()}
    return {"type": "image_embeds", "image_embeds": fields}


def oracle_messages(parts):
    return _messages([part.for_oracle if isinstance(part, Media) else part for part in parts])


def _messages(parts):
    if len(parts) == 1 and isinstance(parts[0], str):
        return [{"role": "user", "content": parts[0]}]
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return [{"role": "user", "content": content}]


@dataclass(frozen=True, eq=False)
class Answer:
    """Equal answers have the same prompt length and tokens, and logprobs within rounding."""

    prompt_tokens: int
    tokens: list[bytes]
    logprobs: list[float]
    cached_tokens: int = 0
    route: dict | None = None

    def __eq__(self, other):
        return (
            isinstance(other, Answer)
            and self.prompt_tokens == other.prompt_tokens
            and self.tokens == other.tokens
            and self.logprobs == pytest.approx(other.logprobs, abs=1e-3)
        )


def request(deployment, *parts, max_tokens=8, stream=False, model="test", **fields):
    """One greedy user turn. `fields` are those that OpenAI's API lacks."""
    return deployment.client.chat.completions.create(
        model=model,
        messages=_messages([part.part if isinstance(part, Media) else part for part in parts]),
        max_tokens=max_tokens,
        temperature=0,
        logprobs=True,
        stream=stream,
        stream_options={"include_usage": True} if stream else openai.omit,
        extra_body={"ignore_eos": True, "nvext": {"extra_fields": ["worker_id"]}} | fields,
    )


def ask(deployment, *parts, stream=False, **fields):
    reply = request(deployment, *parts, stream=stream, **fields)
    pieces = list(reply) if stream else [reply]
    logprobs = [choice.logprobs for piece in pieces for choice in piece.choices]
    entries = [entry for group in logprobs if group for entry in group.content]
    usage = pieces[-1].usage
    return Answer(
        usage.prompt_tokens,
        [bytes(entry.bytes) for entry in entries],
        [entry.logprob for entry in entries],
        usage.prompt_tokens_details.cached_tokens,
        None if stream else reply.nvext["worker_id"],
    )


def refused(deployment, *parts, match, status=400, **fields):
    """Asks for a stream, since a refusal has to come before its first bytes."""
    with pytest.raises(openai.APIStatusError, match=match) as caught:
        request(deployment, *parts, stream=True, **fields)
    assert caught.value.status_code == status
    return caught.value


def together(function, arguments):
    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(function, arguments))


def counted(deployment, name, role=None):
    """A workers' counter, once they are idle."""
    deployment.wait_drained()
    return sum(stats[name] for own, stats in deployment.stats().items() if role in (None, own))
