"""A deployment of a tiny model with real engines, and the requests that these tests share."""

import dataclasses
import secrets
from collections import Counter
from contextlib import contextmanager

from dynamo_mm.serving.output.vocabulary import Vocabulary
from tests.api.client import Client, image_part, picture, text_part, user
from tests.support.local import local_deployment

# It has video, three-axis positions and a template that knows tools.
FAMILY = "qwen2_5_vl"
QUESTION = user([image_part(picture(0)), text_part("What is in the picture?")])
TRACE = {"extra_fields": ["worker_id", "timing"]}


def receipt_schema(lines):
    """Every value is bounded, so that even a random model comes to an end."""
    line = {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 4},
            "count": {"type": "integer", "minimum": 1, "maximum": 99},
            "unit": {"enum": ["kg", "個", None]},
        },
        "required": ["name", "count", "unit"],
        "additionalProperties": False,
    }
    items = {"type": "array", "items": {"$ref": "#/$defs/line"}, "minItems": lines}
    return {
        "type": "object",
        "properties": {"lines": {**items, "maxItems": lines}, "paid": {"type": "boolean"}},
        "required": ["lines", "paid"],
        "additionalProperties": False,
        "$defs": {"line": line},
    }


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "receipt", "schema": schema}}


def cold():
    """Options under which a request finds nothing in any cache."""
    return {"cache_salt": secrets.token_hex(8)}


def texts(reply):
    return [choice.message.content for choice in reply.choices]


class Served(Client):
    def __init__(self, deployment):
        super().__init__(deployment.url)
        self.deployment = deployment
        self.is_split = "decode" in deployment.counts
        vocabulary = Vocabulary(
            deployment.model.load_tokenizer(), deployment.model.shape.vocab_size
        )
        self._ids = {data: id_ for id_, data in enumerate(vocabulary.bytes)}

    def ids(self, entries):
        return [self._ids[bytes(entry.bytes)] for entry in entries]

    def tokens(self, messages=QUESTION, **options):
        reply = self.answer(messages, **{"stream": False, "logprobs": True, **options})
        return self.ids(reply.choices[0].logprobs.content)

    @contextmanager
    def counting(self):
        """Gives, once the block has ended, how far the sums of the workers' counters moved."""
        before, moved = self._totals(), Counter()
        yield moved
        moved.update(self._totals())
        moved.subtract(before)

    def _totals(self):
        self.deployment.wait_drained()
        totals = Counter()
        for worker in self.deployment.workers.values():
            totals.update(dataclasses.asdict(worker.server.stats))
        return totals


@contextmanager
def serving(directory, topology, **settings):
    with local_deployment(directory, topology, **settings) as deployment, Served(deployment) as api:
        yield api
