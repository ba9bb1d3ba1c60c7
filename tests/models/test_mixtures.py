"""Llama 4 and Nemotron in the settings and spellings that their tiny checkpoints leave out."""

import json
import shutil

import pytest
import torch
import transformers as tf

from dynamo_mm.errors import StartupError
from dynamo_mm.models.families import llama4_text, nemotron_h
from dynamo_mm.models.registry import open_model
from tests.models.driver import (
    BLOCK_SIZE,
    Driver,
    assert_matches,
    edit_json,
    image_part,
    user,
    video_part,
)
from tests.support import tiny_mixtures
from tests.support.oracle import Oracle

CHAT = [user(image_part(64, 48), "What is it?")]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 16.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 1.0,
    "original_max_position_embeddings": 32,
}


@pytest.mark.parametrize(
    ("defaults", "config_class"),
    [(llama4_text.DEFAULTS, tf.Llama4TextConfig), (nemotron_h.DEFAULTS, tf.NemotronHConfig)],
)
def test_text_defaults_are_those_of_transformers(defaults, config_class):
    config = config_class()
    assert json.dumps({name: getattr(config, name) for name in defaults}) == json.dumps(defaults)


@pytest.mark.parametrize(
    "changes",
    [
        {"interleave_moe_layer_step": 1, "rope_parameters": LLAMA3_ROPE},
        {"use_qk_norm": False, "num_experts_per_tok": 2, "attn_temperature_tuning": False},
    ],
    ids=["experts throughout and scaled rope", "two experts and plain attention"],
)
def test_other_llama4_settings(changes, tmp_path):
    directory = tiny_mixtures.llama4(tmp_path, **changes)
    assert_matches(Driver(directory), Oracle(directory), CHAT)


def test_llama4s_attention_chunks_need_not_be_whole_blocks(tmp_path):
    directory = tiny_mixtures.llama4(tmp_path, attention_chunk_size=BLOCK_SIZE + 5)
    assert_matches(Driver(directory), Oracle(directory), CHAT, chunks=(10**6, 13, 1))


def test_nemotron_omni_in_nvidias_spelling(checkpoint, driver, tmp_path):
    directory = shutil.copytree(checkpoint("nemotron_h_omni"), tmp_path / "model")
    name = "NemotronH_Nano_Omni_Reasoning_V3"
    edit_json(directory / "config.json", lambda config: tiny_mixtures.as_published(config, name))
    chat = [user(image_part(64, 48), video_part(20, 10))]
    ours, native = Driver(directory), driver("nemotron_h_omni")
    assert torch.equal(ours.logits(ours.prompt(chat)), native.logits(native.prompt(chat)))


@pytest.mark.parametrize(
    ("part", "changes", "cause"),
    [
        ("llm_config", {"moe_latent_size": 16}, "moe_latent_size"),
        ("llm_config", {"hybrid_override_pattern": "M-M-M-"}, "Mamba and attention"),
        ("vision_config", {"min_num_patches": 1024}, "min_num_patches"),
        ("vision_config", {"args": {"model": "vit_large_patch16_224"}}, "vision model"),
    ],
)
def test_another_nemotron_under_v2s_name_is_refused(part, changes, cause, checkpoint, tmp_path):
    shutil.copy(checkpoint("NemotronH_Nano_VL_V2") / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config | {part: config[part] | changes})
    with pytest.raises(StartupError, match=cause):
        open_model(tmp_path, random_weights=True)
