"""Media across chunks, blocks and encode workers."""

import threading

import pytest

from dynamo_mm.models.layers.vit import PatchTower
from dynamo_mm.protocol.messages import Supply
from tests.api.media.chat import ask, clip, counted, image, together
from tests.api.media.reference import expected, expected_after_pruning
from tests.support.local import local_deployment
from tests.support.waiting import wait_until

BLOCK = 16
TWO_ENCODERS = {"encode": 2, "prefill": 1, "decode": 1}


@pytest.mark.parametrize("chunk", [1, 7, 16, 50])
def test_images_slide_across_chunk_and_block_boundaries(chunk, checkpoint, oracle):
    """Qwen3-VL has the most to get wrong: three position axes and rows for several layers."""
    engine = {"max_num_tokens": chunk, "tokens_per_block": BLOCK}
    with local_deployment(checkpoint("qwen3_vl"), engine=engine) as deployment:
        for shift in (0, 8, 9, 13):
            chat = ("x" * shift + ":", image(40, 24, 1), image(24, 48, 2))
            assert ask(deployment, *chat) == expected(oracle("qwen3_vl"), *chat)


@pytest.mark.parametrize("rate", [0, 0.5])
def test_a_prefix_hit_can_end_inside_an_item(rate, checkpoint, oracle, topology):
    chat = (clip(), "?")
    wanted = expected_after_pruning(oracle("qwen3_vl"), *chat, rate=rate)
    blocks = 1024 // BLOCK  # a smaller context would get a smaller clip
    engine = {"tokens_per_block": BLOCK, "kv_max_tokens": blocks * BLOCK}
    with local_deployment(checkpoint("qwen3_vl"), topology, engine=engine) as deployment:
        ask(deployment, *chat, video_pruning_rate=rate)
        ask(deployment, "x" * (blocks - 5) * BLOCK)  # evicts all but the prompt's first blocks
        answer = ask(deployment, *chat, video_pruning_rate=rate)
        assert BLOCK <= answer.cached_tokens <= 4 * BLOCK < wanted.prompt_tokens - 2 * BLOCK
        assert answer == wanted


@pytest.mark.parametrize("media", [image(), clip()], ids=["image", "clip"])
def test_one_item_spreads_over_the_encode_workers(media, checkpoint, oracle):
    with local_deployment(checkpoint("smolvlm"), TWO_ENCODERS) as deployment:
        answer = ask(deployment, media)
        assert answer == expected(oracle("smolvlm"), media)
        assert sorted(answer.route["encode_worker_ids"]) == ["encode-0", "encode-1"]
        assert counted(deployment, "embedding_bytes_received", "prefill") > 0
        encoders = [w for w in deployment.workers.values() if w.role == "encode"]
        assert all(worker.server.stats.tiles_encoded >= 2 for worker in encoders)
        towers = {w.role for w in deployment.workers.values() if w.endpoint.engine.has_tower}
        assert towers == {"encode"}
        assert not any(worker.server.stats.kv_blocks_total for worker in encoders)


def test_an_encode_worker_batches_the_tiles_of_several_requests(checkpoint, oracle, monkeypatch):
    batches, tower = [], PatchTower.__call__
    monkeypatch.setattr(PatchTower, "__call__", lambda s, t: batches.append(len(t)) or tower(s, t))
    pictures = [image(24 + 8 * n, 40, n) for n in range(3)]  # one tile each
    with local_deployment(checkpoint("qwen2_vl"), "epd") as deployment:
        engine, held = deployment.workers["encode-0"].engine, []
        submit = engine.submit

        def submit_tiles_in_one_step(command):
            if isinstance(command, Supply):
                held.append(command)
                if len(held) == len(pictures):
                    submit(lambda: [engine._obey(supply) for supply in held])
            else:
                submit(command)

        engine.submit = submit_tiles_in_one_step
        answers = together(lambda picture: ask(deployment, picture), pictures)
    assert answers == [expected(oracle("qwen2_vl"), picture) for picture in pictures]
    assert batches == [len(pictures)]


def test_two_encode_workers_never_repeat_each_others_work(checkpoint):
    with local_deployment(checkpoint("smolvlm"), TWO_ENCODERS | {"prefill": 2}) as deployment:
        together(lambda text: ask(deployment, text, image()), list("abcdef"))
        assert counted(deployment, "tiles_encoded") == 5


def test_prefill_starts_while_a_later_image_is_being_encoded(checkpoint, oracle, monkeypatch):
    chat = (image(64, 64), "and", image(16, 16))
    release, tower = threading.Event(), PatchTower.__call__

    def hold_back_small_tiles(self, tiles):
        while any(tile.shape[-1] == 16 for tile in tiles) and not release.wait(0.005):
            yield
        return (yield from tower(self, tiles))

    def release_once_the_first_is_computed():
        try:
            wait_until(lambda: deployment.stats()["prefill"]["prompt_tokens_computed"] >= 64)
        finally:
            release.set()

    monkeypatch.setattr(PatchTower, "__call__", hold_back_small_tiles)
    with local_deployment(checkpoint("qwen2_vl"), TWO_ENCODERS) as deployment:
        jobs = [lambda: ask(deployment, *chat), release_once_the_first_is_computed]
        assert together(lambda job: job(), jobs)[0] == expected(oracle("qwen2_vl"), *chat)
