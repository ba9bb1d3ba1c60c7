"""InternVL's and Nemotron V2's published rules for tiles and frames, at the real models' sizes."""

import shutil

import numpy as np
import pytest

from dynamo_mm.models.media import SampledClip, VideoInfo
from dynamo_mm.models.registry import open_model
from tests.models.driver import edit_json, picture

# Width and height, to columns and rows with InternVL's tiles of 448 and Nemotron's of 512.
GRIDS = {
    (512, 512): {448: (1, 1), 512: (1, 1)},
    (1024, 1024): {448: (3, 3), 512: (2, 2)},
    (2048, 2048): {448: (3, 3), 512: (3, 3)},
    (640, 480): {448: (4, 3), 512: (4, 3)},
    (1920, 1080): {448: (4, 2), 512: (4, 2)},
    (3000, 200): {448: (12, 1), 512: (12, 1)},
}


def load_adapter(directory):
    model = open_model(directory, settings_only=True)
    return model.load_adapter(model.load_tokenizer())


@pytest.fixture(scope="module")
def internvl(checkpoint, tmp_path_factory):
    directory = shutil.copytree(checkpoint("internvl"), tmp_path_factory.mktemp("full") / "model")

    def enlarge_tower(config):
        config["vision_config"] |= {"image_size": 448, "patch_size": 14}
        return config | {"image_seq_length": 256}

    def enlarge_tiles(config):
        config["image_processor"] |= {"size": {"height": 448, "width": 448}, "max_patches": 12}
        return config

    edit_json(directory / "config.json", enlarge_tower)
    edit_json(directory / "processor_config.json", enlarge_tiles)
    return load_adapter(directory)


@pytest.fixture(scope="module")
def nemotron(checkpoint, tmp_path_factory):
    source = checkpoint("NemotronH_Nano_VL_V2")
    directory = shutil.copytree(source, tmp_path_factory.mktemp("full") / "model")

    def enlarge(config):
        config["vision_config"]["patch_size"] = 16
        config["llm_config"]["max_position_embeddings"] = 131072
        return config | {"force_image_size": 512}

    edit_json(directory / "config.json", enlarge)
    (directory / "preprocessor_config.json").unlink()
    return load_adapter(directory)


@pytest.mark.parametrize("size", GRIDS, ids=str)
@pytest.mark.parametrize(
    ("family", "side", "row"), [("internvl", 448, "<IMG_CONTEXT>"), ("nemotron", 512, "<image>")]
)
def test_an_image_is_cut_row_by_row_and_then_shown_whole(family, side, row, size, request):
    adapter, image = request.getfixturevalue(family), picture(*size)
    columns, rows = GRIDS[size][side]
    canvas = np.asarray(image.resize((columns * side, rows * side)))
    wanted = [tile for line in np.vsplit(canvas, rows) for tile in np.hsplit(line, columns)]
    if len(wanted) > 1:
        wanted.append(np.asarray(image.resize((side, side))))

    item = adapter.process_image(image, {}, low_detail=False)
    assert adapter.expand(item.layout) == f"<img>{row * 256 * len(wanted)}</img>"
    tiles = np.concatenate(item.tiles).transpose(0, 2, 3, 1)
    np.testing.assert_allclose(tiles.astype(np.int16), np.int16(wanted), atol=2)


def test_nemotron_takes_two_frames_a_second_each_as_one_labelled_tile(nemotron):
    info = VideoInfo(10, 30, 640, 480)
    plan = nemotron.plan_frames(info, {}, None, None, 98304)
    numbers = [round(time * 30) for time in plan.times]
    assert (len(numbers), numbers[:4], numbers[-2:]) == (20, [0, 15, 31, 47], [283, 299])

    frame = plan.transform(np.asarray(picture(640, 480)))
    item = nemotron.process_video(SampledClip(info, [frame] * 20, plan.times))
    assert [tile.shape for tile in item.tiles] == [(1, 3, 512, 512)] * 20
    lines, tile = nemotron.expand(item.layout).split("\n"), f"<img>{'<image>' * 256}</img>"
    assert lines[3] == f"Frame 3 sampled at 1.02 seconds: {tile}"
    assert lines[-2] == f"Frame 20 sampled at 9.87 seconds: {tile}"


def test_nemotron_takes_at_most_128_frames(nemotron):
    plan = nemotron.plan_frames(VideoInfo(600, 30, 1920, 1080), {}, None, None, 98304)
    assert len(plan.times) == 128
