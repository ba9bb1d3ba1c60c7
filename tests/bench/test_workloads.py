import base64
import io
from itertools import pairwise

import av
import numpy as np
import pytest
from PIL import Image

from dynamo_mm.bench.content import RandomContent
from dynamo_mm.bench.results import SweepPoint
from dynamo_mm.bench.workloads import NAMED, CustomLoad


def requests(plan):
    return [request for user in plan.users for request in user.requests]


def media(request, kind="image_url"):
    return [part[kind]["url"] for part in request.messages[0]["content"] if kind in part]


def text(request):
    return request.messages[0]["content"][-1]["text"]


def as_file(url):
    return io.BytesIO(base64.b64decode(url.partition(",")[2]))


@pytest.mark.parametrize(
    ("name", "concurrency", "shapes"),
    [
        ("decode_1", None, [(110, 0, 128)]),
        ("decode_16", None, [(110, 0, 128)] * 16),
        ("long_prompt", None, [(2000, 0, 4)]),
        ("image_1", None, [(8, 1, 4)]),
        ("image_4", 4, [(8, 1, 64)] * 8),
        ("interference", None, [(110, 0, 1024)] * 4 + [(8, 1, 4)] * 6),
    ],
)
def test_a_workload_sends_what_its_definition_says_and_nothing_twice(name, concurrency, shapes):
    plan = NAMED[name].plan(RandomContent(1))
    sent = requests(plan)
    assert [(len(text(r).split()), len(media(r)), r.max_tokens) for r in sent] == shapes
    assert plan.concurrency == concurrency
    sent += requests(NAMED[name].plan(RandomContent(2)))
    content = [item for request in sent for item in (text(request), *media(request))]
    assert len(set(content)) == len(content)


def test_interfering_images_arrive_on_schedule():
    users = NAMED["interference"].plan(RandomContent(1)).users
    assert [user.start_s for user in users if user.background] == [2, 3.5, 5, 6.5, 8, 9.5]


def test_image_again_asks_new_questions_about_the_primed_image():
    plan = NAMED["image_again"].plan(RandomContent(1))
    sent = requests(plan.primer) + requests(plan)
    assert len({media(request)[0] for request in sent}) == 1
    assert len({text(request) for request in sent}) == 6


def test_each_chat_turn_extends_the_one_before():
    users = NAMED["chat"].plan(RandomContent(1)).users
    assert len({media(user.requests[0])[0] for user in users}) == 6
    assert len(users[0].requests) == 4
    for earlier, later in pairwise(users[0].requests):
        assert later.messages[:-2] == earlier.messages


def test_media_are_real_files():
    image = Image.open(as_file(RandomContent(1).image()["image_url"]["url"]))
    assert (image.format, image.size) == ("JPEG", (512, 512))
    [url] = media(requests(NAMED["video_1"].plan(RandomContent(1)))[0], "video_url")
    with av.open(as_file(url)) as video:
        assert video.duration / av.time_base == 4
        assert len({frame.to_ndarray().tobytes() for frame in video.decode()}) == 32


@pytest.mark.parametrize(("share", "distinct"), [(0, 20), (0.6, 8), (1, 2)])
def test_the_share_of_repeated_images_is_exact(share, distinct):
    load = CustomLoad(requests=10, images=2, repeated_images=share)
    sent = requests(load.at(SweepPoint(axis="concurrency", value=2)).plan(RandomContent(1)))
    assert all(len(set(media(request))) == 2 for request in sent)
    assert len({url for request in sent for url in media(request)}) == distinct


def test_arrivals_are_poisson_at_the_given_rate():
    load = CustomLoad(requests=2000, prompt_words=1)
    plan = load.at(SweepPoint(axis="rate", value=50)).plan(RandomContent(1))
    waits = np.diff([user.start_s for user in plan.users])
    assert plan.concurrency is None
    assert (waits.mean(), waits.std()) == pytest.approx((0.02, 0.02), rel=0.1)


def test_the_mixed_load_offers_images_and_text_in_turn_over_twenty_seconds():
    plan = NAMED["mixed"].plan(RandomContent(1))
    assert [len(media(request, "image_url")) for request in requests(plan)] == [0, 1] * 10
    assert 10 < max(user.start_s for user in plan.users) < 20
