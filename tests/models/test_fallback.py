"""Architectures without a family, through their transformers classes."""

import shutil
from types import SimpleNamespace

import pytest
import torch

from dynamo_mm.errors import StartupError
from dynamo_mm.models.download import fetch_model
from dynamo_mm.models.fallback import attention
from dynamo_mm.models.registry import FAMILIES, open_model
from tests.models.driver import Driver, assert_matches, edit_json, image_part, user
from tests.models.test_checkpoints import QUESTION, edit_weights
from tests.support.oracle import Oracle
from tests.support.tiny_others import SERVED_IMAGES, SERVED_TEXT


@pytest.mark.parametrize("kind", SERVED_TEXT)
def test_text(kind, driver, oracle):
    assert "fallback" in driver(kind).model.note
    assert_matches(driver(kind), oracle(kind), QUESTION)


@pytest.mark.parametrize("kind", SERVED_IMAGES)
def test_images(kind, driver, oracle):
    assert_matches(driver(kind), oracle(kind), [user(image_part(90, 50), "What is it?")])
    two = [user("Is", image_part(70, 41, 1), "like", image_part(20, 33, 2), "?")]
    assert_matches(driver(kind), oracle(kind), two)


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("kind", ["gpt2", "gemma2", "deepseek_v3", "glm4v"])
def test_bfloat16_stays_close(kind, quantization, checkpoint, driver):
    prompt = driver(kind).prompt([user(image_part(64, 48))] if kind in SERVED_IMAGES else QUESTION)
    expected = driver(kind).logits(prompt)
    error = Driver(checkpoint(kind), torch.bfloat16, quantization).logits(prompt, 13) - expected
    assert error.norm() < 0.1 * expected.norm()


def test_real_gpt2():
    directory = fetch_model("openai-community/gpt2")
    oracle, model = Oracle(directory), Driver(directory)
    for tokenizer in (oracle.tokenizer, model.tokenizer):
        tokenizer.chat_template = "{{ messages[0].content }}"
    assert_matches(model, oracle, QUESTION, [5], 5e-3)
    prompt = model.prompt([{"role": "user", "content": "One, two, three, four,"}])
    (logits,) = Driver(directory, torch.bfloat16).logits(prompt, last=1)
    assert model.tokenizer.decode(logits.argmax()) == " five"


def test_windows_get_their_own_cache_group(driver):
    assert [(g.window, g.layers) for g in driver("gemma2").model.shape.caches] == [(0, 1), (19, 2)]


def test_the_context_ends_where_positions_would_depend_on_the_batch(driver):
    assert driver("phi3").model.shape.max_positions == 1024


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("gpt_oss", "takes s_aux"),
        ("bloom", "BloomForCausalLM is not supported"),
        ("mamba", "layers"),
        ("lfm2", "of the kind conv"),
    ],
)
def test_what_our_attention_cannot_do_is_refused_from_the_config(kind, cause, checkpoint):
    with pytest.raises(StartupError, match=cause):
        open_model(checkpoint(kind))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_lost_window_fails_the_check_though_it_is_longer_than_the_input(
    dtype, checkpoint, tmp_path, monkeypatch
):
    directory = shutil.copytree(checkpoint("starcoder2"), tmp_path / "copy")
    edit_json(directory / "config.json", lambda config: config | {"sliding_window": 2048})
    Driver(directory, dtype)
    masks = attention.AttentionMaskInterface._global_mapping
    monkeypatch.setitem(masks, "dynamo_mm", lambda **_: attention.Reach())
    with pytest.raises(StartupError, match="on text, in chunks"):
        Driver(directory, dtype)


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_pictures_that_enter_in_another_way_fail_the_check(family, checkpoint, monkeypatch):
    """One adds rows to deeper layers, and in the other they see ahead."""
    monkeypatch.delitem(FAMILIES, family)
    model, kernels = open_model(checkpoint(family)), Driver(checkpoint("llama")).kernels
    with pytest.raises(StartupError, match="on a picture"):
        model.load_decoder(kernels)


def test_a_processor_that_tiles_a_picture_by_its_company_is_refused(checkpoint):
    with pytest.raises(StartupError, match="does more to a prompt"):
        Driver(checkpoint("llava_onevision"))


def test_ranks_and_quantized_checkpoints_are_refused(checkpoint, tmp_path):
    directory = shutil.copytree(checkpoint("olmo2"), tmp_path / "copy")
    with pytest.raises(StartupError, match="Olmo2ForCausalLM cannot be sharded"):
        open_model(directory).shard(SimpleNamespace(size=2))
    packed = {"quantization_config": {"quant_method": "gptq", "bits": 4}}
    edit_json(directory / "config.json", lambda config: config | packed)
    with pytest.raises(StartupError, match="only a family reads a quantized checkpoint"):
        open_model(directory)


def test_a_missing_tensor_is_not_made_up(checkpoint, tmp_path):
    directory = shutil.copytree(checkpoint("olmo2"), tmp_path / "copy")
    edit_weights(directory, lambda own: {k: v for k, v in own.items() if "1.mlp.up" not in k})
    with pytest.raises(StartupError, match=r"no tensor model\.layers\.1\.mlp\.up_proj"):
        Driver(directory)


@pytest.mark.parametrize("kind", ["olmo2", "homemade"])
def test_a_checkpoints_own_code_never_runs(kind, checkpoint, tmp_path):
    directory, trace = shutil.copytree(checkpoint("olmo2"), tmp_path / "copy"), tmp_path / "ran"
    (directory / "own.py").write_text(f"open({str(trace)!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(directory / "config.json", lambda c: c | {"model_type": kind, "auto_map": classes})
    if kind == "homemade":
        with pytest.raises(StartupError, match="own code never runs"):
            open_model(directory)
    else:
        Driver(directory)
    assert not trace.exists()
