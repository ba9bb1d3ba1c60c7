"""The workloads of batches, at a small size."""

import json

from dynamo_mm.bench import batches
from tests.bench.scripted import run_bench
from tests.support.local import local_deployment


def test_a_batch_is_timed_alone_and_beside_streams(tmp_path, checkpoint, monkeypatch):
    monkeypatch.setattr(batches, "_CHATS", 12)
    monkeypatch.setattr(batches, "_STREAMS", 1)
    saved, names = tmp_path / "r.json", ["batch", "unbatched_16", "beside_batch"]
    with local_deployment(checkpoint("llama")) as server:
        assert run_bench(*names, "--url", server.url, "--repeats", 1, "--output", saved) == 0
        left = [(each.status, each.request_counts.total) for each in server.client.batches.list()]
        assert not server.client.files.list().data
    assert left == [("cancelled", 4096), ("completed", 3), ("completed", 12), ("completed", 3)]
    alone, _, beside = (
        t["figures"] for t in json.loads(saved.read_text())["trials"] if t["repeat"]
    )
    assert alone["lines_per_s"] == 12 / alone["duration_s"]
    assert beside["prompt_tokens"] > 110 and "lines_per_s" in beside
