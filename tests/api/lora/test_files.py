"""What cannot be applied is refused by name."""

import json
from dataclasses import fields

import pytest
from peft import LoraConfig

from dynamo_mm.control.adapter_files import read_listed, read_requested
from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.models.loading.lora import peft_files
from dynamo_mm.models.loading.lora.peft_files import read_adapter
from dynamo_mm.models.registry import open_model
from tests.support.lora import write_adapter
from tests.support.packing import Gptq, pack


def read(model_dir, adapter):
    files, model = read_listed("a", str(adapter)), open_model(model_dir, settings_only=True)
    return read_adapter(files.config, files.weights, model.adaptable_layers())


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "bias"),
        ({"targets": ["embed_tokens", "q_proj"]}, "embed_tokens"),
        ({"targets": ["lm_head"]}, "lm_head"),
        ({"init_lora_weights": "pissa"}, "pissa"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_peft_can_do_beyond_linear_layers(checkpoint, tmp_path, settings, cause):
    write_adapter(checkpoint("qwen2"), tmp_path, **settings)
    with pytest.raises(StartupError, match=cause):
        read(checkpoint("qwen2"), tmp_path)


def test_an_adapter_of_another_model(checkpoint, tmp_path):
    with pytest.raises(StartupError, match=r"k_proj of \(64, 64\), but the model's is \(32, 64\)"):
        read(checkpoint("llama"), write_adapter(checkpoint("qwen3"), tmp_path))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [({"r": 5}, "rank 4"), ({"target_modules": ["q_proj"]}, "leave out"), ({"r": []}, "rank")],
)
def test_a_config_that_disagrees_with_its_tensors(checkpoint, tmp_path, edit, cause):
    file = write_adapter(checkpoint("llama"), tmp_path) / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | edit))
    with pytest.raises(StartupError, match=cause):
        read(checkpoint("llama"), tmp_path)


def test_a_key_that_peft_ignores_is_ignored(checkpoint, tmp_path, caplog):
    file = write_adapter(checkpoint("llama"), tmp_path) / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"unsloth_training_method": "lora"}))
    assert len(read(checkpoint("llama"), tmp_path).layers) == 21
    assert "['unsloth_training_method']" in caplog.text
    assert {field.name for field in fields(LoraConfig)} <= peft_files._KNOWN


def test_a_cut_file(checkpoint, tmp_path):
    file = write_adapter(checkpoint("llama"), tmp_path) / "adapter_model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(StartupError, match="safetensors cannot be read"):
        read(checkpoint("llama"), tmp_path)


def test_a_frontend_checks_one_against_a_quantized_checkpoint(checkpoint, tmp_path):
    packed, _ = pack(checkpoint("llama"), tmp_path, Gptq())
    assert len(read(packed, write_adapter(checkpoint("llama"), tmp_path / "a")).layers) == 21


def test_a_request_may_name_only_the_allowed_folder(checkpoint, tmp_path):
    outside, allowed = write_adapter(checkpoint("llama"), tmp_path / "outside"), tmp_path / "in"
    allowed.mkdir()
    (allowed / "link").symlink_to(outside)
    for path in ("../outside", str(outside), "link", "a\0b"):
        with pytest.raises(RequestError, match="outside --allowed-lora-path"):
            read_requested(path, allowed)
    assert read_requested("outside", tmp_path).weights
