"""With its mmproj file, a GGUF model sees and hears as the checkpoint that it was made from."""

import shutil

import numpy as np
import pytest
import torch

from dynamo_mm.cli.main import main
from dynamo_mm.errors import StartupError
from dynamo_mm.models.download import fetch_model
from dynamo_mm.models.registry import open_model
from tests.models.driver import Driver, edit_json, finish, image_part, picture, user, video_part
from tests.support.gguf_files import vocabulary, write_gguf
from tests.support.mmproj import RECORDS, converted, write_mmproj

_QWEN2 = {"size": {"shortest_edge": 3136, "longest_edge": 12845056}}
_QWEN3 = {
    "image_processor": {"size": {"shortest_edge": 65536, "longest_edge": 16777216}},
    "video_processor": {"size": {"shortest_edge": 4096, "longest_edge": 25165824}},
}
_POOLING = {"pooling_kernel_size": 3}
_GEMMA4 = {
    "image_processor": _POOLING | {"max_soft_tokens": 280},
    "video_processor": _POOLING | {"num_frames": 32},
}
_GEMMA3_TEXT = {"query_pre_attn_scalar": 32, "layer_types": ["sliding_attention"] * 3}
_LLAMA4_TEXT = {"attention_chunk_size": 8192, "floor_scale": 8192}
# What a file does not hold, as the published checkpoints have it: in config.json, and then in
# processor_config.json.
PUBLISHED = {
    "smolvlm": ({}, {"video_processor": {"num_frames": 64}}),
    "gemma3": ({"text_config": _GEMMA3_TEXT}, {}),
    "gemma4": ({"vision_config": _POOLING}, _GEMMA4),
    "gemma4_with_audio": (
        {"vision_config": _POOLING, "audio_config": {"attention_logit_cap": 50.0}},
        _GEMMA4,
    ),
    "qwen2_vl": ({}, {"image_processor": _QWEN2, "video_processor": _QWEN2}),
    "qwen2_5_vl": (
        {"vision_config": {"window_size": 112}},
        {"image_processor": _QWEN2, "video_processor": _QWEN2},
    ),
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5"), ({}, _QWEN3)),
    "pixtral": ({"text_config": {"sliding_window": None}}, {}),
    "llama4": ({"text_config": _LLAMA4_TEXT}, {"image_processor": {"max_patches": 16}}),
}
PICTURE = [user(image_part(150, 90), "What is it?")]


def merged(settings, changes):
    return settings | {
        key: merged(settings[key], value) if isinstance(value, dict) else value
        for key, value in changes.items()
    }


@pytest.fixture
def pair(checkpoint, tmp_path):
    """The original's folder, and the one that stands for its two files."""

    def make(family, change=lambda keys, tensors: None, kind="F32", keys=(), **text):
        original = shutil.copytree(checkpoint(family), tmp_path / "original")
        files = "config.json", "processor_config.json"
        for name, changes in zip(files, PUBLISHED.get(family, ()), strict=False):
            edit_json(original / name, lambda settings, given=changes: merged(settings, given))
        keys = {"general.name": "SmolVLM2 Video" if family == "smolvlm" else family} | dict(keys)
        model = write_gguf(family, original, tmp_path / "model.gguf", keys=keys, **text)
        change(*(towers := converted(family, original)))
        mmproj = write_mmproj(tmp_path / "mmproj.gguf", *towers, kind)
        return original, fetch_model(str(model), mmproj=str(mmproj))

    return make


def assert_alike(theirs, ours, messages, **options):
    wanted, prompt = (driver.prompt(messages, **options) for driver in (theirs, ours))
    np.testing.assert_equal(vars(prompt), vars(wanted))  # tokens, positions and pixels
    logits = theirs.logits(wanted)
    torch.testing.assert_close(ours.logits(prompt)[:, : logits.shape[1]], logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", RECORDS)
def test_prompts_pixels_and_logits_are_the_originals(family, pair):
    theirs, ours = map(Driver, pair(family))
    assert ours.model.modalities == theirs.model.modalities
    if "image" in ours.model.modalities:
        assert_alike(theirs, ours, PICTURE)
    if "video" in ours.model.modalities:
        assert_alike(theirs, ours, [user(video_part(12, 4), "What happens?")])
    if "audio" in ours.model.modalities:
        sound = np.random.default_rng(0).integers(-9000, 9000, 20_000, np.int16)
        wanted, rows = (
            finish(d.tower(d.adapter.process_audio(sound).tiles)) for d in (theirs, ours)
        )
        torch.testing.assert_close(rows, wanted, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen2_vl", "qwen2_5_vl"])
def test_older_files_have_their_mlps_swapped_and_fewer_keys(family, pair):
    def age(keys, tensors):
        for up in [name for name in tensors if "ffn_up" in name]:
            down = up.replace("ffn_up", "ffn_down")
            tensors[up], tensors[down] = tensors[down], tensors[up]
        keys["vision.feed_forward_length"] = 0
        keys.pop("vision.preproc_image_size", None)

    theirs, ours = map(Driver, pair(family, age))
    assert_alike(theirs, ours, PICTURE, **{"size": {"longest_edge": 64}} if "ide" in family else {})


def test_a_vocabulary_that_ends_before_the_placeholder_gets_one(checkpoint, pair):
    """As those of Gemma 3 and LLaVA may."""
    keys = vocabulary(checkpoint("gemma3"))
    tokens = keys["tokenizer.ggml.tokens"]
    at, last = tokens.index("<image_soft_token>"), len(tokens) - 1
    tokens[at] = "<unused0>"
    theirs, ours = map(Driver, pair("gemma3", keys=keys))
    wanted, prompt = theirs.prompt(PICTURE), ours.prompt(PICTURE)
    assert (prompt.token_ids == np.where(wanted.token_ids == at, last + 1, wanted.token_ids)).all()
    torch.testing.assert_close(
        ours.logits(prompt)[:, :-1], theirs.logits(wanted), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("family", ["qwen2_5_vl", "mistral3", "internvl"])
def test_a_packed_tower_stays_packed_and_verifies(family, pair, tmp_path, capsys):
    wide, packed = (
        open_model(f).weight_bytes("tower", torch.float32) for f in pair(family, kind="Q8_0")
    )
    assert packed < 0.7 * wide
    picture(90, 50).save(photo := tmp_path / "photo.png")
    flags = ["--model", tmp_path / "model.gguf", "--dtype", "float32", "--image", photo]
    assert main(["verify", "--text-tokens", "20", *map(str, flags)]) == 0, capsys.readouterr()


@pytest.mark.parametrize(
    ("family", "keys", "tensors", "cause"),
    [
        ("idefics3", {"projector_type": "resampler"}, {}, "'resampler', which is not supported"),
        ("idefics3", {"vision.projection_dim": 960}, {}, "for a model of width 960"),
        ("idefics3", {"vision.patch_size": "big"}, {}, "mmproj.gguf is malformed"),
        ("qwen2_vl", {"projector_type": "qwen3vl_merger"}, {}, "architecture 'qwen2vl'"),
        ("qwen3_vl", {"vision.is_deepstack_layers": [True, False, False]}, {}, "deepstack"),
        ("internvl", {}, {"v.blk.0.attn_q_norm.weight": np.ones(32, "f")}, "attn_q_norm"),
        ("llava", {}, {"mm.2.weight": np.ones((96, 64), "f")}, "for a model of width 96"),
        ("llava", {"vision.feature_layer": [1, 2]}, {}, "feature_layer"),
        ("gemma4_with_audio", {"audio.projector_type": "gemma3na"}, {}, "gemma3na"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_by_name(family, keys, tensors, cause, pair, tmp_path):
    with pytest.raises(StartupError, match=cause):
        pair(family, lambda own, named: (own.update(keys), named.update(tensors)))
    # Where it only lies beside the model, that serves as text.
    model = open_model(fetch_model(str(tmp_path / "model.gguf")))
    assert not model.modalities and cause in model.note
