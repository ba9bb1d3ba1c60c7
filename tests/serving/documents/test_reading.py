"""A model gets only what needs one, and the text layer stands in where it fails."""

import asyncio
import io

import pytest
from PIL import Image, ImageOps

from dynamo_mm.errors import RequestError
from dynamo_mm.media.documents.blocks import Block
from dynamo_mm.media.documents.survey import survey
from dynamo_mm.serving.documents.model import PageModel
from dynamo_mm.serving.documents.reading import _agrees, read_page
from dynamo_mm.serving.documents.recipes import choose_recipe
from tests.support.typeset import HEIGHT, WIDTH, column, document, matrix, page, photo, prose, text

BODY, BOX = column(72, 100, "Body"), "<loc_0><loc_0><loc_500><loc_500>"
LOOP = f"<text>{BOX}again</text>\n" * 50
WITH_FORMULA = page(BODY, matrix(200, 260), text(400, 260, "(4)"))


def read(paint, answer, ocr="auto"):
    """With what the model was asked."""
    asked = []

    async def write(picture, prompt, options):
        asked.append((Image.open(io.BytesIO(picture)), prompt, options))
        if isinstance(answer, Exception):
            raise answer
        yield answer, False

    async def draw(work):
        return work(lambda: None)

    pdf = document(paint)
    (found,) = survey(pdf, [0], ocr, lambda: None)
    model = PageModel(choose_recipe("", "doctags", None), 2048, None, 8192, write)
    return asyncio.run(read_page(pdf, found, model if found.needs_model else None, draw)), asked


def scan(turn=0):
    picture = document(BODY).draw(0, (2 * WIDTH, 2 * HEIGHT), lambda: None)
    return photo(0, 0, WIDTH, HEIGHT, picture.rotate(turn))


def how(result):
    return [(each.kind, each.read_by) for each in result.blocks]


def test_prose_needs_no_model_unless_that_is_asked_for():
    result, asked = read(BODY, "")
    assert how(result) == [("paragraph", "text")] and not (asked or result.note or result.fault)
    result, asked = read(BODY, f"<text>{BOX}Read</text>", "always")
    assert how(result) == [("paragraph", "model")]
    assert asked[0][0].size == (3 * 512, 4 * 512)
    assert asked[0][2]["prediction"]["content"] == prose("Body")


def test_a_formula_goes_to_the_model_as_one_tile_and_keeps_its_place_and_number():
    result, asked = read(WITH_FORMULA, rf"<formula>{BOX}y = \binom{{a}}{{b}} + 2</formula>")
    ((picture, prompt, options),) = asked
    assert "formula" in prompt and options["mm_processor_kwargs"] == {"size": {"longest_edge": 512}}
    left, top, right, bottom = ImageOps.invert(picture).getbbox()
    assert 100 < right - left < picture.width < 200 and 40 < bottom - top < picture.height < 120
    assert how(result) == [("paragraph", "text"), ("formula", "model")]
    assert result.blocks[1].text == r"y = \binom{a}{b} + 2 \tag{4}"
    assert result.blocks[1].box[0] == pytest.approx(200 / WIDTH, abs=0.01)


@pytest.mark.parametrize(
    ("answer", "ocr", "why"),
    [
        (LOOP, "auto", "repeating"),
        ("Some words", "auto", "could not be read"),
        (f"<formula>{BOX}E = m c</formula>", "auto", "far from"),
        (RequestError("Too long."), "auto", "Too long."),
        ("", "never", "OCR is off"),
    ],
)
def test_a_region_that_is_not_read_falls_back_and_says_why(answer, ocr, why):
    result, _ = read(WITH_FORMULA, answer, ocr)
    assert how(result) == [("paragraph", "text"), ("formula", "fallback")]
    assert why in result.note and not result.fault and "a b" in result.blocks[1].text


@pytest.mark.parametrize(
    ("own", "read", "agrees"),
    [
        ({"text": "Паром уходит на рассвете"}, {"text": "Паром уходит на рассвете."}, True),
        ({"text": "Паром уходит на рассвете"}, {"text": "The ferry leaves at dawn"}, False),
        ({"rows": (("North island 4.50 12",),)}, {"rows": (("North island", "4.50", "12"),)}, True),
        (
            {"rows": (("North island 4.50 12",),)},
            {"rows": (("North island", "4.05", "12"),)},
            False,
        ),
    ],
)
def test_an_answer_must_keep_the_letters_and_numbers_that_the_layer_has(own, read, agrees):
    own, read = (Block("table", 1, None, "text", **each) for each in (own, read))
    assert _agrees(own, [read]) == agrees


def test_a_paragraph_that_the_model_adds_to_is_refused():
    own = Block("paragraph", 1, None, "text", "The fare is \ufffd a head")
    read = Block("paragraph", 1, None, "model", "The fare is € a head")
    assert _agrees(own, [read]) and not _agrees(own, [read, read])


def test_a_brace_that_the_model_forgot_to_open_is_opened():
    result, _ = read(WITH_FORMULA, f"<formula>{BOX}{{ y }} & = }} & {{ a b + 2 }}</formula>")
    assert result.blocks[1].text.startswith("{ y } & { = } & { a b")


def test_a_server_that_is_away_is_no_reason_to_fall_back():
    with pytest.raises(RequestError, match="Away"):
        read(WITH_FORMULA, RequestError("Away.", 503))


@pytest.mark.parametrize("ocr", ["auto", "never"])
def test_a_scan_falls_back_to_its_hidden_layer_but_a_stamp_is_none(ocr):
    result, _ = read(page(scan(), column(72, 100, "Hidden", mode=3)), LOOP, ocr)
    assert [(each.text, each.read_by) for each in result.blocks] == [(prose("Hidden"), "fallback")]
    assert result.note and not result.fault
    result, _ = read(page(scan(), text(72, 400, "Received on Monday")), LOOP, ocr)
    assert result.fault and not result.note


def test_the_box_of_a_scan_that_was_turned_is_where_a_viewer_shows_it():
    result, asked = read(scan(180), "<text><loc_50><loc_50><loc_250><loc_100>Read</text>")
    assert ImageOps.invert(asked[0][0]).getbbox()[3] < asked[0][0].height / 4
    assert result.blocks[0].box == pytest.approx((0.5, 0.8, 0.9, 0.9))
