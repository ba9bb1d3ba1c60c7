import pytest

from dynamo_mm.serving.documents.loops import loop_start

BOX = "<loc_10><loc_20><loc_30><loc_40>"
START = "The page begins.\n"


@pytest.mark.parametrize(
    ("unit", "real", "endless"),
    [
        ("<fcel>0.00<fcel>n/a<ecel><nl>", 120, 160),
        ("| 0.00 | a rather long cell, " + "x" * 120 + " |\n", 100, 160),
        ("<tr><td>-</td><td>-</td></tr>", 120, 160),
        ("<tr><td>-</td></tr>\n", 60, 160),
        ("____________\n\n", 60, 160),
        (". ", 200, 1100),
        ("and so on, ", 20, 200),
        (f"<text>{BOX}Again.</text>\n", 2, 5),
    ],
)
def test_what_a_page_can_hold_is_no_loop(unit, real, endless):
    text = START + unit * endless
    for end in range(len(START) + len(unit) * real - len(unit), len(START) + len(unit) * real, 3):
        assert loop_start(text[:end]) is None
    for cut in range(1, len(unit), 5):
        assert len(START) <= loop_start(text[:-cut]) <= len(START) + 2 * len(unit)


def test_equal_texts_in_other_places_are_no_loop():
    assert loop_start("".join(f"<text><loc_{n}>{BOX[8:]}Yes</text>\n" for n in range(300))) is None
