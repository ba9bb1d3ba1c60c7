"""`dynamo-mm chat` against a running frontend."""

import argparse
import socket
import subprocess
import sys

import pytest

from dynamo_mm.cli import chat
from dynamo_mm.errors import RequestError, StartupError
from tests.api.client import image_part, picture, text_part, user
from tests.api.scripted import scripted_server
from tests.support.media import clip_bytes, clip_frames, data_url


def ask(url, *arguments):
    parser = argparse.ArgumentParser()
    chat.add_arguments(parser)
    return chat.run(parser.parse_args(["--url", url, *map(str, arguments)]))


def test_files_are_sent_in_the_order_given(scripted, tmp_path, capsys):
    photo, clip = tmp_path / "my photo é", tmp_path / "clip.mp4"
    picture(1).save(photo, "PNG")
    clip.write_bytes(clip_bytes(clip_frames(10)))
    scripted.backend.say(" A 東京 scene.")
    media = ["--video", clip, "--image", photo, "--detail", "low"]
    assert ask(scripted.client.url + "/v1/", *media, "What", "now?") == 0
    assert capsys.readouterr() == ("A 東京 scene.\n", "")
    sent = scripted.backend.generations[-1].prompt
    video = {"type": "video_url", "video_url": {"url": data_url(clip.read_bytes())}}
    parts = [video, image_part(picture(1), detail="low"), text_part("What now?")]
    expected = scripted.prompt_for(user(parts))
    assert (sent.token_ids.tolist(), sent.items) == (expected.token_ids.tolist(), expected.items)


def test_only_the_answers_text_goes_to_stdout(scripted_for, capsys):
    server = scripted_for("thinker")
    capsys.readouterr()
    server.backend.say("<think>hm</think>\x1b[2Jred\r\n" + "x" * 40)
    ask(server.client.url.removeprefix("http://"), "--max-tokens", 14, "?")
    out, err = capsys.readouterr()
    assert out == "[2Jred\nx\n"
    assert err == "hm\n\n(The answer reached its token limit.)\n"


def test_each_failure_is_one_line_that_names_the_cause(scripted, tmp_path):
    url = scripted.client.url
    (tmp_path / "notes.txt").write_text("no picture")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for arguments, cause in (
            ([url, "--image", tmp_path / "gone.png"], "gone.png: No such file"),
            ([url, "--image", tmp_path / "notes.txt"], "image"),
            ([url, "--max-tokens", 0], "max_tokens"),
            ([url, "--api-key", "two words"], "visible ASCII"),
            ([f"127.0.0.1:{unused.getsockname()[1]}"], "Connection refused"),
            (["127.0.0.1:port"], "as in http://127.0.0.1:8000"),
            (["ftp://127.0.0.1"], "http or https"),
        ):
            with pytest.raises(StartupError, match=cause):
                ask(*arguments, "?")
    scripted.backend.say("half", RequestError("A worker was lost.", 503))
    with pytest.raises(StartupError, match="A worker was lost"):
        ask(url, "?")


def test_the_key_comes_from_the_flag_or_the_environment(checkpoint, monkeypatch, capsys):
    monkeypatch.delenv("DYNAMO_MM_API_KEY", raising=False)
    with scripted_server(checkpoint("llama"), api_key="secret") as server:
        with pytest.raises(StartupError, match="--api-key"):
            ask(server.client.url, "?")
        ask(server.client.url, "--api-key", "secret", "?")
        monkeypatch.setenv("DYNAMO_MM_API_KEY", "secret\n")
        ask(server.client.url, "?")
    assert capsys.readouterr().out == "ok\nok\n"


def test_it_starts_without_the_heavy_libraries():
    code = "import sys, dynamo_mm.cli.chat; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "dynamo_mm.cli.chat" in loaded
    assert not {"torch", "numpy", "ray", "transformers"} & set(loaded)
