import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch

from dynamo_mm.engine import pacer, torch_engine
from dynamo_mm.workers.cores import CoreShare
from tests.engine.echo import Echo
from tests.engine.test_scheduling import submit

# Another worker's process, which says in the second slot that it is at a prompt.
NEIGHBOUR = """
import mmap, struct, sys, time
file = open(sys.argv[1], "r+b")
for row in (0, 256):
    struct.pack_into("d", mmap.mmap(file.fileno(), 0), 8 * (row + 1), time.monotonic() + 600)
"""


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=time.perf_counter())
    for module in (pacer, torch_engine):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    return clock


def beside_a_prompt(model, **settings):
    echo, claims = Echo(model, kv_max_tokens=1024, **settings), []
    cores = SimpleNamespace(claim=lambda for_prompts: claims.append(for_prompts), wanted=True)
    cores.are_wanted = lambda: cores.wanted
    echo.engine._cores = echo.engine._tiles._encoder._cores = cores
    return echo, cores, claims


def test_a_stream_leaves_the_cores_to_a_neighbours_prompt_until_its_gap_is_due(model, clock):
    echo, cores, claims = beside_a_prompt(model, token_gap_target_ms=100_000, drafts=False)
    right = submit(echo, "a", [1, 2, 3], 6)
    echo.finish()
    assert echo.tokens["a"] == right[:1] and claims == [True]
    clock.now += 100
    echo.finish()
    assert echo.tokens["a"] == right[:2] and claims == [True, False]
    # Its own prompts do not wait.
    other = submit(echo, "b", [4, 5], 1)
    echo.finish()
    assert echo.tokens == {"a": right[:3], "b": other}
    cores.wanted = False
    clock.now += 100
    echo.finish()
    assert echo.tokens["a"] == right and not echo.held()


def test_the_tower_divides_the_cores_anew_before_each_piece(model, clock):
    echo, _, claims = beside_a_prompt(model)
    submit(echo, "a", [(1, 4), 2], 1)
    echo.finish()
    # One for the step, and one for each side of this tower's pause.
    assert claims == [True] * 3


def test_without_a_gap_target_a_stream_never_waits_for_a_neighbour(model, clock):
    echo, _, _ = beside_a_prompt(model, token_gap_target_ms=0)
    right = submit(echo, "a", [1, 2, 3], 6)
    echo.finish()
    assert echo.tokens["a"] == right


def test_only_another_workers_prompt_wants_the_cores(tmp_path, monkeypatch):
    threads = []
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    cores = CoreShare(tmp_path / "cores", 8)
    cores.claim(for_prompts=True)
    assert not cores.are_wanted()
    subprocess.run([sys.executable, "-c", NEIGHBOUR, tmp_path / "cores"], check=True)
    cores.claim()
    assert cores.are_wanted() and threads == [8, 4]
