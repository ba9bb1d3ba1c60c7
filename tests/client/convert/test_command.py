"""`convert`, against a server that says what a test tells it to."""

import signal
import subprocess

import pytest

from dynamo_mm import Client, StartupError
from dynamo_mm.cli.main import main
from tests.api.scripted import HANG, scripted_server
from tests.support.media import image_bytes, picture
from tests.support.pdfs import coloured_pdf
from tests.support.server import PROGRAM
from tests.support.waiting import wait_until

LOOP = "a row\n" * 400


@pytest.fixture
def server(checkpoint):
    with scripted_server(checkpoint("lighton_ocr")) as scripted:
        yield scripted


@pytest.fixture
def pdf(tmp_path):
    (tmp_path / "a.pdf").write_bytes(coloured_pdf(3))
    return tmp_path / "a.pdf"


def say_in_turn(server, *answers):
    backend, submit, waiting = server.backend, type(server.backend).submit, list(answers)
    backend.generations = []

    def next_answer(*arguments, **named):
        generations = backend.generations
        backend.say(*waiting.pop(0))
        backend.generations = generations
        return submit(backend, *arguments, **named)

    backend.submit = next_answer


def command(server, source, output, *flags):
    return list(map(str, ["convert", source, "-o", output, "--url", server.client.url, *flags]))


def pages(*texts):
    return "".join(f"<!-- page {n} -->\n\n{text}\n\n" for n, text in enumerate(texts, 1))


def test_a_loop_is_tried_again_then_marked_and_the_other_pages_are_kept(server, pdf, capsys):
    output = pdf.with_suffix(".md")
    words = command(server, pdf, output, "--concurrency", 1)
    say_in_turn(server, [LOOP, HANG], ["one"], ["Two\n", LOOP, HANG], [LOOP, HANG], ["three"])
    assert main(words) == 1
    text = output.read_text()
    assert text.startswith(pages("one") + "<!-- page 2 -->\n\nTwo") and text.count("a row") < 4
    assert text.endswith(
        "Page 2 failed.** The model kept repeating itself.\n\n<!-- page 3 -->\n\nthree\n\n"
    )
    assert "a.pdf, page 2: " in capsys.readouterr().err
    first, second, *_ = (each.choices[0] for each in server.backend.generations)
    assert first.temperature == 0 < second.temperature

    say_in_turn(server, ["two"])
    assert main(words) == 0
    assert output.read_text() == pages("one", "two", "three")
    assert sorted(path.name for path in pdf.parent.iterdir()) == [".a.md.written", "a.md", "a.pdf"]


def test_an_interrupted_run_leaves_no_half_file_and_goes_on(server, pdf):
    output = pdf.with_suffix(".md")
    words = command(server, pdf, output, "--concurrency", 1)
    say_in_turn(server, ["one"], ["tw", HANG])
    with subprocess.Popen([PROGRAM, *words]) as process:
        wait_until(lambda: len(server.backend.generations) == 2, 60)
        process.send_signal(signal.SIGKILL)
    assert not output.exists()
    say_in_turn(server, ["two"], ["three"])
    assert main(words) == 0 and output.read_text() == pages("one", "two", "three")


def test_a_folder_keeps_its_layout_and_its_good_files(server, pdf, tmp_path):
    (tmp_path / "scans").mkdir()
    tiff = image_bytes(picture(), "TIFF", save_all=True, append_images=[picture(seed=1)])
    contents = {
        "a.PNG": image_bytes(),
        "scans/fax.tif": tiff,
        "bad.pdf": b"%PDF-",
        "notes.txt": b"",
    }
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    out = tmp_path / "out"
    with Client(server.client.url) as client:
        for _ in range(2):
            done = client.convert(tmp_path, out, prompt="Read it.")
        with pytest.raises(StartupError, match="not the input"):
            client.convert(pdf, pdf)
    counts = {path.relative_to(out).as_posix(): path.read_text().count("ok") for path in done.files}
    assert counts == {"a.PNG.md": 1, "a.pdf.md": 3, "scans/fax.md": 2}
    assert [(each.file.name, each.page) for each in done.failures] == [("bad.pdf", None)]
    assert [path.name for path in done.skipped] == ["notes.txt"]
    assert len(server.backend.generations) == 6


def test_pages_that_end_in_any_order_are_written_in_theirs(checkpoint, tmp_path):
    (tmp_path / "a.pdf").write_bytes(coloured_pdf(12))
    with scripted_server(checkpoint("lighton_ocr")) as server:
        submit, texts = server.backend.submit, []

        def name_the_picture(prompt, *rest, **named):
            server.backend.say(
                prompt.items[0].identifier.hex()[:8], *[" "] * (60 - 5 * (len(texts) % 12))
            )
            texts.append(prompt)
            return submit(prompt, *rest, **named)

        server.backend.submit = name_the_picture
        for count in (1, 8):
            assert (
                main(
                    command(
                        server, tmp_path / "a.pdf", tmp_path / f"{count}.md", "--concurrency", count
                    )
                )
                == 0
            )
    assert (tmp_path / "1.md").read_text() == (tmp_path / "8.md").read_text()
    assert len(set((tmp_path / "8.md").read_text().split("\n\n"))) == 25


def test_another_model_needs_a_prompt(checkpoint, pdf, capsys):
    with scripted_server(checkpoint("smolvlm")) as server:
        assert main(command(server, pdf, pdf.with_suffix(".md"))) == 1
    assert "give a prompt" in capsys.readouterr().err
