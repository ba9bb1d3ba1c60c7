"""A live session through OpenAI's client. Every event is held to that client's types."""

import base64
import json
from contextlib import contextmanager

import numpy as np
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter

from dynamo_mm.media.pcm import Resampler
from tests.api.client import image_part

_EVENT = TypeAdapter(RealtimeServerEvent)
HEARD = "conversation.item.input_audio_transcription"


class Talk:
    def __init__(self, connection):
        self.connection, self.socket, self.events = connection, connection._connection, []
        self.settings = self.until("session.created")["session"]

    def next(self):
        event = json.loads(self.socket.recv(120))
        _EVENT.validate_python(event)
        self.events.append(event)
        return event

    def until(self, kind):
        while (event := self.next())["type"] != kind:
            assert event["type"] != "error", event
        return event

    def of(self, kind):
        return [event for event in self.events if event["type"] == kind]

    def send(self, kind, **fields):
        self.connection.send({"type": kind, **fields})

    def refused(self, kind, **fields):
        self.send(kind, event_id="mine", **fields)
        error = self.until("error")["error"]
        assert error["event_id"] == "mine"
        return error

    def update(self, **settings):
        self.send("session.update", session=settings)
        return self.until("session.updated")["session"]

    def add(self, *parts, role="user", **more):
        content = [{"type": "input_text", "text": p} if isinstance(p, str) else p for p in parts]
        item = {"type": "message", "role": role, "content": content}
        self.send("conversation.item.create", item=item, **more)
        return self.until("conversation.item.done")["item"]["id"]

    def respond(self, **wishes):
        self.send("response.create", response=wishes)
        return self.until("response.done")["response"]

    def say(self, samples):
        """At 16 kHz."""
        data = Resampler(16000, 24000).convert(np.asarray(samples, np.int16), last=True).tobytes()
        for at in range(0, len(data), 4801):  # which cuts samples in two
            self.connection.input_audio_buffer.append(audio=encoded(data[at : at + 4801]))

    def sound(self):
        deltas = self.of("response.output_audio.delta")
        return b"".join(base64.b64decode(event["delta"]) for event in deltas)


def encoded(data):
    return base64.b64encode(data).decode()


def frame(image, detail="low"):
    url = image_part(image)["image_url"]["url"]
    return {"type": "input_image", "image_url": url, "detail": detail}


@contextmanager
def talking(client, **options):
    with client.realtime.connect(**options) as connection:
        yield Talk(connection)
