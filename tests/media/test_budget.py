"""`--image-budget`, for every family's adapter and through the frontend's caches."""

import io
import sys

import pytest
from PIL import Image, ImageDraw

from dynamo_mm.config.deployment import DEFAULT_MODEL
from dynamo_mm.models.download import fetch_model
from dynamo_mm.models.registry import FAMILIES, open_model
from tests.media.harness import part
from tests.models.driver import picture
from tests.support.media import image_bytes

SIZED = [name for name, family in FAMILIES.items() if "image" in family.modalities]
SIZED.remove("llava")  # it has one tile whatever the picture
SIZED.remove("gemma3")  # likewise, unless a request asks for crops


def png(width, height):
    file = io.BytesIO()
    picture(width, height).save(file, "PNG")
    return file.getvalue()


def rows(item):
    return sum(tile.rows for tile in item.tiles)


@pytest.fixture(scope="module")
def smolvlm():
    model = open_model(fetch_model(DEFAULT_MODEL), settings_only=True)
    return model.load_adapter(model.load_tokenizer())


@pytest.mark.parametrize(
    ("size", "on_cpu", "on_gpu"),
    [
        ((1, 1), 1, 1),
        ((600, 400), 1, 1),
        ((480, 640), 1, 1),
        ((800, 600), 5, 5),
        ((1500, 100), 4, 4),  # few pixels, but one tile would lose two thirds of them
        ((1275, 1650), 5, 10),
        ((4000, 3000), 5, 13),
    ],
    ids=str,
)
def test_the_default_models_tiles(size, on_cpu, on_gpu, smolvlm):
    for budget, tiles in ((2**20, on_cpu), (sys.maxsize, on_gpu)):
        options = smolvlm.budget_options(size, budget)
        assert len(smolvlm.process_image(picture(*size), options, low_detail=False).tiles) == tiles


@pytest.mark.parametrize("family", SIZED)
def test_a_budget_saves_rows_and_never_adds_any(family, start, tiny, monkeypatch):
    if family == "nemotron_h_omni":  # the tiny one's limit is the least that can be asked for
        monkeypatch.setattr(tiny(family)[1]._images, "max_num_patches", 1024)
    plain, tight, loose = (start(family, image_budget=n) for n in ("off", 1, 2**40))
    saved = 0
    for size in ((20, 20), (60, 40), (40, 300), (500, 500), (640, 480)):
        image = png(*size)
        full = plain.item(image)
        assert rows(tight.item(image)) <= rows(loose.item(image)) <= rows(full)
        assert tight.identifier(part(image, detail="high")) == full.identifier
        saved += rows(full) - rows(tight.item(image))
    assert saved


@pytest.mark.parametrize("family", ["smolvlm", "internvl", "NemotronH_Nano_VL_V2"])
def test_a_small_picture_is_not_enlarged_into_tiles(family, start):
    client, image = start(family, image_budget="auto"), png(32, 11)
    assert len(client.item(image).tiles) == 1 < len(client.item(part(image, detail="high")).tiles)


def test_a_gpu_gets_more_of_a_large_picture_than_a_cpu(start, smolvlm):
    on_gpu, image = [False], png(2048, 1536)
    client = start(adapter=smolvlm, towers_on_gpu=lambda: on_gpu[0], image_budget="auto")
    assert len(client.item(image).tiles) == 5
    on_gpu[0] = True
    assert len(client.item(image).tiles) == 13


@pytest.mark.parametrize("size", [(600, 400), (850, 1100), (2480, 3508)], ids=str)
@pytest.mark.parametrize(("paper", "ink"), [("white", "black"), ("#202020", "#d0d0d0")])
def test_print_keeps_the_full_tiling(size, paper, ink, start, smolvlm):
    page = Image.new("RGB", size, paper)
    text = "Goods remain the property of the seller until they are paid for.\n" * 12
    ImageDraw.Draw(page).text((20, 20), text, ink, font_size=size[0] // 50)
    client, image = start(adapter=smolvlm, image_budget="auto"), image_bytes(page, "JPEG")
    assert client.identifier(image) == client.identifier(part(image, detail="high"))


def test_options_of_the_request_or_the_server_replace_the_budget(start):
    image, options = png(24, 16), {"do_image_splitting": True}
    full, budgeted = start().identifier(image), start(image_budget="auto")
    assert budgeted.identifier(image, mm_processor_kwargs=options) == full
    assert start(image_budget="auto", mm_processor_kwargs=options).identifier(image) == full
    assert budgeted.identifier(image, mm_processor_kwargs={"fps": 1}) != full


def test_a_uuid_gives_the_tiling_of_the_detail_that_is_asked(start):
    client, image = start(image_budget="auto"), png(24, 16)
    small = client.identifier(part(image, uuid="a"))
    full = client.identifier(part(None, uuid="a", detail="high"))
    assert full == start().identifier(part(image, detail="high"))
    assert client.identifier(part(None, uuid="a")) == small != full
    assert client.identifier(part(None, uuid="a", detail="original")) == full


def test_without_a_budget_auto_and_high_are_one_entry(client):
    full = client.identifier(part(png(24, 16), uuid="a"))
    assert client.identifier(part(None, uuid="a", detail="high")) == full
