"""The plan that converts a folder of PDFs, and scores them by the tests that it holds."""

import io
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw
from pydantic import ValidationError

from dynamo_mm.bench.content import RandomContent
from dynamo_mm.bench.page_tests import PageTest
from dynamo_mm.bench.plan import LoadPlan, User, WholeQuery
from dynamo_mm.errors import StartupError

_FILES_AT_ONCE = 8


def convert_folder(folder: Path, content: RandomContent) -> LoadPlan:
    root = folder / "pdfs" if (folder / "pdfs").is_dir() else folder
    paths = {path.relative_to(root).as_posix(): path for path in sorted(root.rglob("*.pdf"))}
    tests = _read_tests(folder)
    if missing := min(tests.keys() - paths.keys(), default=None if paths else "PDF"):
        raise StartupError(f"{root} has no {missing}")

    def request(file: bytes, own: list[PageTest]) -> WholeQuery:
        fields = {"cache_salt": content.words(8)}
        return WholeQuery("convert", fields, partial(_score, own), ("document.pdf", file))

    users = [User([request(path.read_bytes(), tests[name])]) for name, path in paths.items()]
    return LoadPlan(users, concurrency=_FILES_AT_ONCE, brief=request(_small_scan(), []))


def _read_tests(folder: Path) -> dict[str, list[PageTest]]:
    tests = defaultdict(list)
    for path in sorted(folder.glob("*.jsonl")):
        for number, line in enumerate(path.read_bytes().splitlines(), 1):
            try:
                if line.strip():
                    test = PageTest.model_validate_json(line)
                    tests[test.pdf].append(test)
            except ValidationError as error:
                first = error.errors()[0]
                where = ", ".join([f"{path}, line {number}", *map(str, first["loc"])])
                raise StartupError(f"{where}: {first['msg']}") from None
    return tests


def _score(tests: list[PageTest], answer: Any, seconds: float) -> dict[str, float]:
    counts: dict[str, float] = defaultdict(float, pages=len(answer["pages"]))
    for test in tests:
        name = "formulas" if test.type == "math" else "tests"
        counts[name] += 1
        counts[f"{name}_right"] += test.passes(answer["markdown"])
    return counts


def _small_scan() -> bytes:
    page, file = Image.new("L", (300, 60), "white"), io.BytesIO()
    ImageDraw.Draw(page).text((10, 10), "A few words to start with.", font_size=20)
    page.save(file, "PDF")
    return file.getvalue()
