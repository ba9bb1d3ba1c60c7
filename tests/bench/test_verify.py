"""`dynamo-mm verify` passes a model that we run as transformers does, and no other."""

import json
import shutil

import pytest
import safetensors.torch

from dynamo_mm.bench.verify.reference import Reference
from dynamo_mm.cli.main import main
from dynamo_mm.models.registry import Model
from tests.api.client import picture
from tests.support.oracle import one_thread


@pytest.fixture
def verify(capsys):
    def run(directory, *flags):
        with one_thread():
            status = main(["verify", "--model", str(directory), *map(str, flags)])
        return status, "".join(capsys.readouterr())

    return run


@pytest.fixture
def photo(tmp_path):
    picture(0).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


@pytest.fixture
def misread(checkpoint, tmp_path, monkeypatch):
    """A copy to spoil, while transformers goes on reading the original."""

    def copy(family):
        original = checkpoint(family)
        monkeypatch.setattr(
            "dynamo_mm.bench.verify.comparison.Reference", lambda _: Reference(original)
        )
        return shutil.copytree(original, tmp_path / "copy")

    return copy


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl", "llava_next", "llama4"])
def test_a_family_agrees_on_a_picture(verify, checkpoint, photo, family):
    status, text = verify(checkpoint(family), "--dtype", "float32", "--image", photo)
    assert status == 0, text
    assert "the same at 16 of 16" in text


@pytest.mark.parametrize("family", ["qwen3", "qwen2_audio", "nemotron_h_omni"])
def test_a_family_agrees_on_text(verify, checkpoint, family):
    status, text = verify(checkpoint(family), "--dtype", "float32")
    assert status == 0, text


def test_a_model_without_a_template_gets_plain_text(verify, checkpoint, tmp_path):
    directory = shutil.copytree(checkpoint("llama"), tmp_path / "base")
    (directory / "chat_template.jinja").unlink()
    assert verify(directory, "--text-tokens", 60)[0] == 0
    assert verify(directory, "--text-tokens", 60, "--tolerance", 1e-12)[0] == 1


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_misread_setting_fails(verify, misread, dtype):
    directory = misread("llama")
    assert verify(directory, "--dtype", dtype)[0] == 0
    config = json.loads((directory / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] *= 2
    (directory / "config.json").write_text(json.dumps(config))
    status, text = verify(directory, "--dtype", dtype)
    assert (status, "tokens are equal" in text, "DOES NOT agree" in text) == (1, True, True)


def test_a_wrong_tower_fails_only_with_a_picture(verify, misread, photo):
    file = misread("smolvlm") / "model.safetensors"
    tensors = safetensors.torch.load_file(file)
    name = next(name for name in tensors if name.endswith("patch_embedding.weight"))
    safetensors.torch.save_file(tensors | {name: tensors[name].flip(1)}, file)  # as BGR
    status, text = verify(file.parent, "--dtype", "float32")
    assert (status, "only with --image" in text) == (0, True)
    assert verify(file.parent, "--dtype", "float32", "--image", photo)[0] == 1


def test_another_prompt_fails_and_is_shown(verify, checkpoint, monkeypatch):
    load = Model.load_tokenizer

    def with_another_template(model):
        tokenizer = load(model)
        tokenizer.chat_template = "Z" + tokenizer.chat_template
        return tokenizer

    monkeypatch.setattr(Model, "load_tokenizer", with_another_template)
    status, text = verify(checkpoint("llama"))
    assert (status, "From token 0 on, we have ['Z'" in text) == (1, True)


def test_what_cannot_be_compared_is_named(verify, checkpoint, photo):
    for family, flags, cause in [
        ("llama", ["--image", photo], "takes no images"),
        ("smolvlm", ["--image", photo.with_name("none.png")], "cannot read"),
        ("smolvlm", ["--image", __file__], "test_verify.py: "),
        ("llama", ["--text-tokens", 5000], "lower --text-tokens"),
        ("NemotronH_Nano_VL_V2", [], "transformers cannot run this model"),
    ]:
        status, text = verify(checkpoint(family), *flags)
        assert (status, cause in text) == (1, True), text
