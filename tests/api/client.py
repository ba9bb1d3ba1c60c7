"""The official client, with the few shortcuts that these tests share."""

import base64
import io
import json
import urllib.error
import urllib.request
from dataclasses import dataclass
from email.message import Message

import numpy as np
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from tests.support.local import HELD
from tests.support.waiting import wait_until

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "The forecast",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "東京"]}, "hourly": {"type": "boolean"}},
            "required": ["city", "hourly"],
            "additionalProperties": False,
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}


def picture(seed, size=(48, 40)):
    pixels = np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8)
    return Image.fromarray(pixels)


def data_url(image):
    file = io.BytesIO()
    image.save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def image_part(image, **more):
    return {"type": "image_url", "image_url": {"url": data_url(image), **more}}


def video_part(seed):
    file = io.BytesIO()
    first, *rest = (picture(seed + frame, (32, 32)) for frame in range(8))
    first.save(file, "GIF", save_all=True, append_images=rest, duration=500)
    url = "data:image/gif;base64," + base64.b64encode(file.getvalue()).decode()
    return {"type": "video_url", "video_url": {"url": url}}


def text_part(text):
    return {"type": "text", "text": text}


def user(content):
    return [{"role": "user", "content": content}]


@dataclass
class Raw:
    status: int
    headers: Message
    body: bytes

    def json(self):
        return json.loads(self.body)


class Client:
    def __init__(self, url, api_key=None):
        self.url = url
        self.openai = openai.OpenAI(
            base_url=f"{url}/v1", api_key=api_key or "none", max_retries=0, timeout=60
        )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.openai.close()

    def chat(self, messages="Hi", *, stream=False, headers=None, **options):
        """Greedy unless told otherwise. Options go as extra fields, so any name will do."""
        return self.openai.chat.completions.create(
            model="",
            messages=user(messages) if isinstance(messages, str) else messages,
            stream=stream,
            extra_body={"temperature": 0, **options},
            extra_headers=headers,
        )

    def answer(self, messages="Hi", *, stream, **options):
        """The whole completion, put together by the official client if it was streamed."""
        if not stream:
            return self.chat(messages, **options)
        state = ChatCompletionStreamState()
        usage = {"include_usage": True}
        for chunk in self.chat(messages, stream=True, stream_options=usage, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    def text(self, messages="Hi", *, stream=False, **options):
        return self.answer(messages, stream=stream, **options).choices[0].message.content

    def raw(self, path, body=None, headers=(), method=None):
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {"Content-Type": "application/json", **dict(headers)}
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        try:
            response = urllib.request.urlopen(request, timeout=60)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return Raw(response.status, response.headers, response.read())

    def scrape(self):
        return self.raw("/metrics", headers={"X-Api-Key": self.openai.api_key}).body

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.scrape().decode())
        samples = [sample for family in families for sample in family.samples]
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    def wait_until_idle(self):
        def is_idle():
            held = [row[name] for row in self.raw("/workers").json()["workers"] for name in HELD]
            return not (any(held) or self.metric("dynamo_frontend_inflight_requests"))

        wait_until(is_idle)
