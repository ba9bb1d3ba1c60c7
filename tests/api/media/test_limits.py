"""Odd, large and oversize media beside other requests."""

import threading

import numpy as np
import openai
import pytest
from PIL import Image

from dynamo_mm.media import decoder
from dynamo_mm.media.video import Clip
from tests.api.media.chat import ask, clip, counted, image, refused, together, url_part
from tests.api.media.reference import expected
from tests.support.local import local_deployment
from tests.support.media import image_bytes


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl"])
def test_tiny_images_and_slivers_share_a_batch(family, deploy, topology, salt):
    def outcome(size, salt=salt):
        try:
            return ask(deploy(family, topology), image(*size), cache_salt=salt)
        except openai.BadRequestError as error:
            assert "aspect ratio" in error.message
            return None

    sizes = [(1, 1), (3, 3), (26, 28), (90, 50), (5000, 1), (1, 5000)]
    alone = [outcome(size, f"alone {salt}") for size in sizes]
    assert [answer is None for answer in alone] == [False] * 4 + [family != "smolvlm"] * 2
    assert together(outcome, sizes) == alone


def test_media_beyond_the_embedding_cache_is_refused_and_the_rest_takes_turns(
    checkpoint, topology, oracle
):
    chats = [(image(seed=1),), (image(seed=2),), ("Hello",), (image(seed=3),), ("Goodbye",)]
    six_tiles = {"embedding_cache_gb": 6 * 64 * 64 * 4 / 2**30}
    with local_deployment(checkpoint("smolvlm"), topology, engine=six_tiles) as deployment:
        refused(deployment, image(seed=1), image(seed=2), match="--embedding-cache-gb")
        answers = together(lambda chat: ask(deployment, *chat), chats)
    assert answers == [expected(oracle("smolvlm"), *chat) for chat in chats]


def test_a_large_body_passes_every_hop_up_to_the_limit(checkpoint, topology):
    noise = np.random.default_rng(0).integers(0, 256, (2040, 2040, 3), dtype=np.uint8)
    bitmap = image_bytes(Image.fromarray(noise), "BMP")
    frontend = {"max_body_size_mb": (len(bitmap) * 4 / 3 + 1024) / 2**20}
    with local_deployment(checkpoint("qwen2_vl"), topology, frontend=frontend) as deployment:
        options = {"mm_processor_kwargs": {"max_pixels": 400 * 400}}
        assert ask(deployment, url_part(bitmap), **options).prompt_tokens > 2400
        assert counted(deployment, "tiles_encoded") == 1
        refused(deployment, url_part(bitmap + bytes(1024)), match="max-body-size", status=413)


@pytest.mark.parametrize(
    ("media", "owner", "step"),
    [(image(), decoder, "decode_page"), (clip(), Clip, "sample")],
    ids=["image", "clip"],
)
def test_health_and_streams_answer_while_media_is_decoded(
    media, owner, step, deploy, oracle, salt, monkeypatch
):
    deployment, decode = deploy("smolvlm", "aggregated"), getattr(owner, step)
    decoding, others_answered = threading.Event(), threading.Event()

    def slow_decode(*arguments):
        decoding.set()
        assert others_answered.wait(30)
        return decode(*arguments)

    def others():
        assert decoding.wait(30)
        deployment.client.get(f"{deployment.url}/health", cast_to=str)
        answer = ask(deployment, "Hello", stream=True)
        others_answered.set()
        return answer

    monkeypatch.setattr(owner, step, slow_decode)
    answers = together(lambda job: job(), [lambda: ask(deployment, media, cache_salt=salt), others])
    assert answers == [expected(oracle("smolvlm"), part) for part in (media, "Hello")]
