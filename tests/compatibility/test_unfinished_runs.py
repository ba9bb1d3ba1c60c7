"""Runs that commit 759fedb left unfinished go on. Its answers have no record of their origin."""

import csv
import os
import shutil
from pathlib import Path

import pytest

from dynamo_mm.cli.main import main
from tests.api.scripted import scripted_server

RELEASE = Path(__file__).with_name("release_759fedb") / "unfinished"
WRITTEN = 1_700_000_000  # the inputs' time, which git does not keep


@pytest.fixture
def run(checkpoint, tmp_path, monkeypatch):
    shutil.copytree(RELEASE, tmp_path, dirs_exist_ok=True)
    for path in tmp_path.rglob("*"):
        os.utime(path, (WRITTEN, WRITTEN))
    monkeypatch.chdir(tmp_path)

    def run(command, answer, **settings):
        with scripted_server(checkpoint("lighton_ocr"), **settings) as server:
            server.backend.say(answer)
            assert main([*command.split(), "--url", server.client.url]) == 0

    return run


def test_a_conversion_keeps_its_finished_pages(run, capsys):
    run("convert report.pdf -o report.md", "two")
    assert Path("report.md").read_text().split("\n\n")[1::2] == ["one", "two", "three"]
    assert "For 2 of them, the model or the media cannot be checked" in capsys.readouterr().err


def test_a_folder_keeps_its_answers_until_the_model_is_seen_to_change(run):
    def answers():
        with Path("photos.csv").open(encoding="utf-8-sig") as file:
            return [row["answer"] for row in csv.DictReader(file)]

    command = "batch photos -o photos.csv --prompt What?"
    shutil.copy("photos/1.png", "photos/3.png")
    run(command, "added")
    assert answers() == ["released", "released", "added"]
    run(command, "other", image_budget="auto")
    assert answers() == ["other"] * 3
