"""What `convert` writes for files that need no model, and what it does about edits."""

import json
import re
from pathlib import Path
from urllib.parse import unquote

import pytest
from PIL import Image

from dynamo_mm import Client, StartupError
from dynamo_mm.cli import long_run
from dynamo_mm.cli.main import main
from dynamo_mm.client.convert import job
from tests.api.scripted import scripted_server
from tests.support.office import slides, word_file
from tests.support.pdfs import block
from tests.support.report import SENTENCES, holds, report_pdf


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(long_run, "_start", lambda *_: pytest.fail("a model was started"))
    Path("a.pdf").write_bytes(report_pdf())


def convert(*words):
    return main(["convert", *words])


def test_markdown_links_its_figures_and_has_no_running_header():
    assert convert("a.pdf", "-o", "my (1).md") == 0
    text = Path("my (1).md").read_text()
    assert all(f"# {title}\n\n{sentence}" in text for title, sentence in SENTENCES.items())
    assert "yearbook" not in text
    (link,) = re.findall(r"!\[\]\(([^ ()]+)\)", text)
    with Image.open(unquote(link)) as figure:
        assert figure.width / figure.height == pytest.approx(1.5, abs=0.05)


def test_blocks_and_chunks_have_the_places_of_their_text():
    assert convert("a.pdf", "-o", "a.json") == convert("a.pdf", "-o", "a.jsonl") == 0
    blocks = json.loads(Path("a.json").read_text())["blocks"]
    (found,) = (each for each in blocks if "noon" in each["text"])
    assert (found["kind"], found["page"], found["read_by"]) == ("paragraph", 2, "text")
    assert holds(found["box"], 100, 664) and not holds(found["box"], 100, 705)
    (figure,) = (each for each in blocks if each["kind"] == "figure")
    assert holds(figure["box"], 250, 400) and Path(figure["image"]).exists()
    chunks = list(map(json.loads, Path("a.jsonl").read_text().splitlines()))
    assert chunks[1] == {
        "file": "a.pdf",
        "text": SENTENCES["Library hours"],
        "headings": ["Library hours"],
        "pages": [2],
        "places": [{"page": 2, "box": found["box"]}],
    }


def test_an_edited_or_unknown_file_is_never_lost(capsys):
    output = Path("a.md")
    output.write_text("My own notes")
    assert convert("a.pdf", "-o", "a.md", "--pages", "1") == convert("a.pdf", "-o", "a.md") == 0
    assert [path.read_text() for path in Path().glob("*.bak*")] == ["My own notes"]
    output.write_text(edited := output.read_text().replace("noon", "one"))
    for flags in ([], ["--ocr", "never"]):
        assert convert("a.pdf", "-o", "a.md", *flags) == 0 and output.read_text() == edited
        assert "Keeping the edits in a.md" in capsys.readouterr().err
    Path("a.pdf").write_bytes(report_pdf(Waste="Nothing is collected in the winter."))
    assert convert("a.pdf", "-o", "a.md") == 0 and "winter" in output.read_text()
    assert Path("a.md.bak2").read_text() == edited and "a.md.bak2" in capsys.readouterr().err


def test_a_folder_is_converted_in_place_and_goes_on_from_there(monkeypatch):
    contents = {"a.docx": word_file(), "b.PPTX": slides("One", "Two"), "~$a.docx": b"lock"}
    for name, content in (contents | {"bad.xlsx": b"PK\3\4"}).items():
        Path(name).write_bytes(content)
    with Client("127.0.0.1:1") as client:  # no server is asked
        done = client.convert(".", ".")
        assert sorted(map(str, done.files)) == ["a.docx.md", "a.md", "b.md"] and done.pages == 7
        assert [(each.file.name, each.page) for each in done.failures] == [("bad.xlsx", None)]
        assert "![](a.docx.figures/page-1-" in Path("a.docx.md").read_text()
        next(Path("a.figures").iterdir()).unlink()
        opened, open_input = [], job.open_input
        monkeypatch.setattr(job, "open_input", lambda *how: opened.append(how) or open_input(*how))
        assert client.convert(".", ".").files == done.files
        assert sorted(path.name for path, _ in opened) == ["a.pdf", "bad.xlsx"]
        assert any(Path("a.figures").iterdir())
        with pytest.raises(StartupError, match="ocr must be one of"):
            client.convert(".", ".", ocr="yes")


def test_only_what_needs_a_model_goes_to_it_unless_told_otherwise(checkpoint, capsys):
    Path("a.pdf").write_bytes(report_pdf(block(box=(0, 0, 600, 700))))

    def read_by(*flags, status=0):
        assert convert("a.pdf", "-o", "a.json", *flags) == status
        blocks = json.loads(Path("a.json").read_text())["blocks"]
        return list({each["page"]: each["read_by"] for each in blocks}.values())

    with scripted_server(checkpoint("lighton_ocr")) as server:
        url = "--url", server.client.url
        assert read_by(*url) == ["text", "text", "text", "model"]
        assert len(server.backend.generations) == 1
        assert read_by(*url, "--ocr", "always") == ["model"] * 4
        server.backend.say("a row\n" * 400)
        assert read_by(*url, "--ocr", "always", "--pages", "2") == ["fallback"]
    assert "a.pdf, page 2 has its text layer" in capsys.readouterr().err
    assert read_by("--ocr", "never", status=1)[:3] == ["text"] * 3
    assert "a.pdf, page 4: The page needs a model" in capsys.readouterr().err
