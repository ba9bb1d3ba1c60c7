import pytest

from dynamo_mm.errors import StartupError
from dynamo_mm.media.tiles import kept_rows
from tests.media.harness import video
from tests.support.media import clip_bytes, clip_frames, image_bytes, picture

PNG = image_bytes()
CLIP = video(clip_bytes(clip_frames(40)))  # four seconds


@pytest.mark.parametrize(
    ("options", "frames"),
    [
        ({}, 8),
        ({"mm_processor_kwargs": {"fps": 3}}, 12),
        ({"mm_processor_kwargs": {"fps": None, "max_frames": 3}}, 3),
        ({"media_io_kwargs": {"video": {"fps": 0.5}}}, 2),
        ({"media_io_kwargs": {"video": {"fps": 4}}}, 14),
        ({"media_io_kwargs": {"video": {"fps": 4, "num_frames": -1}}}, 16),
    ],
)
def test_a_request_overrides_the_servers_sampling_key_by_key(start, options, frames):
    client = start(mm_processor_kwargs={"fps": 2}, media_io_kwargs={"video": {"num_frames": 14}})
    assert len(client.item(CLIP, **options).layout.times) == frames


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mm_processor_kwargs": {"crop": 1}}, "no option 'crop'.*do_image_splitting"),
        ({"mm_processor_kwargs": {"size": 3}}, "size"),
        ({"mm_processor_kwargs": {"fps": "2"}}, "fps must be"),
        ({"mm_processor_kwargs": {"fps": float("nan")}}, "fps must be"),
        ({"mm_processor_kwargs": {"num_frames": True}}, "num_frames must be"),
        ({"mm_processor_kwargs": {"num_frames": 10**30}}, "--max-video-frames"),
        ({"mm_processor_kwargs": {"num_frames": 2, "max_frames": 3}}, "twice"),
        ({"media_io_kwargs": {"audio": {}}}, "no option 'audio'"),
        ({"media_io_kwargs": {"video": {"backend": "x"}}}, "no option 'backend'"),
        ({"media_io_kwargs": {"image": {"mode": "L"}}}, "no option 'mode'"),
        ({"media_io_kwargs": {"video": 2}}, "JSON object"),
        ({"video_pruning_rate": 1}, "below 1"),
    ],
)
def test_bad_options_are_refused_by_name(client, options, cause):
    client.refusal(CLIP, match=cause, **options)


def test_bad_server_options_stop_the_start(start):
    with pytest.raises(StartupError, match="no option 'crop'"):
        start(mm_processor_kwargs={"crop": 1})


@pytest.mark.parametrize(
    ("frames", "rate", "kept"), [(8, 0.75, 512), (2, 0.75, 256), (128, 0.7, 9830), (10, 0.8, 511)]
)
def test_the_count_of_rows_that_pruning_keeps(frames, rate, kept):
    assert kept_rows(frames, 256, rate) == kept


def test_pruning_is_set_per_server_and_per_request_and_spares_images(start):
    client = start(video_pruning_rate=0.5)
    assert [item.dropped_rows for item in client.items(PNG, CLIP)] == [0, 32]
    rates = (0, 0.25, 0.99)
    assert [client.item(CLIP, video_pruning_rate=r).dropped_rows for r in rates] == [0, 16, 48]


@pytest.mark.parametrize("embeds", [False, True])
def test_items_are_limited_by_modality(start, embeds):
    client = start(limit_mm_per_prompt={"image": 2, "video": 0}, enable_mm_embeds=embeds)
    assert len(client.items(PNG, PNG)) == 2
    client.refusal(PNG, PNG, PNG, match="2 image items .--limit-mm-per-prompt")
    client.refusal(CLIP, match="0 video items")


@pytest.mark.parametrize(
    ("settings", "max_tokens", "cause"),
    [
        ({}, 200, "context length"),
        ({"max_decoded_media_mb": 0.04}, 10**6, "--max-decoded-media-mb"),
    ],
)
def test_too_much_media_is_refused_before_the_rest_is_decoded(start, settings, max_tokens, cause):
    client = start(**settings)
    files = [image_bytes(picture(seed=seed)) for seed in range(100)]
    client.refusal(*files, max_tokens=max_tokens, match=cause)
    assert client.pipeline.cache_misses < 20


def test_a_server_without_vision_refuses_media(start):
    start("llama").refusal(PNG, match="text model")
    start(text_only=True).refusal(PNG, match="--text-only")
    assert start("llama").items() == []
