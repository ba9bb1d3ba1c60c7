"""Office files, books and web pages become blocks, and nothing that they link to is read."""

import base64
import io
import socket
import zipfile

import pytest

from dynamo_mm.errors import RequestError
from dynamo_mm.media.blob import Blob
from dynamo_mm.media.documents import office
from dynamo_mm.media.documents.markdown import to_markdown
from dynamo_mm.media.signatures import is_office
from tests.support.media import image_bytes
from tests.support.office import epub, slides, word_file, workbook, zipped


def read(content):
    blob = Blob(content, len(content), b"")
    assert is_office(blob)
    return office.read_office(blob).pages


def texts(content):
    return list(map(to_markdown, read(content)))


def members(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_a_word_file_keeps_its_structure_and_its_text_stays_text():
    (page,) = read(word_file())
    assert to_markdown(page).split("\n\n") == [
        "# Results",
        r"Turnover rose. It was **not** \<b>\*small\*",
        "1. First\n2. Second",
        "| Year | Year |\n| --- | --- |\n| 2024 | a\\|b |",
        "<!-- image -->",
    ]
    assert page[1].text == "Turnover rose. It was not <b>*small*"
    assert page[-1].image == image_bytes()


def test_slides_sheets_and_chapters_are_pages():
    assert texts(slides("One", "", "Three")) == ["## One\n\nSmile.", "", "## Three"]
    assert texts(workbook()) == [
        "## Sheet\n\n| Day | Share |\n| --- | --- |\n| 2024-02-29 | 25% |",
        "## 東京\n\n| only |\n| --- |",
    ]
    chapters = "<p>One&nbsp;</p>", "<p>Not<br>XML<p>at all", '<p id="x">Three</p>'
    assert texts(epub(*chapters)) == ["One", "Not XML\n\nat all", "Three"]


@pytest.mark.parametrize(
    ("encoding", "head"),
    [
        ("utf-8", ""),
        ("utf-8-sig", ""),
        ("utf-16", ""),
        ("cp1252", ""),
        ("gbk", "<meta charset=gbk>"),
    ],
)
def test_a_web_page_is_read_in_any_encoding(encoding, head):
    page = (
        f"<!-- saved -->\n<!DOCTYPE html>{head}<title>T</title><script>if (a<b) x()</script>"
        "<nav>Menu</nav><main><h2>Café “A”</h2></main><p hidden>No<ol type=a><li>x<ul><li>y</ul>"
        "</ol><p><a href='https://a.example/x (1)'>[go]</a> <a href='javascript:x()'>stay</a>"
    )
    assert texts(page.encode(encoding)) == [
        "## Café “A”\n\n- a. x\n  - y\n\n[\\[go\\]](https://a.example/x%20%281%29) stay"
    ]


def test_nothing_is_fetched_and_no_file_is_read(tmp_path):
    (secret := tmp_path / "secret.png").write_text("a secret")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        inline = base64.b64encode(image_bytes()).decode()
        body = (
            f'<link rel="stylesheet" href="{url}"/><img src="{url}"/><img src="{secret.as_uri()}"/>'
            f'<img src="{secret}"/><img src="data:image/png;base64,{inline}"/><p>a &x; &y;</p>'
        )
        start = (
            f'<!DOCTYPE html [<!ENTITY x SYSTEM "{secret.as_uri()}"><!ENTITY y SYSTEM "{url}">]>'
        )
        page = f"{start}<html><body>{body}</body></html>".encode()
        for content in (page, zipped(members(epub("")) | {"0.xhtml": page})):
            (blocks,) = read(content)
            assert [each.image for each in blocks if each.image] == [image_bytes()]
            assert "a secret" not in to_markdown(blocks)
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_a_bad_file_is_refused_with_its_cause(monkeypatch):
    word = word_file()
    bomb = zipped(members(word) | {"word/document.xml": b" " * 200_000_000})
    for content, cause in (
        (word[:-100], "damaged or cut short"),
        (zipped({"a.txt": "a"}), "unpack it first"),
        (bomb, "too large"),
    ):
        with pytest.raises(RequestError, match=cause):
            read(content)
    monkeypatch.setattr(office, "_SECONDS", 0.001)
    with pytest.raises(RequestError, match="could not be read within"):
        read(word)
