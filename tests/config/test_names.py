"""A class's name means one thing in the whole source."""

import re
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_no_two_classes_have_one_name():
    folders = (ROOT / name for name in ("dynamo_mm", "router", "workers"))
    files = {file.resolve() for folder in folders for file in folder.rglob("*.py")}
    texts = (file.read_text(encoding="utf-8") for file in files)
    names = Counter(name for text in texts for name in re.findall(r"^class (\w+)", text, re.M))
    assert names["Run"] and [name for name, count in names.items() if count > 1] == []
