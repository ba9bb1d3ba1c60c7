import json
import sys
from pathlib import Path

import psutil
import pytest
import yaml

from dynamo_mm.bench import runner
from dynamo_mm.bench.suite import ceilings
from dynamo_mm.bench.suite.file import read_suite
from dynamo_mm.errors import StartupError
from tests.bench.scripted import run_bench
from tests.support.server import PROGRAM

ROOT = Path(__file__).parents[2]
# It holds as many megabytes as it is told to, and with 0 it never answers.
PEER = """
import os, sys, time
from tests.bench.scripted import full_answer, scripted_server
held = b"x" * (int(sys.argv[1]) * 10**6)
print(os.getpid(), file=open(sys.argv[2], "a"), flush=True)
with scripted_server(full_answer if held else lambda body: [600], port=int(os.environ["AT"])):
    time.sleep(600)
"""


@pytest.fixture
def run_suite(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "SETTLE_S", 0)
    monkeypatch.setattr(ceilings, "speed", {"GB": 20, "GFLOP": 100, "GOP": 200}.get)
    (tmp_path / "peer.py").write_text(PEER)

    def run(suite, *arguments):
        (file := tmp_path / "suite.yaml").write_text(yaml.safe_dump(suite, sort_keys=False))
        return run_bench(*arguments, "--suite", file, "--output", tmp_path)

    return run


def peer(megabytes, **more):
    command = f"{sys.executable} $SUITE/peer.py {megabytes} $SUITE/pids"
    return {"command": command, "env": {"AT": "$PORT", "PYTHONPATH": str(ROOT)}, **more}


def measured(file):
    trials = json.loads(file.read_text())["trials"]
    return {(t["workload"], t["server"]): t["figures"] for t in trials if t["repeat"]}


def test_a_suite_owns_its_servers_and_a_broken_one_costs_only_itself(run_suite, tmp_path, capsys):
    needs = {"decode_1": [0.5, "GB"], "restart": [50, "GOP"]}
    servers = {
        "small": peer(1, needs=needs),
        "absent": {"command": "no-such-server"},
        "broken": {"command": "sh -c 'echo bad flag; exit 1'"},
        "large": peer(300, only=["decode_1"]),
    }
    section = {"workloads": {"decode_1": 1, "restart": 1}, "also": {"decode_1": ["memory_gb"]}}
    suite = {"other": section | {"servers": {"x": peer(1)}}, "one": section | {"servers": servers}}
    assert run_suite(suite, "one") == 1
    out, err = capsys.readouterr()
    assert "absent is left out" in out and "broken did not start" in out and "bad flag" in err
    assert "| Figure | small | large |" in out and "## other" not in out
    assert "| Its ceiling | 40.0 at 20.0 GB/s | - |" in out
    assert "| Its ceiling | 250 at 200 GOP/s | - |" in out
    figures = measured(tmp_path / "one.json")
    assert figures.keys() == {("decode_1", "small"), ("restart", "small"), ("decode_1", "large")}
    small, large = (figures["decode_1", name]["memory_gb"] for name in ("small", "large"))
    assert large - small == pytest.approx(0.3, abs=0.02)
    pids = (tmp_path / "pids").read_text().split()
    assert len(pids) == 3 and not any(psutil.pid_exists(int(pid)) for pid in pids)
    assert run_bench("--results", tmp_path / "one.json") == 0


def test_a_server_that_hangs_is_waited_for_once(run_suite, tmp_path):
    suite = {"one": {"workloads": {"decode_1": 2}, "servers": {"hung": peer(0)}}}
    assert run_suite(suite, "--timeout", 5) == 1
    trials = json.loads((tmp_path / "one.json").read_text())["trials"]
    causes = [cause.split(":")[0] for trial in trials for cause in trial["failures"]]
    assert causes == ["not finished after 5 s", "connection failed", "connection failed"]


def test_our_stream_outlives_the_worker_that_a_suite_kills(run_suite, tmp_path, checkpoint):
    ours = {
        "command": f"{PROGRAM} serve {checkpoint('llama')} --port $PORT --workers 2 --no-drafts"
    }
    assert run_suite({"one": {"workloads": {"killed": 1}, "servers": {"ours": ours}}}) == 0
    assert measured(tmp_path / "one.json")["killed", "ours"]["short_answers"] == 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"workloads": {"decode_2": 1}}, "line 1: one names 'decode_2'"),
        ({"workloads": {"speech": 1}}, "names 'speech'"),
        ({"workloads": {"decode_1": 0}}, "at workloads.decode_1"),
        ({"also": {"decode_1": ["weight"]}}, "names 'weight'"),
        ({"servers": {"a": {"command": "a", "only": ["image_1"]}}}, "names 'image_1'"),
        ({"servers": {"a": {"command": "a", "port": 1}}}, "at servers.a.port"),
        ({"servers": {"a": {"command": "a 'b"}}}, "at servers.a.command"),
        ({"servers": {"a": {"command": " "}}}, "at servers.a.command"),
        ({}, "has no section 'two', only one"),
    ],
)
def test_a_mistake_in_a_suite_is_named_before_anything_starts(run_suite, change, cause):
    with pytest.raises(StartupError, match=cause):
        run_suite({"one": {"workloads": {"decode_1": 1}, "servers": {}} | change}, "two")


def test_the_manuals_suites_can_be_read(tmp_path):
    example = (ROOT / "docs/benchmark.md").read_text().split("```yaml")[1].split("```")[0]
    (tmp_path / "suite.yaml").write_text(example)
    assert list(read_suite(tmp_path / "suite.yaml", [])) == ["rounding"]
    assert "vllm" in read_suite(ROOT / "launch/benchmark/performance.yaml", [])
