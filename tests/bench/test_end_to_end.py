import json

from tests.bench.scripted import run_bench
from tests.support.local import local_deployment
from tests.support.tiny_models import build_tiny


def test_our_server_answers_text_image_video_and_chat_workloads_in_full(tmp_path):
    saved = tmp_path / "r.json"
    workloads = ["decode_1", "image_again", "video_1", "chat"]
    with local_deployment(build_tiny("smolvlm", tmp_path / "model")) as deployment:
        status = run_bench(*workloads, "--url", deployment.url, "--repeats", 1, "--output", saved)
    assert status == 0
    measured = [trial for trial in json.loads(saved.read_text())["trials"] if trial["repeat"]]
    assert [trial["workload"] for trial in measured] == workloads
    assert all(trial["figures"]["short_answers"] == 0 for trial in measured)
