"""What a new user does first."""

import json
import os
import re
import subprocess
import time
from collections import defaultdict

import numpy as np
import psutil
import pytest
from PIL import Image, ImageDraw

from dynamo_mm.cli.check import says
from tests.control.serving.conftest import CHECKOUT
from tests.support.media import clip_bytes, image_url
from tests.support.server import PROGRAM

README_PORT = "127.0.0.1:8000"


def shell(script, folder):
    environment = os.environ | {"PATH": f"{PROGRAM.parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["sh", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_start_up_tells_each_workers_state_and_a_request_that_works(default_server, tmp_path):
    output = default_server.output
    for worker in ("prefill-0", "decode-0"):
        assert re.search(rf"{worker} is starting.*{worker} is ready: .*by nixl", output, re.S)
    (command,) = re.findall(r"^curl .*\n.*$", output, re.M)
    answer = json.loads(shell(command, tmp_path))
    assert says("red", answer["choices"][0]["message"]["content"])


def examples(page, server, folder):
    """By language, a page's code for this server. The files that it names show a red disc."""
    photo = Image.new("RGB", (800, 190), "white")
    ImageDraw.Draw(photo).circle((400, 95), 80, "red")
    photo.save(folder / "photo.jpg")
    (folder / "clip.mp4").write_bytes(clip_bytes([np.array(photo)] * 3, 1))
    text = (CHECKOUT / page).read_text().replace(README_PORT, f"127.0.0.1:{server.port}")
    text = text.replace(".venv/bin/dynamo-mm chat", f"dynamo-mm chat --url {server.url}")
    code = defaultdict(str)
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.S):
        # Those install, and start the server that is running here.
        code[language] += "" if block.startswith(("make serve", "uv tool")) else block
    (folder / "example.py").write_text(code["python"])
    return code


def test_the_readmes_examples_work(default_server, tmp_path):
    for script in (examples("README.md", default_server, tmp_path)["sh"], "python example.py"):
        assert says("red", shell(script, tmp_path))


def test_a_photo_gets_the_checkpoints_own_tiling_unless_its_detail_is_low(default_server):
    def tiles(**detail):
        part = {"type": "image_url", "image_url": {"url": image_url(600, 400)} | detail}
        body = {"messages": [{"role": "user", "content": [part]}], "return_token_strs": True}
        reply = default_server.client.post(
            f"{default_server.url}/tokenize", body=body, cast_to=object
        )
        return reply["token_strs"].count("<image>") / 64

    assert tiles() == 13
    assert [tiles(detail=detail) for detail in ("auto", "high", "low")] == [13, 13, 1]


def test_the_examples_of_each_kind_of_input_work(default_server, tmp_path):
    code = examples("docs/multimodal.md", default_server, tmp_path)
    shell(code["sh"], tmp_path)
    answers = shell("python example.py", tmp_path).splitlines()
    assert len(answers) == len(re.findall(r"^ask\(", code["python"], re.M))
    assert all(says("red", answer) for answer in answers), answers


def test_every_listener_is_on_loopback_and_none_is_a_dashboard(default_server):
    processes = default_server.processes()
    listeners = [c for p in processes for c in p.net_connections() if c.status == "LISTEN"]
    assert default_server.port in {listener.laddr.port for listener in listeners}
    assert {listener.laddr.ip.removeprefix("::ffff:") for listener in listeners} == {"127.0.0.1"}
    assert not [p for p in processes if "dashboard.py" in " ".join(p.cmdline())]


def test_idle_workers_rest_and_know_their_threads(default_server):
    default_server.wait_drained()
    rows = default_server.workers()
    assert all(row["threads"] >= min(2, len(os.sched_getaffinity(0))) for row in rows)
    workers = [psutil.Process(row["pid"]) for row in rows]
    time.sleep(1)
    for worker in workers:
        worker.cpu_percent()
    time.sleep(3)
    assert [worker.cpu_percent() for worker in workers] == pytest.approx([0, 0], abs=5)


def test_a_second_server_on_the_port_says_so_in_one_line(default_server):
    done = subprocess.run(
        [PROGRAM, "serve", "--port", str(default_server.port)], capture_output=True, text=True
    )
    assert done.returncode == 1
    assert re.fullmatch(
        r"[\d: -]+Serving .*\ndynamo-mm: .* already in use; .*--port.*\n", done.stderr
    )
