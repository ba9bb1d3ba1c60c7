import pytest

from tests.support.gguf_files import write_gguf


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DYNAMO_MM_CACHE", str(tmp_path / "derived"))


@pytest.fixture
def tiny_gguf(checkpoint, tmp_path):
    def write(family="llama", kind="F32", name="model.gguf", **options):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        return write_gguf(family, checkpoint(family), tmp_path / name, kind, **options)

    return write
