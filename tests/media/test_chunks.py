"""Chunks lose nothing, stay within their size, and say where they are from."""

from hypothesis import given, settings
from hypothesis import strategies as st

from dynamo_mm.media.documents.blocks import Block
from dynamo_mm.media.documents.chunks import to_chunks

BOX = (0.1, 0.2, 0.3, 0.4)


def block(kind, text="", page=1, **more):
    return Block(kind, page, BOX, "text", text, **more)


def test_a_chunk_has_its_headings_and_places_and_no_running_header():
    pages = [
        [block("heading", "A", level=1), block("heading", "B", level=2), block("paragraph", "x")],
        [
            block("page_header", "Report", 2),
            block("paragraph", "y", 2),
            block("heading", "Empty", 2, level=2),
            block("heading", "C", 2, level=1),
            block("figure", "", 2),
            block("caption", "z", 2),
        ],
    ]
    first, *others = to_chunks(pages, 100)
    places = [{"page": page, "box": list(BOX)} for page in (1, 2)]
    assert first == {"text": "x\n\ny", "headings": ["A", "B"], "pages": [1, 2], "places": places}
    assert [(each["headings"], each["text"]) for each in others] == [
        (["A", "Empty"], "## Empty"),
        (["C"], "z"),
    ]


def test_a_long_table_repeats_its_head_and_prose_is_cut_between_sentences():
    rows = (("Name", "Size"), *((f"row {n}", str(n)) for n in range(40)))
    tables = [each["text"].split("\n") for each in to_chunks([[block("table", rows=rows)]], 100)]
    assert all(each[0] == "| Name | Size |" and len("\n".join(each)) <= 100 for each in tables)
    assert [row for each in tables for row in each[2:]] == [f"| {a} | {b} |" for a, b in rows[1:]]
    prose = to_chunks([[block("paragraph", "A sentence of some length. " * 20)]], 100)
    assert len(prose) == 7 and all(each["text"].endswith("length.") for each in prose)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.builds(
            lambda kind, text, times: block(kind, text * times),
            st.sampled_from(["paragraph", "list_item", "code", "markdown"]),
            st.text("ab東 .\n*", max_size=30),
            st.integers(1, 20),
        ),
        max_size=8,
    )
)
def test_no_letter_is_lost_and_no_chunk_is_too_long(blocks):
    def letters(texts):
        return list(filter(str.isalpha, "".join(texts)))

    texts = [each["text"] for each in to_chunks([blocks], 100)]
    assert letters(texts) == letters(each.text for each in blocks)
    assert all(0 < len(text) <= 100 for text in texts)
