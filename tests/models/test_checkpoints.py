import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from dynamo_mm.errors import StartupError
from dynamo_mm.models.config import TEXT_DEFAULTS, read_text_config
from dynamo_mm.models.registry import FAMILIES as KNOWN
from dynamo_mm.models.registry import open_model
from tests.models.driver import Driver, assert_matches, edit_json, finish, image_part, user
from tests.support.oracle import Oracle
from tests.support.tiny_mixtures import BARE_DECODERS
from tests.support.tiny_models import AUDIO_FAMILIES, FAMILIES, IMAGE_FAMILIES

QUESTION = [{"role": "user", "content": "Count the sheep, one after the other, until dawn."}]


@pytest.fixture
def copy(checkpoint, tmp_path):
    def make(family, **changes):
        directory = shutil.copytree(checkpoint(family), tmp_path / family)
        edit_json(directory / "config.json", lambda config: config | changes)
        return directory

    return make


def edit_weights(directory, change):
    path = directory / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors), path, metadata={"format": "pt"})


def test_every_family_has_a_checkpoint_in_the_tests():
    assert set(KNOWN) == {*FAMILIES, *AUDIO_FAMILIES, *BARE_DECODERS, "whisper"}  # real weights


@pytest.mark.parametrize("kind", TEXT_DEFAULTS)
def test_text_defaults_are_those_of_transformers(kind):
    expected = AutoConfig.for_model(kind).get_text_config()
    text = read_text_config({"sliding_window": None}, kind)
    assert text.rope["rope_theta"] == expected.rope_parameters["rope_theta"]
    for name in {*TEXT_DEFAULTS[kind], "num_key_value_heads"} - {"rope_theta"}:
        assert getattr(text, name, text.settings.get(name)) == getattr(expected, name), name


# transformers has no config class for Nemotron V2.
@pytest.mark.parametrize("family", sorted(set(IMAGE_FAMILIES) - {"NemotronH_Nano_VL_V2"}))
def test_vision_defaults_are_those_of_transformers(family):
    known = KNOWN[family]
    needed = {"model_type": "clip_vision_model"} if "llava" in family else {}
    if family == "nemotron_h_omni":
        needed = {"video_temporal_patch_size": known.defaults["video_temporal_patch_size"]}
    if family == "pixtral":
        needed = {"model_type": "pixtral"}
    if family.startswith("qwen3_5"):
        needed = {"deepstack_visual_indexes": []}  # which its tower lacks
    kind = {"pixtral": "llava", "gemma4_with_audio": "gemma4"}.get(family, family)
    expected = AutoConfig.for_model(kind, vision_config=needed)
    for config, defaults in (
        (expected, known.defaults),
        (expected.vision_config, known.vision_defaults),
    ):
        assert json.dumps({name: getattr(config, name) for name in defaults}) == json.dumps(
            defaults
        )
    assert expected.text_config.model_type.removesuffix("_text") == known.text_type


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": {"type": "linear", "factor": 4.0}},
        {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
        {
            "rope_scaling": {
                "rope_type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 1024,
            }
        },
        {
            "rope_scaling": {
                "rope_type": "llama3",
                "factor": 8.0,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                "original_max_position_embeddings": 32,
            }
        },
        {"rope_scaling": None},
    ],
)
def test_rope_in_the_older_spelling(changes, copy):
    directory = copy("llama", rope_parameters=None, rope_theta=500.0, **changes)
    assert_matches(Driver(directory), Oracle(directory), QUESTION)


def test_a_folder_with_weights_in_another_format_says_so(copy):
    directory = copy("llama")
    (directory / "model.safetensors").rename(directory / "model.gguf")
    with pytest.raises(StartupError, match="has no weights in safetensors files"):
        open_model(directory)


def test_llama_with_biases_in_shards(copy):
    directory = copy("llama", attention_bias=True, mlp_bias=True)
    model = AutoModelForCausalLM.from_pretrained(directory)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data = torch.linspace(-1, 1, len(parameter))
    (directory / "model.safetensors").unlink()
    model.save_pretrained(directory, max_shard_size="200KB")
    assert len(list(directory.glob("*.safetensors"))) > 1
    assert_matches(Driver(directory), Oracle(directory), QUESTION)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl"])
def test_qwen_in_the_layout_of_the_hub(family, copy, driver):
    directory = copy(family)

    def flatten(config):
        text = config.pop("text_config")
        rope = text.pop("rope_parameters")
        del text["layer_types"], config["vision_config"]["rope_parameters"]
        older = {"type": "mrope", "mrope_section": rope["mrope_section"]}
        unused = {"sliding_window": 32, "use_sliding_window": False}
        return text | config | unused | {"rope_scaling": older, "rope_theta": rope["rope_theta"]}

    edit_json(directory / "config.json", flatten)
    (directory / "processor_config.json").unlink()
    settings = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4}
    settings |= {"min_pixels": 256, "max_pixels": 4096}
    (directory / "preprocessor_config.json").write_text(json.dumps(settings))
    template = directory / "chat_template.jinja"
    template.with_suffix(".json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    messages = [user(image_part(90, 50))]
    older, newer = Driver(directory), driver(family)
    assert torch.equal(older.logits(older.prompt(messages)), newer.logits(newer.prompt(messages)))


@pytest.mark.parametrize(
    ("family", "dropped", "published"),
    [
        (
            "gemma3_text",
            ("rope_parameters", "layer_types"),
            {
                "rope_theta": 700.0,
                "rope_local_base_freq": 50.0,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "sliding_window_pattern": 2,
            },
        ),
        ("gemma4_text", ("per_layer_config",), {"global_head_dim": 32}),
    ],
)
def test_gemma_in_the_spelling_of_the_hub(family, dropped, published, copy):
    directory = copy(family)
    edit_json(
        directory / "config.json",
        lambda config: {k: v for k, v in config.items() if k not in dropped} | published,
    )
    assert_matches(Driver(directory), Oracle(directory), QUESTION)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("family", ["qwen2_5_vl", "llava_next", "internvl"])
def test_both_generations_of_tensor_names(family, nested, copy, checkpoint):
    directory = copy(family)

    def rename(name):
        name = re.sub(r"^(model\.|language_model\.)*", "", name).replace("vision_model.", "")
        is_text = name.startswith(("layers", "embed_tokens", "norm"))
        if nested:
            return "model." * ("lm_head" not in name) + "language_model." * is_text + name
        name = "model." * is_text + name
        if family == "llava_next":
            name = name.replace("vision_tower.", "vision_tower.vision_model.")
        is_wrapped = (is_text or "lm_head" in name) and "qwen" not in family
        return "language_model." * is_wrapped + name

    edit_weights(directory, lambda tensors: {rename(name): t for name, t in tensors.items()})
    assert open_model(directory).identity == open_model(checkpoint(family)).identity


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]}, "T5.*not a dec"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "count of labels is 2"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"layer_types": ["sliding_attention"] * 3, "sliding_window": 64}, "sliding_attention"),
        ({"layer_types": ["linear_attention"]}, "linear_attention"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "longrope"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "relu"}, "relu"),
        ({"num_hidden_layers": 4}, "no tensor layers.3"),
        ({"intermediate_size": 100}, r"shape \(96, 64\)"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(changes, cause, copy):
    with pytest.raises(StartupError, match=cause):
        open_model(copy("llama", **changes))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_truncated_or_missing_file_is_named(name, copy):
    path = copy("llama") / name
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(StartupError, match=path.suffix[1:]):
        open_model(path.parent)
    path.unlink()
    with pytest.raises(StartupError, match=name):
        open_model(path.parent)


def test_identity_follows_the_weights_and_not_the_folder(copy, checkpoint):
    directory, original = copy("smolvlm"), open_model(checkpoint("smolvlm")).identity
    assert open_model(directory).identity == original
    name = "model.text_model.layers.1.self_attn.v_proj.weight"
    edit_weights(directory, lambda tensors: tensors | {name: tensors[name] * 1.001})
    assert open_model(directory).identity != original


def test_generation_settings(copy):
    directory = copy("llama")
    settings = {"eos_token_id": [5, 7], "temperature": 0.7, "top_k": None, "max_length": 20}
    (directory / "generation_config.json").write_text(json.dumps(settings))
    assert open_model(directory).generation_defaults == {"temperature": 0.7}


def test_stop_tokens_outlive_a_stale_config(copy):
    directory = copy("llama")
    tokenizer = open_model(directory).load_tokenizer()
    text_end, start, turn_end = tokenizer.encode("<|endoftext|><|im_start|><|im_end|>")

    def stops(generation, config):
        (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": generation}))
        edit_json(directory / "config.json", lambda given: given | {"eos_token_id": config})
        return open_model(directory).stop_token_ids(tokenizer)

    assert stops([5, 7], start) == (5, 7, turn_end, start)
    assert stops(text_end, 2) == (text_end, turn_end)  # 2 is a character here
    assert stops(None, 2) == (2, turn_end)
    assert stops(10**6, None) == (turn_end,)
    tokenizer.eos_token = "<|endoftext|>"  # now only the template knows how a turn ends
    assert stops(None, None) == (text_end, turn_end)
    tokenizer.chat_template = None
    assert stops(None, None) == (text_end,)


@pytest.mark.parametrize("family", ["qwen3", "smolvlm", "qwen3_vl"])
def test_weight_bytes_cover_the_checkpoint(family, checkpoint):
    model, stored = open_model(checkpoint(family)), checkpoint(family) / "model.safetensors"
    counted = sum(model.weight_bytes(part, torch.float32) for part in ("decoder", "tower"))
    assert counted == sum(tensor.nbytes for tensor in load_file(stored).values())


@pytest.mark.parametrize("family", IMAGE_FAMILIES)
def test_random_weights_need_only_the_config(family, checkpoint, driver, tmp_path):
    shutil.copy(checkpoint(family) / "config.json", tmp_path)
    model, real = open_model(tmp_path, random_weights=True), driver(family)
    model.load_decoder(real.kernels)
    prompt = real.prompt([user(image_part(64, 48))])
    rows = torch.cat(finish(model.load_tower(real.kernels)(prompt.tiles)))
    assert rows.shape == (sum(prompt.tile_rows), model.shape.embedding_width)
    assert 0 < rows.std() < 100


def test_a_worker_loads_its_weights_without_importing_transformers(checkpoint):
    script = """
import pathlib, sys
from dynamo_mm.models.download import fetch_model
assert "torch" not in sys.modules
import torch
from dynamo_mm.kernels import Kernels
from dynamo_mm.models.registry import open_model
kernels = Kernels(torch.device("cpu"), torch.float32, "")
for name in sys.argv[1:]:
    model = open_model(fetch_model(name))
    parts = model.load_decoder(kernels), model.load_tower(kernels)
    assert name + "/model.safetensors" not in pathlib.Path("/proc/self/maps").read_text()
    assert not {"transformers", "torch._dynamo"} & set(sys.modules), name
"""
    # Mistral 3's rope is YaRN, whose frequencies transformers computes.
    directories = [checkpoint(family) for family in IMAGE_FAMILIES if family != "mistral3"]
    subprocess.run([sys.executable, "-c", script, *directories], check=True)
