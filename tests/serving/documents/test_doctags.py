"""What the model reads is what the Markdown shows, by the word of a real renderer."""

from xml.etree import ElementTree

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from dynamo_mm.media.documents import markdown
from dynamo_mm.serving.documents.doctags import to_blocks

BOX = "<loc_1><loc_2><loc_30><loc_40>"
RENDERER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
PIECES = [*"<>&|*_`~\\[]()#+-=!.:/@;1ab  ", "<text>", "</text>", "</code>", "<nl>", "&amp;", "<b>"]
texts = st.lists(st.sampled_from(PIECES), min_size=1, max_size=9).map("".join).filter(str.strip)


def to_markdown(tags):
    return markdown.to_markdown(to_blocks(tags, 1))


def tag(name, text):
    return f"<{name}>{BOX}{text}</{name}>\n"


def items(name, *texts):
    return f"<{name}>{''.join(tag('list_item', text) for text in texts)}</{name}>"


def shown(tags):
    page = ElementTree.fromstring(f"<r>{RENDERER.render(to_markdown(tags))}</r>")
    return [(each.tag, each.text.strip()) for each in page.iter() if (each.text or "").strip()]


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(texts)
@example("For all i<n the sum is bounded.")
@example("List<String> of <jane@example.com>")
@example("<0.001")
@example('<a href="x<y"> and i<n or j>0')
@example("<title>Hi</title> and <loc_5>")
@example("__init__ costs $5 <b> or $6")
@example("1986. A good year")
def test_any_text_is_shown_as_it_is_in_every_element(text):
    plain, cell = " ".join(text.split()), text.replace("<nl>", "<nl>x")
    table = f"<ched>A<ched>B<nl><fcel>{cell}<fcel>2<nl>{tag('caption', text)}"
    tags = [tag("title", text), tag("text", text), items("unordered_list", f"· {text}")]
    assert shown("".join([*tags, tag("otsl", table), tag("code", f"<_C_>{text}")])) == [
        *((name, plain) for name in ("h1", "p", "li", "p")),
        *(("th", "A"), ("th", "B"), ("td", " ".join(cell.split())), ("td", "2")),
        ("code", text.strip()),
    ]


@pytest.mark.parametrize(
    "text",
    ["For all i<n the sum is bounded.", "R&D <2% of max_len, 2 * 3 > 5", r"So $x_1 + y_{\max}$."],
)
def test_what_is_no_markup_is_not_escaped(text):
    assert to_markdown(tag("text", text)) == text


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        (items("unordered_list", "· a", "•b", "- c", "-5"), "- a\n- b\n- c\n- -5"),
        (items("ordered_list", "3. a", "4. b", "9. c", "(d) e"), "3. a\n4. b\n- 9\\. c\n- (d) e"),
        (
            f"<ordered_list><list_item>{BOX}a{items('unordered_list', 'b')}</list_item>"
            f"{tag('list_item', 'c')}</ordered_list>",
            "1. a\n   - b\n2. c",
        ),
        (tag("inline", "<text>Set</text><code>a_b</code><formula>c</formula>"), "Set `a_b` $c$"),
        (items("unordered_list", "➢ a", "· · b", "\uf0d8c"), "- a\n- b\n- c"),
        (tag("reference", "[1] i<n <b> c"), "[1] i<n \\<b> c"),
        (tag("document_index", "<fcel>A<fcel>1<nl>"), "| A | 1 |\n| --- | --- |"),
        (tag("formula", "a_1<b & c>d"), "$$a_1<b & c>d$$"),
        (tag("code", "<_Python_>if a<b:\n    c"), "```python\nif a<b:\n    c\n```"),
        (
            tag("otsl", "<ched>A<lcel><nl><fcel>1.50<ecel><nl><ucel><fcel><nl>"),
            "| A | A |\n| --- | --- |\n| 1.50 |  |\n| 1.50 |  |",
        ),
        (tag("picture", f"<logo>{tag('caption', 'a')}"), "a\n\n<!-- image -->"),
        (tag("page_header", "Alone") + tag("page_footer", "7"), "Alone"),
        (tag("page_footer", "Draft") + tag("checkbox_selected", "a"), "- [x] a"),
        (tag("key_value_region", tag("key_0", "a<link_1>") + tag("value_1", "b")), "a\n\nb"),
        (f"<text>{BOX}Never closed\n<text>{BOX}Cut</te", "Never closed\n\nCut"),
    ],
)
def test_elements(tags, expected):
    assert to_markdown(f"<doctag>{tags}</doctag>" if tags.endswith(">") else tags) == expected


def test_each_block_has_its_kind_and_its_box():
    table = f"<otsl><loc_50><loc_100><loc_500><loc_250><ched>A<nl>{tag('caption', 'a')}</otsl>"
    blocks = to_blocks(table + "<section_header_level_1>b</section_header_level_1>", 3)
    assert [(each.kind, each.page, each.box) for each in blocks] == [
        ("caption", 3, (0.002, 0.004, 0.06, 0.08)),
        ("table", 3, (0.1, 0.2, 1, 0.5)),
        ("heading", 3, None),
    ]
    assert to_blocks("<doctag></doctag>", 1) == []
    with pytest.raises(ValueError, match="no tags"):
        to_blocks("Some words", 1)
