"""Drives a media pipeline from plain test functions."""

import base64
import re

import pytest

from dynamo_mm.errors import RequestError
from dynamo_mm.media.parts import MediaOptions, MediaPart
from tests.support.media import data_url


def part(source, kind="image_url", **fields):
    if isinstance(source, MediaPart):
        return source
    source = data_url(source) if isinstance(source, bytes) else source
    return MediaPart(kind, source, **{"param": "content[0]"} | fields)


def video(source, **fields):
    return part(source, "video_url", **fields)


def embeds(content=None, **tensors):
    """A vLLM `image_embeds` part, of one saved tensor or of several named ones."""
    named = {name: base64.b64encode(value).decode() for name, value in tensors.items()}
    return part(named or base64.b64encode(content).decode(), "image_embeds")


class Client:
    def __init__(self, pipeline, runner):
        self.pipeline = pipeline
        self.run = runner.run

    async def send(self, *parts, max_tokens=4096, **options):
        parts = [part(source) for source in parts]
        return await self.pipeline.prepare(parts, MediaOptions(**options), max_tokens)

    def items(self, *parts, **options):
        return [item for items in self.run(self.send(*parts, **options)) for item in items]

    def item(self, source, **options):
        (item,) = self.items(source, **options)
        return item

    def pixels(self, source, **options):
        """By item, its tiles' bytes."""
        loaded = (self.run(item.loaded()) for item in self.items(source, **options))
        return [[tile.pixels.tobytes() for tile in tiles] for tiles in loaded]

    def identifier(self, source, **options):
        return self.item(source, **options).identifier

    def refusal(self, *parts, match, status=400, **options):
        with pytest.raises(RequestError, match=match) as caught:
            self.items(*parts, **options)
        assert caught.value.status == status
        internals = r"0x[0-9a-f]{6}|Traceback|Errno|\.py\b|/tmp|\d+\.\d+\.\d+\.\d+|<_io|\n"
        assert not re.search(internals, str(caught.value))
        return caught.value
