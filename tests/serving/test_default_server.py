"""What a new user does first."""

import json
import os
import re
import subprocess
import time

import psutil
import pytest
from PIL import Image, ImageDraw

from tests.serving.conftest import CHECKOUT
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
    assert "red" in answer["choices"][0]["message"]["content"].lower()


def test_the_readmes_examples_work(default_server, tmp_path):
    photo = Image.new("RGB", (1200, 300), "white")
    ImageDraw.Draw(photo).circle((600, 150), 130, "red")
    photo.save(tmp_path / "photo.jpg")
    blocks = re.findall(r"```(\w+)\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.S)
    # The others install, and start the server that is running here.
    examples = [(language, code) for language, code in blocks if "photo.jpg" in code]
    assert {language for language, _ in examples} == {"sh", "python"}
    for language, code in examples:
        script = code.replace(README_PORT, f"127.0.0.1:{default_server.port}")
        script = script.replace(".venv/bin/", "").replace(
            "dynamo-mm chat", f"dynamo-mm chat --url {default_server.url}"
        )
        if language == "python":
            (tmp_path / "example.py").write_text(script)
            script = "python example.py"
        assert "red" in shell(script, tmp_path).lower()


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
    assert re.fullmatch(r"Serving .*\ndynamo-mm: .* already in use; .*--port.*\n", done.stderr)
