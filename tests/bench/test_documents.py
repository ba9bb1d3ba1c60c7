"""A folder in olmOCR-bench's format is converted and scored."""

import json

import pytest

from dynamo_mm.bench.page_tests import PageTest
from dynamo_mm.bench.results import Results
from dynamo_mm.cli.main import main
from tests.api.scripted import scripted_server
from tests.support.pdfs import pdf_bytes
from tests.support.typeset import HEIGHT, WIDTH, column

MARKDOWN = r"""<!-- page 1 -->

The **ferry’s** first trip
is at dawn. It costs $\frac { a } { b } \le x ^ { 2 } _ { i }$.

|  | Fare | Fare |
| --- | --- | --- |
| Route | Adult | Child |
| North | 4.50 | 2 |

The end ![](figures/7.png)
"""  # noqa: RUF001


@pytest.mark.parametrize(
    ("kind", "passing", "change"),
    [
        ("present", {"text": "ferry's first trip is"}, {"text": "ferry's last trip"}),
        ("present", {"text": "fery's frist", "max_diffs": 3}, {"max_diffs": 2}),
        ("present", {"text": "DAWN", "case_sensitive": False}, {"case_sensitive": True}),
        ("absent", {"text": "dawn", "last_n": 20}, {"first_n": 40}),
        ("absent", {"text": "7"}, {"text": "4"}),
        ("order", {"before": "dawn", "after": "end"}, {"after": "first"}),
        ("table", {"cell": "4.50", "up": "Adult", "right": "2"}, {"right": "North"}),
        ("table", {"cell": "2", "top_heading": "Fare"}, {"top_heading": "Route"}),
        ("table", {"cell": "2", "left_heading": "North"}, {"cell": "4"}),
        ("math", {"math": r"\frac{a}{b}\leq x_i^2"}, {"math": r"\frac{a}{b}\leq x_2^i"}),
        ("baseline", {}, {"max_length": 10}),
    ],
)
def test_each_type_of_test_can_pass_and_fail(kind, passing, change):
    assert PageTest(pdf="a", type=kind, **passing).passes(MARKDOWN)
    assert not PageTest(pdf="a", type=kind, **passing | change).passes(MARKDOWN)


def test_a_folder_is_scored_and_a_bad_test_is_named(checkpoint, tmp_path, capsys):
    (tmp_path / "pdfs").mkdir()
    for name in ("a", "b"):
        content = pdf_bytes(column(72, 100, name), column(72, 200, "Next"), size=(WIDTH, HEIGHT))
        (tmp_path / f"pdfs/{name}.pdf").write_bytes(content)
    tests = [{"pdf": f"{name}.pdf", "type": "present", "text": "a tells how"} for name in "aab"]
    (lines := tmp_path / "tests.jsonl").write_text("\n".join(map(json.dumps, tests)))
    with scripted_server(checkpoint("lighton_ocr")) as server:
        words = ["bench", "documents", "--documents", tmp_path, "--url", server.client.url]
        words = list(map(str, [*words, "--repeats", 1, "--output", tmp_path / "out.json"]))
        assert main(words) == 0
        figures = Results.load(tmp_path / "out.json").trials[-1].figures
        lines.write_text('{"pdf": "a.pdf", "type": "order", "before": "a"}')
        assert main(words) == 1
    assert figures["pages"] == 4 and figures["tests_right_percent"] == pytest.approx(200 / 3)
    said = capsys.readouterr()
    assert (
        "2 of 3 tests are right" in said.out
        and "line 1: " in said.err
        and "needs after" in said.err
    )
