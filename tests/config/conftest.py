import pytest

from dynamo_mm.cli import serve
from dynamo_mm.config.models import read_server


@pytest.fixture
def configure(monkeypatch):
    for name in ("DYNAMO_MM_API_KEY", "VLLM_API_KEY", "VLLM_CPU_KVCACHE_SPACE"):
        monkeypatch.delenv(name, raising=False)

    def parse(*words):
        args = serve.parse([str(word) for word in words])
        return read_server(vars(args), args.lists_of_models)

    return parse


@pytest.fixture
def write(tmp_path):
    def write_file(content, name="engine.yaml"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file
