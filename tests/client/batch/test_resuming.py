"""A run that goes on keeps only the answers that it would give again."""

import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from safetensors.torch import load_file, save_file

from dynamo_mm.cli.main import main
from dynamo_mm.config.frontend import MediaPolicy
from dynamo_mm.serving.service import Service
from tests.api.scripted import scripted_server
from tests.client.batch.lines import request, rows, write
from tests.support.media import image_bytes, picture
from tests.support.pdfs import coloured_pdf


def fingerprint(directory, **settings):
    with scripted_server(directory, **settings) as server:
        return server.client.openai.models.list().data[0].fingerprint


def swap(path, seed):
    """Another picture, of the same size and time."""
    path.write_bytes(image_bytes(picture(seed=seed), "BMP"))
    os.utime(path, (1, 1))


def answers(path):
    choices = {row["custom_id"]: row["response"]["body"]["choices"][0] for row in rows(path)}
    assert len(choices) == len(rows(path))
    return {name: choice["message"]["content"] for name, choice in choices.items()}


def test_a_fingerprint_follows_only_what_changes_answers(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("smolvlm"), tmp_path / "copy")
    (folder / "README.md").write_text("Mine.")
    seen = [fingerprint(checkpoint("smolvlm"))]
    assert fingerprint(folder, mm_processor_cache_gb=0, api_key="key") == seen[0]
    seen.append(fingerprint(folder, chat_template="{{ messages[0].content }}"))
    seen.append(fingerprint(folder, mm_processor_kwargs={"do_image_splitting": False}))
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"top_k": 3}))
    seen.append(fingerprint(folder))
    tensors = load_file(path := folder / "model.safetensors")
    tensors[min(tensors)] += 1
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, tmp_path / "tuned")
    (tmp_path / "tuned").replace(path)
    seen.append(fingerprint(folder))
    assert len(set(seen)) == len(seen)


def test_lines_are_redone_when_their_text_media_or_model_changes(checkpoint, tmp_path, capsys):
    def run(server, answer):
        server.backend.say(answer)
        assert main(["batch", str(source), "-o", str(output), "--url", server.client.url]) == 0
        return answers(output), capsys.readouterr().err

    source, output, photo = tmp_path / "in", tmp_path / "out", tmp_path / "photo.bmp"
    part = {"type": "image_url", "image_url": {"url": photo.name}}
    lines = [request("seen", [part], max_tokens=9), request("text")]
    write(source, lines)
    swap(photo, 0)
    media = MediaPolicy(allowed_local_media_path=tmp_path)
    with scripted_server(checkpoint("smolvlm"), media=media) as server:
        assert server.client.raw("/digest", {"url": "in"}).status == 400
        run(server, "a")
        assert run(server, "b")[0] == {"seen": "a", "text": "a"}
        swap(photo, 1)
        got, said = run(server, "c")
        assert got == {"seen": "c", "text": "a"} and "1 of the lines: their media changed" in said
        write(source, [lines[0], request("text", "Other")])
        got, said = run(server, "d")
        assert got == {"seen": "c", "text": "d"} and "1 of the lines: their prompt" in said
    with scripted_server(checkpoint("smolvlm"), media=media, image_budget="auto") as server:
        got, said = run(server, "e")
        assert got == {"seen": "e", "text": "e"} and "2 of the lines: the model" in said
    assert len(rows(tmp_path / ".out.replaced")) == 4


def test_a_link_that_works_once_is_fetched_once_and_its_answer_kept(checkpoint, tmp_path, capsys):
    class Once(BaseHTTPRequestHandler):
        def do_GET(self):
            fetches.append(self.path)
            self.send_response(410 if fetches[1:] else 200)
            self.end_headers()
            self.wfile.write(image_bytes(picture()))

    fetches, source, output = [], tmp_path / "in", tmp_path / "out"
    media = MediaPolicy(allowed_media_domains=("127.0.0.1",))
    with (
        HTTPServer(("127.0.0.1", 0), Once) as site,
        scripted_server(checkpoint("smolvlm"), media=media) as server,
    ):
        threading.Thread(target=site.serve_forever, daemon=True).start()
        part = {"type": "image_url", "image_url": {"url": f"http://127.0.0.1:{site.server_port}/a"}}
        write(source, [request("seen", [part], max_tokens=9)])
        for count, answer in enumerate("ab", 1):
            server.backend.say(answer)
            assert main(["batch", str(source), "-o", str(output), "--url", server.client.url]) == 0
            assert answers(output) == {"seen": "a"} and len(fetches) == count
        site.shutdown()
    assert "cannot be checked" in capsys.readouterr().err


def test_a_model_that_is_replaced_during_a_run_is_noticed(
    checkpoint, tmp_path, capsys, monkeypatch
):
    words = ["batch", str(tmp_path / "in"), "-o", str(tmp_path / "out"), "--concurrency", "1"]
    write(tmp_path / "in", [request("first"), request("second")])
    with scripted_server(checkpoint("smolvlm")) as server:
        server.backend.say("a")
        monkeypatch.setattr(Service, "fingerprint", lambda *_: str(not server.backend.generations))
        assert main([*words, "--url", server.client.url]) != 0
        assert "was replaced during the run" in capsys.readouterr().err
        server.backend.say("b")
        monkeypatch.setattr(Service, "fingerprint", lambda *_: "False")
        assert main([*words, "--url", server.client.url]) == 0
    assert answers(tmp_path / "out") == {"first": "b", "second": "a"}


@pytest.mark.parametrize(("command", "output"), [("batch", "out.csv"), ("convert", "out")])
def test_a_folder_is_redone_where_it_changed(checkpoint, tmp_path, capsys, command, output):
    def run(server, prompt="Read."):
        server.backend.say("ok")
        words = [command, folder, "-o", tmp_path / output, "--url", server.client.url]
        assert main([*map(str, words), "--prompt", prompt]) == 0
        return len(server.backend.generations), capsys.readouterr().err

    (folder := tmp_path / "in").mkdir()
    (folder / "a.pdf").write_bytes(coloured_pdf(1))
    (folder / "memo.txt").write_bytes(b"PK")
    swap(folder / "b.bmp", 0)
    with scripted_server(checkpoint("smolvlm")) as server:
        count, said = run(server)
        assert count == 2 and f"Passing over {folder / 'memo.txt'}" in said
        assert run(server)[0] == 0
        os.utime(folder / "a.pdf", (2, 2))
        assert run(server)[0] == 0
        swap(folder / "b.bmp", 1)
        count, said = run(server)
        assert count == 1 and "their media changed" in said
    with scripted_server(checkpoint("lighton_ocr")) as server:
        count, said = run(server)
        assert count == 2 and "Redoing 2" in said
        assert run(server)[0] == 0
        count, said = run(server, "Other.")
        assert count == 2 and "their prompt" in said
