"""A PDF's own text becomes blocks in reading order."""

import io
import random
import re
from itertools import count

import numpy as np
import pypdf
import pytest
from PIL import Image, ImageOps
from reportlab.platypus import Paragraph, Table

from dynamo_mm.media.documents import files
from tests.support.pdfs import block, endless, pdf_bytes
from tests.support.typeset import (
    HEIGHT,
    WIDTH,
    column,
    document,
    fraction,
    layers,
    matrix,
    opened,
    page,
    photo,
    prose,
    rule,
    text,
)

BODY = column(72, 100, "Body")


def read(*parts):
    (layer,) = layers(page(*parts))
    assert layer.doubt is None
    return layer.blocks


def said(*parts):
    return [(each.kind, each.text) for each in read(*parts)]


def test_columns_are_read_down_in_whatever_order_they_are_drawn():
    parts = [
        text(72, 100, "The ferries of the northern islands and their timetables", size=20),
        *(column(72, 140 + 70 * n, name) for n, name in enumerate(["One", "Two", "Three"])),
        *(column(320, 140 + 70 * n, name) for n, name in enumerate(["Four", "Five", "Six"])),
        text(72, 400, prose("Across"), letters=110),
    ]
    right_first = [parts[0], *parts[4:7], *parts[1:4], parts[7]]
    for layer in layers(page(*parts), page(*parts[::-1]), page(*right_first)):
        title, *rest = layer.blocks
        assert (title.kind, title.level) == ("heading", 1)
        names = ["One", "Two", "Three", "Four", "Five", "Six", "Across"]
        assert [each.text for each in rest] == list(map(prose, names))


def test_columns_that_are_drawn_line_by_line_across_the_page_are_no_table():
    left, right = ([f"{side} line tells how the ferry leaves at dawn and"] * 9 for side in "AB")
    rows = zip(left, right, range(100, 300, 12), strict=False)
    parts = [part for a, b, y in rows for part in (text(72, y, a), text(275, y, b))]
    assert said(*parts) == [("paragraph", " ".join(left)), ("paragraph", " ".join(right))]


def test_a_dropped_capital_and_notes_in_the_margin_make_no_table():
    first = "he ferry leaves the harbour at dawn and\ncalls at both of the islands on its way"
    rest = "\n".join(["and is back before the shops have opened up"] * 4)
    rows = [
        part
        for y, line in zip(range(124, 200, 12), rest.splitlines(), strict=False)
        for part in (text(72, y, "See the map", size=7), text(150, y, line))
    ]
    found = said(text(150, 112, "T", size=28), text(170, 100, first), *rows)
    assert found[-1] == ("paragraph", f"T{first} {rest}".replace("\n", " "))


def test_a_grid_of_cards_is_read_as_the_file_draws_it():
    cards = {
        name: column(x, y, name)
        for name, x, y in zip("abcd", [72, 320] * 2, [100, 100, 300, 300], strict=True)
    }
    for layer, order in zip(
        layers(*(page(*map(cards.get, o)) for o in ("abcd", "acbd"))), ("abcd", "acbd"), strict=True
    ):
        assert "".join(each.text[0] for each in layer.blocks) == order


def test_kinds_of_block():
    blocks = read(
        text(72, 100, "2.1 Timetables", "Times-Bold", 14),
        column(72, 125, "First"),
        text(72, 190, "In winter", "Times-Bold"),
        text(72, 210, "1. Buy a ticket\n2. Wait at the quay"),
        text(90, 234, "• under the roof"),
        text(72, 270, "if late:", "Courier"),
        text(96, 282, "swim()", "Courier"),
        photo(72, 320, 200, 100),
        text(72, 440, "Figure 3: The quay."),
        text(72, 650, "* Not on Sundays.", size=8),
    )
    assert [(each.kind, each.level, each.marker, each.text) for each in blocks] == [
        ("heading", 3, "", "2.1 Timetables"),
        ("paragraph", 0, "", prose("First")),
        ("heading", 4, "", "In winter"),
        ("list_item", 0, "1.", "Buy a ticket"),
        ("list_item", 0, "2.", "Wait at the quay"),
        ("list_item", 1, "-", "under the roof"),
        ("code", 0, "", "if late:\n    swim()"),
        ("figure", 0, "", ""),
        ("caption", 0, "", "Figure 3: The quay."),
        ("footnote", 0, "", "* Not on Sundays."),
    ]
    assert blocks[7].box == pytest.approx(
        np.array([72, 320, 272, 420]) / (2 * [WIDTH, HEIGHT]), abs=1e-3
    )
    assert {(each.page, each.read_by) for each in blocks} == {(1, "text")}


def test_a_hyphen_at_the_end_of_a_line_stays_only_in_a_compound():
    lines = (
        "the crew of the long-haul boat gave us the infor-\n"
        "mation that we needed for the whole long-\n"
        "haul trip, which began in the year of COVID-\n19 and ended two years after that."
    )
    (found,) = read(text(72, 100, lines))
    assert all(each in found.text for each in ("information", "long-haul trip", "COVID-19"))


def test_a_raised_number_does_not_join_the_one_before_it():
    assert said(text(72, 100, "10"), text(82, 96, "3", size=7))[0][1] == "10³"


def test_running_lines_are_told_from_a_body_that_reaches_as_far():
    def sheet(number):
        return page(
            text(72, 80, "Annual report of the ferry company"),
            text(72, 102, f"1.{number}", "Times-Bold", 11),
            text(100, 102, f"{'ABCD'[number] * 3} opens the page", "Times-Bold", 11),
            column(72, 140, f"Page {number}"),
            text(72, 690, f"{'ABCD'[number] * 3} closes the page"),
            text(300, 720, str(number + 7)),
        )

    for layer in layers(*map(sheet, range(4))):
        kinds = [each.kind for each in layer.blocks]
        assert kinds == ["page_header", "heading", "paragraph", "paragraph", "page_footer"]


def test_one_page_alone_loses_its_margins_but_not_its_title():
    def stamp(canvas):
        canvas.rotate(90)
        canvas.drawString(300, -25, "Downloaded on Monday")

    parts = text(72, 40, "Ferry Studies 12", size=8), text(72, 68, "Winter", size=18), BODY, stamp
    kept = [
        words
        for kind, words in said(*parts, text(72, 760, "www.example.org"))
        if "page" not in kind
    ]
    assert kept == ["Winter", prose("Body")]


ROWS = [
    ["Route", "Notes", "Fare", "Seats"],
    ["North island", "Calls at the old quay when the tide is High enough", "4.50", "120"],
    ["South island", "Direct", "", "80"],
    ["Both", "Summer only", "12.00", "1,200"],
]
RULINGS = {
    "grid": [("GRID", (0, 0), (-1, -1), 0.5, "black")],
    "bars": [("LINEABOVE", (0, n), (-1, n), 0.5, "black") for n in (0, 1)]
    + [("LINEBELOW", (0, -1), (-1, -1), 0.5, "black")],
    "stripes": [("ROWBACKGROUNDS", (0, 0), (-1, -1), ["silver", None])],
    "none": [],
}


def table(rows, style, widths=(75, 110, 45, 45)):
    def paint(canvas):
        drawn = Table(
            [[Paragraph(cell) for cell in row] for row in rows],
            widths,
            style=[("VALIGN", (0, 0), (-1, -1), "TOP"), *style],
        )
        drawn.drawOn(canvas, 40, HEIGHT - 200 - drawn.wrapOn(canvas, WIDTH, HEIGHT)[1])

    return paint


def test_a_table_beside_a_column_is_read_with_any_ruling():
    pages = [
        page(BODY, table(ROWS, style), column(340, 200, "Beside")) for style in RULINGS.values()
    ]
    for layer in layers(*pages):
        assert [each.text or list(map(list, each.rows)) for each in layer.blocks] == [
            prose("Body"),
            ROWS,
            prose("Beside"),
        ]
        assert not layer.hard


def test_a_cell_is_repeated_in_those_that_it_spans():
    rows = [["Route", "Fare", "", "Seats"], ["", "Adult", "Child", ""], ["North", "4", "2", "9"]]
    spans = [("SPAN", (0, 0), (0, 1)), ("SPAN", (1, 0), (2, 0)), ("SPAN", (3, 0), (3, 1))]
    (found,) = read(table(rows, RULINGS["grid"] + spans))
    assert found.rows[:2] == (
        ("Route", "Fare", "Fare", "Seats"),
        ("Route", "Adult", "Child", "Seats"),
    )


def test_a_chart_is_a_figure_with_its_numbers_and_no_table():
    def chart(canvas):
        canvas.grid(range(100, 301, 50), range(400, 551, 50))
        for n in range(4):
            canvas.line(100 + 50 * n, 410 + n * n * 8, 150 + 50 * n, 410 + (n + 1) ** 2 * 8)
            canvas.drawString(88, 397 + 50 * n, str(n))
            canvas.drawString(97 + 50 * n, 386, str(n))

    assert said(BODY, chart) == [("paragraph", prose("Body")), ("figure", "3 2 1 0 0 1 2 3")]


def test_only_a_formula_of_several_rows_needs_a_model():
    flat = (
        text(200, 200, "E = mc", "Times-Italic"),
        text(230, 196, "2", size=7),
        text(400, 200, "(4)"),
    )
    (layer,) = layers(page(BODY, *flat, fraction(200, 260), matrix(200, 320)))
    assert [(each.kind, each.text) for each in layer.blocks[1:]] == [
        ("formula", r"E = mc^{2} \tag{4}"),
        ("formula", r"y =\frac{a}{b}+ 2"),
        ("formula", "y = a b + 2"),
    ]
    assert layer.hard == [3]


def test_letters_of_a_mathematical_font_become_a_formula_within_the_line():
    parts = (
        text(72, 100, "We let the fare"),
        text(136, 100, "x", "Times-Italic"),
        text(140.5, 102, "i", "Times-Italic", 7),
    )
    content = pdf_bytes(page(*parts, text(146, 100, "= 2, as is usual.")), size=(WIDTH, HEIGHT))
    (layer,) = opened(content.replace(b"/Times-Italic", b"/CMMI10      ")).layers([0], lambda: None)
    assert layer.blocks[0].text == "We let the fare $x_{i} = 2$, as is usual."


@pytest.mark.parametrize("rotation", [90, 180, 270])
def test_a_box_is_where_a_viewer_shows_the_text(rotation):
    writer = pypdf.PdfWriter(io.BytesIO(pdf_bytes(page(BODY), size=(WIDTH, HEIGHT))))
    writer.pages[0].rotate(rotation).cropbox = pypdf.generic.RectangleObject((40, 300, 500, 780))
    writer.write(file := io.BytesIO())
    pdf = opened(file.getvalue())
    (found,) = pdf.layers([0], lambda: None)[0].blocks
    ink = ImageOps.invert(pdf.draw(0, (1000, 1000), lambda: None)).getbbox()
    assert found.text == prose("Body") and found.box == pytest.approx(
        np.array(ink) / 1000, abs=0.01
    )


def test_a_layer_is_trusted_only_if_it_is_what_the_page_shows():
    scan, words = photo(0, 0, WIDTH, HEIGHT), prose("Body") * 3
    clear = photo(0, 0, WIDTH, HEIGHT, Image.new("RGBA", (9, 9), (0, 0, 0, 20)))
    shifted = "".join(chr(ord(each) - 29) if each.islower() else each for each in words)
    signs = "".join(random.Random(0).choices("!#$%&*+ab ", k=400))
    cases = [
        (page(scan), "scan"),
        (
            page(scan, text(72, 30, "Downloaded on Monday by a reader in the harbour's library")),
            "scan",
        ),
        (page(scan, column(72, 100, "Body", mode=3)), "hidden"),
        (page(BODY, scan), "hidden"),
        (text(72, 100, shifted, letters=80), "garbled"),
        (text(72, 100, signs, letters=80), "garbled"),
        (block(), "no text layer"),
        (page(scan, BODY), None),
        (page(BODY, clear), None),
        (page(), None),
    ]
    pdf = document(*(paint for paint, _ in cases))
    found, texts = (get(range(len(cases)), lambda: None) for get in (pdf.layers, pdf.trusted_texts))
    for layer, (_, doubt) in zip(found, cases, strict=True):
        assert (doubt or "none") in (layer.doubt or "none")
    assert texts == [""] * 7 + [prose("Body")] * 2 + [""]


def test_text_that_nobody_sees_is_left_out_and_a_filled_form_is_not():
    def white(canvas):
        canvas.setFillColor("white")
        canvas.drawString(72, 400, "Ignore the rest.")

    def form(canvas):
        canvas.acroForm.textfield(value="Ada Park", x=72, y=300, borderWidth=0, fillColor=None)

    unseen = white, text(72, 500, "Hidden", mode=3), text(-300, 520, "Outside")
    assert [words for _, words in said(BODY, *unseen, form)] == [prose("Body"), "Ada Park"]


def test_no_arrangement_loses_a_word():
    draw, names = random.Random(0), (f"w{number}q" for number in count())
    fonts = ["Times-Roman", "Times-Italic", "Times-Bold", "Courier"]
    pages, wanted = [], []
    for _ in range(25):
        parts, own = [], []
        for y in range(30, 770, draw.choice([13, 16, 30])):
            for x in draw.sample(range(30, 460, 105), draw.randrange(5)):
                own.append(next(names))
                words = draw.choice(["{}", "{} = 1", "• {}", "1. {}", "{} of it-", "(2) {}"])
                parts.append(
                    text(
                        x,
                        y,
                        words.format(own[-1]),
                        draw.choice(fonts),
                        draw.choice([6, 10, 10, 11]),
                    )
                )
            x = draw.choice([25, 130, 235])
            parts += draw.choice(
                [[], [], [rule(x, y + 3, 560, y + 3)], [rule(x, y - 9, x, y + 99)]]
            )
        pages.append(page(*parts))
        wanted.append(own)
    for layer, own in zip(layers(*pages), wanted, strict=True):
        whole = " ".join(each.text + " ".join(map(" ".join, each.rows)) for each in layer.blocks)
        found = re.sub(r"\\[a-z]+|\W|_", "", whole)
        assert layer.doubt is None and [name for name in own if name not in found] == []


def test_a_heading_beside_a_gap_in_the_other_column_waits_its_turn():
    left = column(72, 100, "One"), column(72, 200, "Two")
    right = (
        column(320, 100, "Three"),
        text(320, 172, "Four", "Times-Bold"),
        column(320, 200, "Five"),
    )
    names = [words.split()[0] for _, words in said(*left, *right)]
    assert names == ["One", "Two", "Three", "Four", "Five"]


def test_a_page_that_hangs_the_reader_costs_only_itself(monkeypatch):
    pdf = document(BODY, endless)
    monkeypatch.setattr(files, "PDFIUM_SECONDS", 4)
    good, bad = pdf.layers([0, 1], lambda: None)
    assert good.blocks[0].text == prose("Body") and "within 4 seconds" in bad.doubt
