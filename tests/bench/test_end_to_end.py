import json

from tests.bench.scripted import run_bench
from tests.support.local import local_deployment
from tests.support.lora import give_adapter, write_adapter
from tests.support.pdfs import coloured_pdf
from tests.support.tiny_models import build_tiny


def test_our_server_answers_text_image_video_and_chat_workloads_in_full(tmp_path):
    saved = tmp_path / "r.json"
    workloads = ["decode_1", "image_again", "video_1", "chat", "prefill", "photo", "perplexity"]
    with local_deployment(build_tiny("smolvlm", tmp_path / "model")) as deployment:
        status = run_bench(*workloads, "--url", deployment.url, "--repeats", 1, "--output", saved)
    assert status == 0
    measured = [trial for trial in json.loads(saved.read_text())["trials"] if trial["repeat"]]
    assert [trial["workload"] for trial in measured] == workloads
    assert all(trial["figures"]["short_answers"] == 0 for trial in measured)


def test_our_server_answers_pages_predictions_receipts_and_adapters(tmp_path, checkpoint):
    (document := tmp_path / "a.pdf").write_bytes(coloured_pdf(2))
    workloads = ["pages", "prediction", "receipt", "adapters", "--document", document]
    with local_deployment(checkpoint("smolvlm"), engine={"enable_lora": True}) as deployment:
        for seed, name in enumerate("ab"):
            adapter = write_adapter(checkpoint("smolvlm"), tmp_path / name, seed)
            give_adapter(deployment, name, adapter)
        assert run_bench(*workloads, "--url", deployment.url, "--repeats", 1) == 0
        stats = deployment.stats()["aggregated"]
    assert stats["adapters_loaded"] == 2 and stats["accepted_tokens"]
