"""Commands and examples that a newcomer runs first, on real weights."""

import re
import subprocess
import sys
from pathlib import Path

from dynamo_mm.cli.check import says
from tests.support.pdfs import pdf_bytes
from tests.support.server import PROGRAM

PAGES = {
    "Parking": "Visitors may park behind the town hall for two hours.",
    "Library hours": "On Saturdays the library closes at noon.",
}


def page(title, text):
    def paint(canvas):
        canvas.setFont("Helvetica-Bold", 18)
        canvas.drawString(30, 100, title)
        canvas.setFont("Helvetica", 12)
        canvas.drawString(30, 70, text)

    return paint


def test_a_folder_is_converted_embedded_and_asked(tmp_path):
    manual = (Path(__file__).parents[3] / "docs/search.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    (tmp_path / "papers").mkdir()
    content = pdf_bytes(*(page(*each) for each in PAGES.items()), size=(600, 150))
    (tmp_path / "papers/town.pdf").write_bytes(content)
    said = subprocess.check_output([sys.executable, "-c", example], cwd=tmp_path, text=True)
    assert says("noon", said)
    markdown = (tmp_path / "markdown/town.md").read_text()
    assert all(text in markdown for text in PAGES.values())


def test_only_a_whole_word_is_the_right_answer():
    assert says("red", " Red.") and says("red", "A red-and-white disc")
    assert not any(says("red", text) for text in ("It is colored.", "Reduced", "a hundred"))


def test_check_passes_a_working_model_and_fails_one_that_talks_nonsense(checkpoint):
    passed = subprocess.check_output([PROGRAM, "check"], text=True)
    assert "aggregated, a stream: ok" in passed and "P/D, the hand-off: ok" in passed
    command = [PROGRAM, "check", "--model", checkpoint("smolvlm")]
    failed = subprocess.run(command, capture_output=True, text=True)
    assert failed.returncode == 1 and "P/D, an answer: FAILED" in failed.stdout
