import json
from pathlib import Path

import pytest
from huggingface_hub.errors import LocalEntryNotFoundError

from dynamo_mm.errors import StartupError
from dynamo_mm.models import download
from dynamo_mm.models.download import fetch_model

NAME = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


def test_a_model_on_disk_needs_no_network(monkeypatch):
    directory = fetch_model(NAME)
    attempts = []
    for name in ("socket.socket.connect", "socket.getaddrinfo"):
        monkeypatch.setattr(name, lambda *arguments, **_: attempts.append(arguments))
    monkeypatch.setattr("huggingface_hub.HfApi.repo_info", lambda *a, **_: attempts.append(a))
    assert fetch_model(NAME) == directory
    assert fetch_model(str(directory)) == directory.resolve()
    assert not attempts


def test_an_interrupted_download_goes_on(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "tokenizer_config.json").write_text("{}")
    (tmp_path / "model-1.safetensors").touch()
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))

    def snapshot(name, *, local_files_only, allow_patterns, **_):
        missing = Path("model-2.safetensors")
        if not local_files_only and any(map(missing.match, allow_patterns)):
            (tmp_path / missing).touch()
        return str(tmp_path)

    monkeypatch.setattr(download, "snapshot_download", snapshot)
    assert (fetch_model("some/model") / "model-2.safetensors").exists()


def test_a_missing_model_is_one_line(tmp_path, monkeypatch):
    def snapshot(*_, **__):
        raise LocalEntryNotFoundError("Not found.\nMore advice.")

    monkeypatch.setattr(download, "snapshot_download", snapshot)
    with pytest.raises(StartupError, match=r"\Amodel 'some/model' .*: Not found\.\Z"):
        fetch_model("some/model")
    with pytest.raises(StartupError, match=r"is not a folder\Z"):
        fetch_model(str(tmp_path / "absent"))
