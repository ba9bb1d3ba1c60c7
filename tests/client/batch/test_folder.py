"""A folder, a prompt and a schema give a table."""

import csv
import json

import pytest

from dynamo_mm.cli.main import main
from tests.api.scripted import scripted_server
from tests.support.media import clip_bytes, clip_frames, image_bytes, picture

FIELDS = {"file": {"type": "string"}, "=total": {"type": "number"}, "tags": {"type": "array"}}


@pytest.fixture
def scripted(checkpoint):
    with scripted_server(checkpoint("smolvlm")) as server:
        yield server


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "photos"
    (folder / "trip").mkdir(parents=True)
    (folder / "=1+1.PNG").write_bytes(image_bytes(picture(seed=1)))
    (folder / "trip" / "東京, 2.mp4").write_bytes(clip_bytes(clip_frames(10)))
    for name in ("._hidden.png", "notes.txt", "Thumbs.db"):
        (folder / name).write_bytes(b"no picture")
    return folder


@pytest.fixture
def run(scripted, folder):
    def batch(*flags, prompt="What?"):
        table = folder / "out.csv"
        words = ["batch", folder, "-o", table, "--url", scripted.client.url, "--prompt", prompt]
        status = main(list(map(str, [*words, *flags])))
        if not table.exists():
            return status, None
        with table.open(encoding="utf-8-sig", newline="") as file:
            return status, list(csv.reader(file))

    return batch


def schema_file(folder, schema):
    (path := folder.parent / "schema.json").write_text(json.dumps(schema), encoding="utf-8-sig")
    return path


def test_each_field_is_a_column_and_no_cell_is_a_formula(scripted, folder, run):
    scripted.backend.say('{"file": " @SUM(A1)\\nb", "=total": -3.5, "tags": ["é"]}')
    status, rows = run("--schema", schema_file(folder, {"type": "object", "properties": FIELDS}))
    cells = ["' @SUM(A1)\nb", "-3.5", '["é"]', ""]
    assert rows == [
        ["_file", "file", "'=total", "tags", "error"],
        ["'=1+1.PNG", *cells],
        ["trip/東京, 2.mp4", *cells],
    ]
    assert status == 0 and "=total" in scripted.backend.generations[0].choices[0].grammar


def test_a_bad_file_has_its_error_and_only_new_work_is_run_again(scripted, folder, run):
    (folder / "bad.jpg").write_bytes(b"\xff\xd8\xff no more")
    status, rows = run()
    assert status == 1 and [row[1] for row in rows] == ["answer", "ok", "", "ok"]
    assert rows[2][0] == "bad.jpg" and "image" in rows[2][2]

    (folder / "bad.jpg").write_bytes(image_bytes())
    (folder / "=1+1.PNG").unlink()
    scripted.backend.say("new")
    assert run() == (0, [rows[0], ["bad.jpg", "new", ""], rows[3]])
    assert [row[1] for row in run(prompt="Other?")[1][1:]] == ["new", "new"]
    assert run()[1][2] == rows[3] and len(scripted.backend.generations) == 3


def test_an_edited_table_is_put_aside(folder, run):
    first = run()
    assert run() == first and not (folder / ".out.csv.replaced").exists()
    (folder / "out.csv").write_text("mine")
    assert run() == first and (folder / ".out.csv.replaced").read_text() == "mine"


def test_a_cut_answer_is_marked_and_run_again(run):
    status, rows = run("--max-tokens", 1)
    assert (status, rows[1][1]) == (1, "o") and "--max-tokens" in rows[1][2]
    assert run()[1][1][1:] == ["ok", ""]


def test_a_mistake_stops_the_run_and_harms_no_file(folder, run, capsys):
    assert run("--schema", schema_file(folder, {"type": "thing"})) == (1, None)
    assert run("--schema", schema_file(folder, {"total": "number"})) == (1, None)
    (folder / ".out.csv.answers").unlink()
    (folder / "out.csv").write_text("mine")
    assert run() == (1, [["mine"]])
    said = capsys.readouterr().err
    assert all(cause in said for cause in ("--schema: ", "no JSON schema", "not from a batch"))
