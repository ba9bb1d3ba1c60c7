import asyncio
import base64
import threading

import numpy as np
import pytest
from PIL import Image

from dynamo_mm.config.models import read_files, read_server
from dynamo_mm.errors import RequestError
from dynamo_mm.media import video as sampling
from dynamo_mm.media.lanes import Lane
from dynamo_mm.media.pipeline import MediaCommons
from dynamo_mm.media.uuids import Uuids
from tests.media.harness import part, video
from tests.support.media import clip_bytes, clip_frames, image_bytes, picture
from tests.support.waiting import wait_until

PNG, OTHER = image_bytes(), image_bytes(picture(seed=1))
CLIP = clip_bytes(clip_frames(40))


class Gate:
    """Holds a function's callers until it is opened."""

    def __init__(self, monkeypatch, owner, name):
        self.calls, self._open = 0, threading.Event()
        function = getattr(owner, name)

        def held(*args, **kwargs):
            self.calls += 1
            assert self._open.wait(30)
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, held)

    async def reached(self, calls=1):
        for _ in range(3000):
            if self.calls >= calls:
                return
            await asyncio.sleep(0.01)
        raise AssertionError("the function was not called")

    def open(self):
        self._open.set()


def counts(client):
    return client.pipeline.cache_hits, client.pipeline.cache_misses


def test_the_same_bytes_are_decoded_once(start, server):
    client = start(allowed_media_domains=(server.host,))
    first, again = client.item(PNG), client.item(server.serve("/a", PNG))
    assert again.data[0] is first.data[0]
    assert counts(client) == (1, 1)


def test_look_alikes_are_told_apart(client):
    pixels = np.array(picture(32, 16))
    changed = pixels.copy()
    changed[5, 5] ^= 128
    palette, recoloured = picture().quantize(8), picture().quantize(8)
    recoloured.putpalette(palette.getpalette()[::-1])
    arrays = (pixels, pixels.reshape(32, 16, 3), changed)
    pictures = [*map(Image.fromarray, arrays), palette, recoloured]
    assert len({client.identifier(image_bytes(image)) for image in pictures}) == 5


def test_tiles_of_equal_bytes_and_other_shapes_have_other_keys(start):
    sizes = [(32, 16), (16, 32)]
    wide, tall = start("qwen2_vl").items(*(image_bytes(Image.new("RGB", size)) for size in sizes))
    assert wide.data[0].pixels.tobytes() == tall.data[0].pixels.tobytes()
    assert wide.tiles[0].key != tall.tiles[0].key


def test_every_option_is_part_of_the_key(start, client):
    requests = [
        (PNG, {}),
        (PNG, {"salt": "a"}),
        (part(PNG, detail="low"), {}),
        (PNG, {"mm_processor_kwargs": {"size": {"longest_edge": 96}}}),
        (video(CLIP), {}),
        (video(CLIP), {"video_pruning_rate": 0.5}),
        (video(CLIP), {"mm_processor_kwargs": {"fps": 2}}),
        (video(CLIP), {"media_io_kwargs": {"video": {"num_frames": 2}}}),
    ]
    warm = [client.identifier(source, **options) for source, options in requests]
    assert warm == [start().identifier(source, **options) for source, options in requests]
    assert len(set(warm)) == len(requests)
    assert counts(client) == (1, len(requests) - 1)  # pruning needs no decoding of its own


def test_salts_share_no_tile(client):
    keys = [{tile.key for tile in client.item(PNG, salt=salt).tiles} for salt in ("", "a")]
    assert not keys[0] & keys[1]


def test_identical_tiles_are_held_once(client):
    frame = np.array(picture())
    short, long = (client.item(video(clip_bytes([frame] * count))) for count in (40, 80))
    assert (len(short.tiles), len(long.tiles)) == (4, 8)
    assert len({id(tile) for tile in short.data + long.data}) == 1
    assert client.pipeline.cache_bytes < 4 * short.data[0].pixels.nbytes


def test_a_small_cache_stays_small_and_right(start):
    capacity = 40_000  # two images
    client, cold = start(mm_processor_cache_gb=capacity / 2**30), start(mm_processor_cache_gb=0)
    files = [image_bytes(picture(seed=seed)) for seed in range(12)]
    wanted = [item.identifier for item in cold.items(*files)]
    client.refusal(*files, max_tokens=200, match="maximum context length is 200")

    async def churn():
        return await asyncio.gather(*(client.send(*files[n:], *files[:n]) for n in range(6)))

    for n, answer in enumerate(client.run(churn())):
        assert [item.identifier for (item,) in answer] == wanted[n:] + wanted[:n]
    assert 0 < client.pipeline.cache_bytes <= capacity
    assert cold.pipeline.cache_bytes == 0


def test_the_least_recently_used_goes_first(start):
    client = start(mm_processor_cache_gb=40_000 / 2**30)
    for content in (PNG, OTHER, PNG, image_bytes(picture(seed=2)), PNG):
        client.item(content)
    assert counts(client) == (2, 3)
    client.item(OTHER)
    assert counts(client) == (2, 4)


def test_models_share_one_cache_and_never_each_others_entries(start):
    commons, room = MediaCommons(), 40_000 / 2**30  # two images
    first, second = (start(commons=commons, mm_processor_cache_gb=room) for _ in range(2))
    uncached = start(commons=commons, mm_processor_cache_gb=0)
    for client, content in ((first, PNG), (second, PNG), (first, PNG), (uncached, PNG)):
        client.item(content)
    assert [counts(each) for each in (first, second, uncached)] == [(1, 1), (0, 1), (0, 1)]
    first.item(OTHER)
    assert second.pipeline.cache_bytes == uncached.pipeline.cache_bytes == 0
    assert 20_000 < first.pipeline.cache_bytes <= 40_000
    first.run(first.pipeline.close())
    first.item(PNG)  # as a request that outlived its model
    assert first.pipeline.cache_bytes == 0
    assert len(commons.cache) == 1


def test_models_share_threads_and_keep_their_own_deadlines(start, tiny, monkeypatch):
    commons = MediaCommons()
    commons.lanes["small"] = Lane("small", 1, 0)
    patient, hasty = start(commons=commons), start(commons=commons, media_decode_timeout=0.05)
    gate = Gate(monkeypatch, tiny("smolvlm")[1], "process_image")

    async def compete():
        held = asyncio.create_task(patient.send(PNG))
        await gate.reached()
        with pytest.raises(RequestError, match=r"Other media kept this waiting for 0\.05"):
            await hasty.send(OTHER)
        gate.open()
        return await held

    assert patient.run(compete())


def test_one_decoding_outlives_the_request_that_began_it(start, tiny, monkeypatch):
    client, wanted = start(mm_processor_cache_gb=0), start().identifier(PNG)
    gate = Gate(monkeypatch, tiny("smolvlm")[1], "process_image")

    async def hang_up():
        first, *others = (asyncio.create_task(client.send(PNG)) for _ in range(3))
        await gate.reached()
        first.cancel()
        await asyncio.wait([first])
        gate.open()
        return await asyncio.gather(*others)

    assert [answer[0][0].identifier for answer in client.run(hang_up())] == [wanted] * 2
    assert gate.calls == 1


def test_a_shared_failure_names_each_requests_own_part(client):
    damaged = b"\x89PNG\r\n\x1a\njunk"  # known at once as an image, so that the requests overlap

    async def both():
        sends = (client.send(part(damaged, param=param)) for param in "ab")
        return await asyncio.gather(*sends, return_exceptions=True)

    assert [error.param for error in client.run(both())] == ["a", "b"]
    assert counts(client) == (1, 1)


def test_a_clip_that_nobody_waits_for_stops_being_decoded(client, monkeypatch):
    gate = Gate(monkeypatch, sampling, "decode_packet")

    async def hang_up():
        request = asyncio.create_task(client.send(video(CLIP)))
        await gate.reached()
        request.cancel()
        await asyncio.sleep(0.05)
        gate.open()
        await asyncio.sleep(0.2)

    client.run(hang_up())
    assert gate.calls == 1
    assert len(client.item(video(CLIP)).tiles) == 4


def test_an_image_does_not_wait_for_clips(client, monkeypatch):
    gate = Gate(monkeypatch, sampling, "decode_packet")

    async def overtake():
        clips = [asyncio.create_task(client.send(video(CLIP), salt=str(n))) for n in range(40)]
        await gate.reached(2)
        await client.send(PNG)
        waiting = sum(not clip.done() for clip in clips)
        gate.open()
        await asyncio.gather(*clips)
        return waiting

    assert client.run(overtake()) == 40


def test_decoding_and_waiting_have_a_deadline(start, monkeypatch):
    client = start(media_decode_timeout=0.3)
    gate = Gate(monkeypatch, sampling, "decode_packet")

    async def flood():
        sends = (client.send(video(CLIP), salt=str(n)) for n in range(12))
        return await asyncio.gather(*sends, return_exceptions=True)

    errors = client.run(flood())
    gate.open()
    assert all("--media-decode-timeout" in str(error) for error in errors)
    assert {error.status for error in errors} == {400, 429}


@pytest.mark.parametrize(("make", "content"), [(part, PNG), (video, CLIP)], ids=["image", "video"])
def test_a_uuid_stands_for_data_sent_before(client, make, content):
    client.refusal(make(None, uuid="x"), match="uuid 'x'")
    wanted = client.identifier(make(content, uuid="x"), salt="a")
    assert client.identifier(make("", uuid="x"), salt="a") == wanted
    client.refusal(make(None, uuid="x"), salt="b", match="uuid 'x'")


@pytest.mark.parametrize("size", [(64, 48), (20, 64)])
def test_a_uuid_with_other_bytes_takes_the_new_ones(start, client, size):
    new = image_bytes(picture(*size, seed=1))
    client.item(part(PNG, uuid="x"))
    assert client.identifier(part(new, uuid="x")) == start().identifier(new)
    assert client.identifier(part(None, uuid="x")) == start().identifier(new)


@pytest.mark.parametrize(
    ("parts", "options"),
    [
        ([part("data:;base64,!", uuid="x")], {}),
        ([part(b"junk", uuid="x")], {}),
        ([part(None, uuid="unknown"), part(OTHER, uuid="x")], {}),
        ([part(OTHER, uuid="x")], {"video_pruning_rate": 2}),
    ],
)
def test_a_refused_request_still_ends_a_uuids_old_meaning(client, parts, options):
    client.item(part(PNG, uuid="x"))
    with pytest.raises(RequestError):
        client.items(*parts, **options)
    client.refusal(part(None, uuid="x"), match="uuid 'x'")


def frame_list(*pictures):
    return "data:video/jpeg;base64," + ",".join(base64.b64encode(p).decode() for p in pictures)


def test_a_uuid_can_be_given_and_used_in_one_request(client):
    client.item(part(PNG, uuid="x"))
    bare, full = client.items(part(None, uuid="x"), part(OTHER, uuid="x"))
    assert bare.identifier == full.identifier == client.identifier(OTHER)
    client.refusal(part(PNG, uuid="x"), part(OTHER, uuid="x"), match="different data")


@pytest.mark.parametrize(
    ("make", "content"),
    [(part, PNG), (part, CLIP), (video, CLIP), (video, frame_list(PNG, OTHER, PNG))],
    ids=["image", "clip as an image", "clip", "frames"],
)
def test_a_uuid_holds_at_another_frontend_and_with_other_options(start, own_desks, make, content):
    desks = own_desks()
    first, second = (start(commons=MediaCommons(uuids=Uuids(desks.obey))) for _ in range(2))
    first.item(make(content, uuid="x"))
    for more in ({}, {"detail": "low"}):
        wanted = first.identifier(make(content, **more))
        assert second.identifier(make(None, uuid="x", **more)) == wanted
    second.item(part(OTHER, uuid="x"))
    assert first.identifier(part(None, uuid="x")) == first.identifier(OTHER)
    first.refusal(video(None, uuid="x"), match="again with its data")


def test_without_the_store_data_is_served_and_a_uuid_never_means_older_data(start, own_desks):
    async def absent(*_):
        raise RequestError("The supervisor did not answer.", 503)

    desks = own_desks()
    client = start(commons=MediaCommons(uuids=(uuids := Uuids(desks.obey))))
    client.item(part(PNG, uuid="x"))
    uuids.order = absent
    assert client.identifier(part(OTHER, uuid="x")) == client.identifier(OTHER)
    uuids.order = desks.obey
    client.refusal(part(None, uuid="x"), match="again with its data")
    other = start(commons=MediaCommons(uuids=Uuids(desks.obey)))
    wait_until(lambda: client.item(OTHER) and not uuids._void)
    other.refusal(part(None, uuid="x"), match="again with its data")


def test_a_model_may_size_its_share_of_the_media_cache(tmp_path):
    file = tmp_path / "server.yaml"
    models = "models:\n  - model: a/b\n    mm-processor-cache-gb: 0\n  - model: a/c\n"
    for top, shared in (("", 0.5), ("mm-processor-cache-gb: 3\n", 3)):
        file.write_text(top + models)
        server = read_server(*read_files([file], []))
        assert [each.frontend.mm_processor_cache_gb for each in server.models] == [0, shared]
