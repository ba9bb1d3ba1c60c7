"""What was sent before is not computed again, and never stands in for something else."""

import numpy as np
import pytest
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from tests.api.media.chat import Media, ask, clip, counted, image, refused, together, url_part
from tests.api.media.reference import expected, expected_after_pruning
from tests.support.local import local_deployment
from tests.support.media import clip_frames, image_bytes, picture
from tests.support.waiting import wait_until

TILES = 5  # of the tiny SmolVLM, for an image of 64 x 48


@pytest.fixture
def smolvlm(deploy, topology):
    return deploy("smolvlm", topology)


def lossless(pixels):
    return Media(image_bytes(pixels), {"type": "image", "image": pixels.convert("RGB")})


def metric(deployment, name):
    text = deployment.client.get(f"{deployment.url}/metrics", cast_to=str)
    families = text_string_to_metric_families(text)
    return sum(s.value for family in families for s in family.samples if s.name == name)


def test_look_alikes_get_their_own_answers(deploy, topology, oracle, salt):
    original = picture(48, 32)
    dotted = original.copy()
    dotted.putpixel((20, 20), (255, 0, 255))
    indexed = original.quantize(16)
    repainted = indexed.copy()
    repainted.putpalette(indexed.getpalette()[::-1])
    reshaped = Image.frombytes("RGB", (32, 48), original.tobytes())
    question = "Say what the picture shows, in as few words as you can."
    answers = []
    for pixels in (original, dotted, indexed, repainted, reshaped):
        answers.append(expected(oracle("qwen2_5_vl"), lossless(pixels), question))
        served = ask(deploy("qwen2_5_vl", topology), lossless(pixels), question, cache_salt=salt)
        assert served == answers[-1]
    assert all(answers.count(answer) == 1 for answer in answers)


def test_other_options_and_orders_get_their_own_answers(smolvlm, oracle, salt):
    first, second, small = image(seed=1), image(seed=2), {"size": {"longest_edge": 32}}
    answers = []
    for parts, options in (((first, second), {}), ((second, first), {}), ((first, second), small)):
        answers.append(ask(smolvlm, *parts, mm_processor_kwargs=options, cache_salt=salt))
        assert answers[-1] == expected(oracle("smolvlm"), *parts, **options)
    assert answers[0] != answers[1]


def test_only_an_equal_salt_shares_anything(smolvlm, salt):
    def work(salt):
        before = counted(smolvlm, "tiles_encoded")
        cached = ask(smolvlm, image(), "What is it?", cache_salt=salt).cached_tokens
        return counted(smolvlm, "tiles_encoded") - before, cached > 0

    assert work(salt) == (TILES, False)
    assert work(salt) == (0, True)
    assert work(f"not {salt}") == (TILES, False)


def test_an_image_behind_other_text_is_not_encoded_again(smolvlm, oracle, salt):
    names = "dynamo_frontend_media_cache_hits_total", "dynamo_worker_embedding_cache_hits_total"
    ask(smolvlm, "First", image(), cache_salt=salt)
    encoded, hits = counted(smolvlm, "tiles_encoded"), [metric(smolvlm, name) for name in names]
    answer = ask(smolvlm, "Second", image(), cache_salt=salt)
    assert answer == expected(oracle("smolvlm"), "Second", image())
    assert counted(smolvlm, "tiles_encoded") == encoded
    assert metric(smolvlm, names[0]) == hits[0] + 1
    wait_until(lambda: metric(smolvlm, names[1]) >= hits[1] + TILES)


def test_concurrent_requests_share_one_encoding(smolvlm, oracle, salt):
    before, texts = counted(smolvlm, "tiles_encoded"), [f"{n}." for n in range(6)]
    answers = together(lambda text: ask(smolvlm, text, image(), cache_salt=salt), texts)
    assert answers == [expected(oracle("smolvlm"), text, image()) for text in texts]
    assert counted(smolvlm, "tiles_encoded") - before == TILES


def test_identical_frames_are_encoded_once(smolvlm, oracle, salt):
    slides = clip([np.array(picture(seed=seed)) for seed in [1] * 20 + [2] * 20 + [1] * 20])
    before = counted(smolvlm, "tiles_encoded")
    assert ask(smolvlm, slides, cache_salt=salt) == expected(oracle("smolvlm"), slides)
    assert counted(smolvlm, "tiles_encoded") - before == 2


def test_another_pruning_rate_reuses_the_frames_but_not_the_answer(deploy, topology, oracle, salt):
    deployment, video = deploy("qwen2_5_vl", topology), clip(clip_frames(40, seed=3))
    chat = (video, "Tell me what happens, from the start to the end.")
    ask(deployment, *chat, cache_salt=salt)
    encoded = counted(deployment, "tiles_encoded")
    for rate in (0.25, 0.5, 0.99):
        answer = ask(deployment, *chat, video_pruning_rate=rate, cache_salt=salt)
        assert answer == expected_after_pruning(oracle("qwen2_5_vl"), *chat, rate=rate)
    assert counted(deployment, "tiles_encoded") == encoded


def test_a_uuid_stands_for_the_last_data_sent_with_it(smolvlm, oracle, salt):
    bare = {"type": "image_url", "image_url": None, "uuid": "photo"}
    refused(smolvlm, bare, match="uuid 'photo'", cache_salt=salt)
    for sent in (image(seed=1), image(seed=2), image(20, 60)):
        wanted = expected(oracle("smolvlm"), sent, "?")
        assert ask(smolvlm, sent.part | {"uuid": "photo"}, "?", cache_salt=salt) == wanted
        assert ask(smolvlm, bare, "?", cache_salt=salt) == wanted
    refused(smolvlm, bare, match="uuid 'photo'", cache_salt=f"not {salt}")


def test_a_link_is_fetched_once_and_its_new_bytes_count(smolvlm, oracle, media_server, topology):
    path = f"/{topology}.png"
    for seed in (1, 2):
        media_server.requests.clear()
        link = url_part(media_server.serve(path, image(seed=seed).content, once=True))
        assert ask(smolvlm, link, "?") == expected(oracle("smolvlm"), image(seed=seed), "?")
        assert media_server.requests == {path: 1}


def test_tiny_caches_stay_right_through_refusals_and_churn(checkpoint, topology, oracle):
    chats = [(f"{n}.", image(seed=n % 4), image(seed=(n + 1) % 4)) for n in range(8)]
    answers = [expected(oracle("smolvlm"), *chat) for chat in chats]
    # Each holds the two images of one request, and not a third.
    engine = {"embedding_cache_gb": 12 * 64 * 64 * 4 / 2**30, "enable_block_reuse": False}
    frontend = {"mm_processor_cache_gb": 12 * 32 * 32 * 3 / 2**30}
    with local_deployment(checkpoint("smolvlm"), topology, engine=engine, frontend=frontend) as d:
        refused(d, *chats[0], "x" * 4000, match="context length")
        for _ in range(2):
            assert together(lambda chat: ask(d, *chat), chats) == answers
        assert counted(d, "tiles_encoded") > 4 * TILES
