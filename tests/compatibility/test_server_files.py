"""The server and key files of the manual at 759fedb open whole."""

from pathlib import Path

from dynamo_mm.cli import serve
from dynamo_mm.config.api_keys import ApiKey, digest_of, read_api_keys
from dynamo_mm.config.models import read_server

RELEASE = Path(__file__).with_name("release_759fedb")


def test_a_server_file_and_its_keys(monkeypatch):
    monkeypatch.chdir(RELEASE)
    args = serve.parse(["--config", "server.yaml"])
    config = read_server(vars(args), args.lists_of_models)
    assert {model.name: list(model.roles) for model in config.models} == {
        "vision": ["prefill", "decode"],
        "search": ["aggregated"],
    }
    assert config.frontend.host == "0.0.0.0"
    assert read_api_keys(config.frontend.api_keys) == {
        digest_of("change-me"): ApiKey("operators", admin=True),
        digest_of("secret"): ApiKey("support", 2, 600, models=("vision",)),
    }
