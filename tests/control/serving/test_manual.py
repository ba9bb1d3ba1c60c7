"""Commands and examples that a newcomer runs first, on real weights."""

import json
import re
import subprocess
import sys
from pathlib import Path

from dynamo_mm.cli.check import says
from tests.support.report import holds, report_pdf
from tests.support.server import PROGRAM


def test_a_folder_is_converted_searched_and_cited(tmp_path):
    manual = (Path(__file__).parents[3] / "docs/search.md").read_text(encoding="utf-8")
    (command,) = re.findall(r"^dynamo-mm (convert .*)", manual, re.MULTILINE)
    (example,) = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers/town.pdf").write_bytes(report_pdf())
    subprocess.check_call([PROGRAM, *command.split()], cwd=tmp_path)
    said = subprocess.check_output([sys.executable, "-c", example], cwd=tmp_path, text=True)
    answer, box = said.split("papers/town.pdf, page 2, box ")
    assert says("noon", answer) and holds(json.loads(box), 100, 664)


def test_only_a_whole_word_is_the_right_answer():
    assert says("red", " Red.") and says("red", "A red-and-white disc")
    assert not any(says("red", text) for text in ("It is colored.", "Reduced", "a hundred"))


def test_check_passes_a_working_model_and_fails_one_that_talks_nonsense(checkpoint):
    passed = subprocess.check_output([PROGRAM, "check"], text=True)
    assert "aggregated, a stream: ok" in passed and "P/D, the hand-off: ok" in passed
    command = [PROGRAM, "check", "--model", checkpoint("smolvlm")]
    failed = subprocess.run(command, capture_output=True, text=True)
    assert failed.returncode == 1 and "P/D, an answer: FAILED" in failed.stdout
