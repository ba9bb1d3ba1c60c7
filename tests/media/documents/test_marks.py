"""Blank pages give nothing, and turned ones reach the model upright."""

import numpy as np
import pypdfium2
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from dynamo_mm import Client
from dynamo_mm.client.convert.inputs import open_input
from dynamo_mm.media.documents.letters import CJK_SHEET
from dynamo_mm.media.documents.marks import find_marks
from dynamo_mm.media.documents.page_pictures import page_of
from tests.api.scripted import scripted_server
from tests.support.media import picture
from tests.support.pdfs import block, pdf_bytes

PROSE = "The ferry leaves the harbour at dawn,\nand is back before the shops have opened."


def writing(text, grey=0, font="Times-Roman", turn=0):
    def paint(canvas):
        canvas.translate(306, 396)
        canvas.rotate(turn)
        canvas.setFillGray(grey)
        canvas.setFont(font, 12)
        for number, line in enumerate(text.splitlines()):
            canvas.drawString(-150, -18 * number, line)

    return pdf_bytes(paint, size=(612, 792))


def page(text="", **style):
    with pypdfium2.PdfDocument(writing(text, **style)) as document:
        return document[0].render(2.5).to_pil().convert("RGB")


def scanned(image, grain=6):
    noise = np.random.default_rng(0).normal(0, grain, (image.height, image.width, 1))
    return Image.fromarray((np.asarray(image) * (0.93, 0.9, 0.8) + noise).clip(0, 255).astype("B"))


def worn():
    """With a dark edge, a fold, punched holes and dust."""
    draw = ImageDraw.Draw(image := page())
    draw.polygon([(0, 0), (60, 0), (30, 1980), (0, 1980)], "black")
    draw.line((0, 660, 1530, 666), "silver", 2)
    for y in (500, 1400):
        draw.circle((110, y), 22, "black")
    for x, y in np.random.default_rng(0).integers(0, 1500, (99, 2)).tolist():
        draw.circle((x, y), 2, "black")
    return image


def with_picture():
    (image := page()).paste(picture(400, 300), (500, 600))
    return image


PAGES = {
    "white": (page, True),
    "grainy": (lambda: scanned(page(), 15), True),
    "worn": (lambda: scanned(worn()), True),
    "showing through": (
        lambda: ImageOps.mirror(page(PROSE, grey=0.85)).filter(ImageFilter.GaussianBlur(1)),
        True,
    ),
    "a faint word": (lambda: page("Appendix", grey=0.9), False),
    "a scanned word": (lambda: scanned(page("Notes", grey=0.6)), False),
    "a digit": (lambda: page("7", font="Helvetica"), False),
    "bars": (lambda: page("III", font="Helvetica"), False),
    "small print": (lambda: page("see over").resize((430, 556)), False),
    "coarse print": (lambda: page(PROSE).resize((430, 556)), False),
    "a lid around it": (lambda: scanned(ImageOps.expand(page(), 60, "black")), True),
    "a picture": (with_picture, False),
}


@pytest.mark.parametrize("name", PAGES)
def test_only_a_page_without_content_is_blank(name):
    make, is_blank = PAGES[name]
    marks = find_marks(make())
    assert marks.is_blank == is_blank and (is_blank or not marks.turn)


@pytest.mark.parametrize(
    ("text", "font"), [(PROSE, "Times-Roman"), ("TOTAL DUE 1,986.00\nTHANK YOU", "Courier")]
)
def test_a_scan_is_turned_upright(text, font):
    upright, turns = (
        scanned(page(text, font=font).rotate(1, 3, fillcolor="white")),
        [0, 90, 180, 270],
    )
    assert [find_marks(upright.rotate(-turn, expand=True)).turn for turn in turns] == turns


def test_chinese_is_turned_upright():
    sheet = ImageOps.invert(Image.open(CJK_SHEET).convert("RGB")).crop((0, 0, 1120, 240))
    upright = scanned(ImageOps.expand(sheet.resize((900, 210)), 200, "white").rotate(1, 3))
    turns = [0, 90, 180, 270]
    assert [find_marks(upright.rotate(-turn, expand=True)).turn for turn in turns] == turns


def test_visible_text_is_never_blank_and_a_stamp_does_not_turn_a_scan(tmp_path):
    def stamped(canvas):
        canvas.drawInlineImage(picture(), 0, 0, 400, 600)
        canvas.rotate(90)
        canvas.drawString(100, -20, "Downloaded on Monday")

    (tmp_path / "a.pdf").write_bytes(writing("I", font="Helvetica"))
    assert page_of(open_input(tmp_path / "a.pdf"), 0, 1584, None, lambda: None)
    (tmp_path / "b.pdf").write_bytes(pdf_bytes(stamped, size=(400, 600)))
    assert open_input(tmp_path / "b.pdf").turn(0, lambda: None) == 0


@pytest.mark.parametrize("name", ["a.png", "a.tiff", "a.pdf"])
def test_the_model_gets_the_upright_page(tmp_path, name):
    upright = page(PROSE)
    upright.rotate(90, expand=True).save(tmp_path / name)
    sent = page_of(open_input(tmp_path / name), 0, upright.height, None, lambda: None).image
    assert np.abs(np.asarray(sent, int) - upright).mean() < 0.1


@pytest.mark.parametrize("turn", [0, 90, 180])
def test_a_text_layer_turns_a_page_whose_letters_are_not_known(tmp_path, turn):
    def sent(turn):
        (tmp_path / "a.pdf").write_bytes(writing("☎✈✂✍☛✎", font="ZapfDingbats", turn=turn))
        drawn = page_of(open_input(tmp_path / "a.pdf"), 0, 1584, None, lambda: None)
        ink = ImageOps.invert(drawn.image)
        return ink.getbbox()[0] - ink.width / 2, ink.getbbox()[2] - ink.width / 2

    assert sent(turn)[0] == pytest.approx(-300, abs=4) and sent(turn)[1] < 0


def test_the_model_is_not_asked_about_a_blank_page(checkpoint, tmp_path):
    (tmp_path / "a.pdf").write_bytes(pdf_bytes(lambda _: None, block()))
    with scripted_server(checkpoint("lighton_ocr")) as server, Client(server.client.url) as client:
        done = client.convert(tmp_path / "a.pdf", tmp_path / "a.md")
    assert done.files[0].read_text() == "<!-- page 1 -->\n\n<!-- page 2 -->\n\nok\n\n"
    assert not done.failures and len(server.backend.generations) == 1
