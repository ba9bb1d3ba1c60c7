"""Starting, refusing to start, and stopping."""

import json
import os
import re
import shutil
import signal
import subprocess
import time

import psutil
import pytest

from dynamo_mm.transfer.interface import nixl_package
from tests.control.hosts.network import Host
from tests.support.asking import ask, question
from tests.support.server import START_SECONDS, is_alive, running, serve_command
from tests.support.waiting import wait_until

GIB = 1 << 30
ACTORS = ("ray::Frontend", "ray::Worker")
SPLIT = ("--prefill", 1, "--decode", 1)


@pytest.fixture
def model(checkpoint):
    return checkpoint("qwen2_5_vl")


def refusal(command):
    """The one line that explains a failed start."""
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=START_SECONDS
    )
    assert done.returncode == 1
    *progress, cause = done.stderr.splitlines()
    expected = r"[\d: -]+(Serving |\S+ is (starting|ready))"
    assert all(re.match(expected, line) for line in progress), progress
    return cause


def is_listened_to(port):
    # Binding would tell less: any outgoing connection may have been given that port since.
    listeners = (c for c in psutil.net_connections("tcp") if c.status == psutil.CONN_LISTEN)
    return port in {listener.laddr.port for listener in listeners}


def assert_nothing_is_left(server, processes):
    wait_until(lambda: not (any(map(is_alive, processes)) or is_listened_to(server.port)), 30)


def test_a_missing_model_is_named(tmp_path):
    assert str(tmp_path / "absent") in refusal(serve_command(tmp_path / "absent"))


def test_the_cause_is_json_too_when_the_log_is(tmp_path):
    command = serve_command(tmp_path / "absent", "--log-format", "json")
    done = subprocess.run(command, capture_output=True, text=True, timeout=START_SECONDS)
    *_, cause = map(json.loads, done.stderr.splitlines())
    assert (done.returncode, cause["level"]) == (1, "error")
    assert str(tmp_path / "absent") in cause["message"]


@pytest.mark.parametrize(
    ("gpus", "flags", "cause"),
    [
        (0, "--gpus 2 --tensor-parallel-size 2", "too few GPUs: it needs 2, and this host has 0."),
        (
            2,
            "--gpus 0.6 --workers 3",
            "needs 0.6, and this host has 2, where other workers take 1.2.",
        ),
        (0, "--labels zone=a", "no host has its --labels"),
    ],
)
def test_what_one_host_can_never_give_is_not_waited_for(model, monkeypatch, gpus, flags, cause):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", json.dumps({"GPU": gpus}))
    assert cause in refusal(serve_command(model, *flags.split()))


def test_a_pool_larger_than_the_memory_is_refused(model, tmp_path):
    (file := tmp_path / "engine.yaml").write_text(f"kv_cache_config: {{max_tokens: {1 << 40}}}")
    assert "too little memory" in refusal(serve_command(model, "--extra-engine-args", file))


def test_workers_that_disagree_are_refused_by_field(model, tmp_path):
    (file := tmp_path / "decode.yaml").write_text("kv_cache_config: {tokens_per_block: 16}")
    cause = refusal(serve_command(model, *SPLIT, "--decode-engine-args", file))
    assert "tokens_per_block" in cause


def test_an_interrupt_lets_a_stream_finish_and_leaves_nothing(model):
    # This flag names no device, so the worker must not insist on a GPU.
    with running(serve_command(model, "--devices=-1")) as server:
        processes = server.processes()

        def interrupt():
            # As a terminal does, to Ray's own processes too.
            for process in [processes[0], *processes[0].children()]:
                process.send_signal(signal.SIGINT)

        assert len(ask(server.client, question(), 500, midway=interrupt).tokens) == 500
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.output
        assert_nothing_is_left(server, processes)


def test_without_nixl_in_a_bare_home_it_serves_and_a_kill_leaves_nothing(model, oracle, tmp_path):
    hiding = f"import sys; sys.modules['{nixl_package()}'] = None"
    (tmp_path / "sitecustomize.py").write_text(hiding)
    (long := tmp_path / ("long" * 30)).mkdir()
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    variables = {"PYTHONPATH": path, "HOME": long, "TMPDIR": long}
    flags = (*SPLIT, "--disaggregation-strategy", "prefill_first")
    messages = question("Count the boats in the harbour, one by one. " * 3)
    with running(serve_command(model, *flags), **variables) as server:
        answer = ask(server.client, messages)
        logprobs = oracle("qwen2_5_vl").generate(messages, 8, ignore_eos=True)[2]
        assert answer.logprobs == pytest.approx(logprobs, abs=2e-3)
        (decode,) = server.workers("decode")
        assert (decode["transport"], decode["prompt_tokens_computed"]) == ("ray", 0)
        wait_until(lambda: "transfers go through Ray's object store" in server.output)
        processes = server.processes()
        actors = [process for process in processes if process.name().startswith(ACTORS)]
        assert len(actors) == 3
        server.process.kill()
        assert_nothing_is_left(server, processes)


def test_actors_are_forked_and_a_worker_is_replaced_even_without_the_fork_server(model):
    with running(serve_command(model)) as server:
        before = ask(server.client, question("Hi", 1))
        assert not [each for each in server.processes() if "Agent" in " ".join(each.cmdline())]
        (row,) = server.workers()
        worker = psutil.Process(row["pid"])
        parent = worker.parent()
        assert parent == server.frontend().parent()
        assert "fork_server.py" in " ".join(parent.cmdline())
        parent.kill()
        worker.kill()
        server.wait_all_ready(without={worker.pid})
        ask(server.client, question("Hi", 1)).assert_same(before)


def test_it_recovers_when_memory_runs_out_and_a_terminate_leaves_nothing(model):
    memory = psutil.virtual_memory()
    limit = memory.total - memory.available + 5 * GIB
    if memory.available < 12 * GIB:
        pytest.skip("this machine has too little memory to waste")
    with running(serve_command(model), RAY_memory_usage_threshold=limit / memory.total) as server:
        before = ask(server.client, question("Hi", 1))
        ballast = []
        # Other tests take and free memory meanwhile.
        while "ran out of memory" not in server.output:
            assert psutil.virtual_memory().available > 2 * GIB
            ballast.append(b"x" * (GIB // 4))
            time.sleep(0.1 if memory.total - psutil.virtual_memory().available < limit else 1)
        ballast.clear()
        wait_until(lambda: server.health() == 200, START_SECONDS)
        ask(server.client, question("Hi", 1)).assert_same(before)
        processes = server.processes()
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert_nothing_is_left(server, processes)


@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
def test_it_dials_nothing_but_loopback_and_looks_up_no_name(model):
    host = Host()
    try:
        program = host.start(*serve_command(model, *SPLIT), token=None, traced=True)
        program.wait_to_say("Ready in", START_SECONDS)
        assert {"127.0.0.1"} <= host.dialled() <= {"127.0.0.1", "::1"}
    finally:
        host.close()
