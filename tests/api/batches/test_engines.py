"""Batches on real engines."""

import pytest

from dynamo_mm.models.download import fetch_model
from tests.api.batches.jobs import answers, begin, chat_body
from tests.api.client import picture, text_part
from tests.support.local import local_deployment
from tests.support.media import image_bytes
from tests.support.waiting import wait_until


def test_a_split_server_answers_as_it_would_one_by_one_though_a_worker_dies(checkpoint):
    counts = {"encode": 1, "prefill": 1, "decode": 2}
    with local_deployment(checkpoint("smolvlm"), counts) as server:
        client = server.client
        uploads = (image_bytes(picture(seed)) for seed in range(3))
        ids = [client.files.create(file=each, purpose="vision").id for each in uploads]
        asked = [
            [{"type": "file", "file": {"file_id": key}}, text_part(f"What is {number}?")]
            for number in range(4)
            for key in ids
        ]
        bodies = [chat_body(parts, max_tokens=48, ignore_eos=True) for parts in asked]
        batch = begin(client, bodies)
        decoders = [worker for worker in server.workers.values() if worker.role == "decode"]
        wait_until(lambda: [w for w in decoders if w.server.stats.generated_tokens])[0].kill()
        server.announce()
        replies = answers(client, batch)
        for body, reply in zip(bodies[::5], replies[::5], strict=True):
            alone = client.chat.completions.create(model="test", messages=[], extra_body=body)
            assert reply["choices"][0]["message"]["content"] == alone.choices[0].message.content


def test_embeddings_are_those_of_the_route():
    with local_deployment(fetch_model("sentence-transformers/all-MiniLM-L6-v2")) as server:
        client, texts = server.client, ["one", "two and three"]
        batch = begin(client, [{"input": text} for text in texts], "/v1/embeddings")
        direct = client.embeddings.create(model="test", input=texts)
        for reply, expected in zip(answers(client, batch), direct.data, strict=True):
            assert reply["data"][0]["embedding"] == pytest.approx(expected.embedding, abs=1e-5)
        assert client.batches.retrieve(batch.id).usage.total_tokens == direct.usage.total_tokens
