import json

import pytest

from dynamo_mm.errors import StartupError
from tests.bench.scripted import run_bench, scripted_server
from tests.support.tiny_models import build_tiny


def test_transformers_runs_the_single_stream_workloads_in_the_same_run(tmp_path):
    model, saved = build_tiny("smolvlm", tmp_path / "model"), tmp_path / "r.json"
    with scripted_server() as server:
        servers = ["--url", server.url, "--vs", f"transformers:{model}"]
        workloads = ["decode_1", "decode_16", "image_1"]
        assert run_bench(*workloads, *servers, "--repeats", 1, "--output", saved) == 0
    figures = {
        trial["workload"]: trial["figures"]
        for trial in json.loads(saved.read_text())["trials"]
        if trial["server"] == "transformers" and trial["repeat"]
    }
    assert list(figures) == ["decode_1", "image_1"]
    for name, tokens in [("decode_1", 128), ("image_1", 4)]:
        rate, duration = figures[name]["output_tokens_per_s"], figures[name]["duration_s"]
        assert rate * duration == pytest.approx(tokens)


def test_a_folder_without_a_model_is_refused(tmp_path):
    with scripted_server() as server, pytest.raises(StartupError, match="cannot load"):
        run_bench("--url", server.url, "--vs", f"transformers:{tmp_path}")
