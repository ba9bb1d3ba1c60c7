import numpy as np
import pytest
from PIL import Image

from dynamo_mm.errors import RequestError
from dynamo_mm.models.adapter import RAW_PIXELS
from dynamo_mm.models.download import fetch_model
from dynamo_mm.models.media import Layout, SampledClip, VideoInfo
from dynamo_mm.models.registry import open_model
from tests.models.driver import finish, image_part, picture, user, video_part
from tests.support.tiny_models import CONTEXT, IMAGE_FAMILIES, RECURRENT_FAMILIES, VIDEO_FAMILIES


def sample(adapter, info, fps=None, max_frames=None, tokens=CONTEXT * 3 // 4, **options):
    plan = adapter.plan_frames(info, options, fps, max_frames, tokens)
    frame = plan.transform(np.asarray(picture(info.width, info.height)))
    return adapter.process_video(SampledClip(info, [frame] * len(plan.times), plan.times))


def assert_consistent(model, item):
    """The tower, the prompt and `tile_rows` agree on the number of rows."""
    rows = model.adapter.tile_rows(item.layout)
    assert all(tile.dtype == np.uint8 and tile.flags.c_contiguous for tile in item.tiles)
    assert [len(embedding) for embedding in finish(model.tower(item.tiles))] == rows
    ids = model.tokenizer.encode(model.adapter.expand(item.layout), add_special_tokens=False)
    assert ids.count(model.adapter.placeholder_ids[item.layout.modality]) == sum(rows)


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (26, 28), (3, 1), (1, 4), (280, 40)])
@pytest.mark.parametrize("family", IMAGE_FAMILIES)
def test_small_images_are_served(family, size, driver):
    assert_consistent(driver(family), driver(family).process(image_part(*size)))


@pytest.mark.parametrize("size", [(5000, 1), (1, 5000)])
@pytest.mark.parametrize("family", IMAGE_FAMILIES)
def test_slivers_are_served_or_refused_by_name(family, size, driver):
    if family in ("smolvlm", "idefics3"):
        assert_consistent(driver(family), driver(family).process(image_part(*size)))
    else:
        with pytest.raises(RequestError, match="aspect ratio"):
            driver(family).process(image_part(*size))


def test_a_200_megapixel_photo_looks_like_a_small_copy(driver):
    huge = Image.new("RGB", (16320, 12240), "navy")
    huge.paste("gold", (0, 0, 8160, 12240))
    small = huge.resize((1632, 1224), Image.Resampling.NEAREST)
    for family in ("smolvlm", "qwen2_vl"):
        got, expected = (
            driver(family).process(image_part(1, 1) | {"image": i}) for i in (huge, small)
        )
        assert got.layout == expected.layout
        assert np.abs(np.array(got.tiles, int) - np.array(expected.tiles)).mean() < 1


@pytest.mark.parametrize("family", IMAGE_FAMILIES)
def test_low_detail_is_one_small_tile(family, driver):
    model = driver(family)
    options = {"max_pixels": 10**6} if "qwen" in family else {}
    item = model.adapter.process_image(picture(640, 480), options, low_detail=True)
    assert_consistent(model, item)
    (rows,) = model.adapter.tile_rows(item.layout)
    assert rows <= 256


@pytest.mark.parametrize("family", ["smolvlm", "idefics3"])
def test_smolvlm_tiles_have_the_processors_pixels(family, driver, oracle):
    random = np.random.default_rng(0)
    for width, height, edge, split in random.integers(1, [200, 200, 193, 4], (100, 4)).tolist():
        image = picture(width, height)
        options = {"size": {"longest_edge": edge}, "do_image_splitting": split > 1}
        expected = oracle(family).processor.image_processor(
            [[image]], do_pad=False, return_row_col_info=True, **options, **RAW_PIXELS
        )
        item = driver(family).adapter.process_image(image, options, low_detail=False)
        assert item.layout.grid == (expected["rows"][0][0], expected["cols"][0][0])
        np.testing.assert_array_equal(np.concatenate(item.tiles), expected["pixel_values"][0])


def test_low_detail_leaves_an_image_of_the_tiles_size_as_it_is(driver):
    image = picture(32, 32)
    (tile,) = driver("smolvlm").adapter.process_image(image, {}, low_detail=True).tiles
    np.testing.assert_array_equal(tile[0].transpose(1, 2, 0), image)


@pytest.mark.parametrize(
    ("family", "options", "name"),
    [
        ("smolvlm", {"do_image_splitting": "false"}, "do_image_splitting"),
        ("smolvlm", {"size": 512}, "size"),
        ("smolvlm", {"size": {"height": 10}}, "size"),
        ("smolvlm", {"size": {"longest_edge": 10**5}}, "size.longest_edge"),
        ("qwen2_vl", {"min_pixels": 10**9, "max_pixels": 10**8}, "min_pixels"),
        ("qwen2_vl", {"min_pixels": 900, "max_pixels": 800}, "min_pixels"),
        ("qwen2_vl", {"max_pixels": True}, "max_pixels"),
        ("qwen3_vl", {"max_pixels": 10**12}, "max_pixels"),
        ("qwen3_vl", {"size": {"longest_edge": 0}}, "size.longest_edge"),
        ("internvl", {"max_patches": 1000}, "max_patches"),
        ("NemotronH_Nano_VL_V2", {"max_num_tiles": 0}, "max_num_tiles"),
        ("nemotron_h_omni", {"max_num_patches": 10**6}, "max_num_patches"),
    ],
)
def test_a_bad_option_is_named(family, options, name, driver):
    for part in (image_part(64, 48), video_part(4, 2)):
        with pytest.raises(RequestError) as refusal:
            driver(family).process(part, **options)
        assert refusal.value.param == f"mm_processor_kwargs.{name}"


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl"])
def test_the_pixel_range_applies_to_video(family, driver):
    adapter, info = driver(family).adapter, VideoInfo(2, 10, 20, 20)
    rows = [
        sum(adapter.tile_rows(sample(adapter, info, **options).layout))
        for options in ({"max_pixels": 64}, {}, {"min_pixels": 30000, "max_pixels": 60000})
    ]
    assert rows[0] < rows[1] < rows[2]


@pytest.mark.parametrize(
    "info",
    [VideoInfo(0, 0, 40, 30), VideoInfo(0.04, 25, 1, 1), VideoInfo(0.1, 30, 40, 30)],
    ids=["unknown length", "one frame", "three frames"],
)
@pytest.mark.parametrize("family", VIDEO_FAMILIES)
def test_very_short_clips(family, info, driver):
    assert_consistent(driver(family), sample(driver(family).adapter, info))


@pytest.mark.parametrize("family", VIDEO_FAMILIES)
def test_rate_and_frame_cap(family, driver):
    adapter, info = driver(family).adapter, VideoInfo(4, 30, 64, 48)

    def count(fps, cap):
        times = adapter.plan_frames(info, {}, fps, cap, CONTEXT).times
        assert list(times) == sorted(set(times))
        assert times[0] >= 0 and times[-1] < info.duration
        return len(times)

    assert [count(3, None), count(3, 6), count(3, 1), count(1000, 500)] == [12, 6, 1, 120]
    assert count(3, 5) in (4, 5)
    with pytest.raises(RequestError, match="at most"):
        adapter.plan_frames(VideoInfo(3600, 30, 64, 48), {}, 30, 10**6, CONTEXT)


@pytest.mark.parametrize("family", VIDEO_FAMILIES)
def test_a_long_clip_fits_the_context_by_default(family, driver):
    model = driver(family)
    layout = sample(model.adapter, VideoInfo(600, 30, 1920, 1080)).layout
    assert layout.times[-1] > 550
    assert len(model.tokenizer.encode(model.adapter.expand(layout))) < 0.9 * CONTEXT


def test_a_long_clip_fits_the_real_smolvlm2():
    model = open_model(fetch_model("HuggingFaceTB/SmolVLM2-256M-Video-Instruct"))
    tokenizer = model.load_tokenizer()
    adapter = model.load_adapter(tokenizer)
    layout = sample(adapter, VideoInfo(600, 30, 1920, 1080), tokens=6144).layout
    assert len(layout.times) == 64
    assert len(tokenizer.encode(adapter.expand(layout))) < 0.75 * model.shape.max_positions


@pytest.mark.parametrize("family", IMAGE_FAMILIES)
def test_an_embedding_with_its_grid_gets_the_images_layout(family, driver):
    adapter, layout = driver(family).adapter, driver(family).process(image_part(90, 50)).layout
    shape = (sum(adapter.tile_rows(layout)), driver(family).model.shape.embedding_width)
    assert adapter.infer_layout(shape, layout.grid) == layout
    if family.startswith(("llava", "internvl", "gemma", *RECURRENT_FAMILIES)):
        assert adapter.expand(adapter.infer_layout(shape, None)) == adapter.expand(layout)
    else:
        with pytest.raises(RequestError, match="grid"):
            adapter.infer_layout(shape, None)


@pytest.mark.parametrize("family", IMAGE_FAMILIES)
def test_a_made_up_layout_is_refused(family, driver):
    good = driver(family).process(image_part(90, 50)).layout.grid
    for layout in (
        Layout("audio" if family != "gemma4_with_audio" else "smell", good),
        Layout("image", (*good, 2)),
        Layout("image", (*good[:-1], -2)),
        Layout("image", (*good[:-1], 10**12)),
        Layout("image", (*good[:-1], 2.0)),
        Layout("video", good),
        Layout("video", good, (float("nan"),)),
        Layout("video", good, (0.0,), 1e300),
    ):
        with pytest.raises(RequestError):
            driver(family).adapter.tile_rows(layout)


@pytest.mark.parametrize("family", IMAGE_FAMILIES)
def test_reserved_tokens_cover_what_media_writes(family, driver):
    model = driver(family)
    parts = [image_part(90, 50)] + [video_part(20, 10)] * (family in VIDEO_FAMILIES)
    text = "".join(model.adapter.expand(model.process(part).layout) for part in parts)
    written = {token for token in model.tokenizer.get_added_vocab() if token in text}
    assert written and written <= set(model.adapter.reserved_tokens)


def test_text_without_media_has_plain_positions(driver):
    model = driver("qwen2_vl")
    assert model.adapter.positions(model.prompt([user("Hello")]).token_ids, []) is None


def test_only_nemotron_v2_announces_a_video(driver):
    clip = Layout("video", (2, 1), (0.0, 0.5), 1.0)
    assert driver("NemotronH_Nano_VL_V2").adapter.expand(clip) == (
        "This is a video:\n"
        "Frame 1 sampled at 0.00 seconds: <img><image></img>\n"
        "Frame 2 sampled at 0.50 seconds: <img><image></img>\n"
    )
    assert driver("nemotron_h_omni").adapter.expand(clip).startswith("Frame 1 ")
