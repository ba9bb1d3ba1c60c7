"""Tiny checkpoints of the families whose decoders have experts or a recurrent state."""

import json
import shutil
from functools import partial

import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from tests.support import tiny_models as tiny

ATTENTION_CHUNK = 32
STATISTICS = {"norm_mean": [*OPENAI_CLIP_MEAN], "norm_std": [*OPENAI_CLIP_STD]}
NATIVE = "native"  # V2's weights again, in a subfolder that transformers can load


def llama4(directory, **text_changes):
    """Tiles are 32 pixels and 16 rows, at most 4 and an overview. It has the real chat template."""
    special = ["image", "image_start", "image_end", "patch", "tile_x_separator", "tile_y_separator"]
    special += ["begin_of_text", "header_start", "header_end", "eot"]
    tokenizer = tiny._tokenizer([f"<|{name}|>" for name in special], eos="<|eot|>")
    tokenizer.bos_token = "<|begin_of_text|>"
    images = tf.Llama4ImageProcessor(size={"height": 32, "width": 32}, max_patches=4)
    text = tiny._text_config(
        tokenizer,
        head_dim=16,
        num_hidden_layers=4,
        intermediate_size=32,
        intermediate_size_mlp=96,
        num_local_experts=4,
        interleave_moe_layer_step=2,
        no_rope_layer_interval=3,
        attention_chunk_size=ATTENTION_CHUNK,
        floor_scale=8,
    )
    widths = dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 48)
    config = tf.Llama4Config(
        text_config=text | text_changes,
        vision_config=tiny._vision_config(intermediate_size=128, **widths),
        image_token_index=tokenizer.convert_tokens_to_ids("<|patch|>"),
    )
    model = _random(tf.Llama4ForConditionalGeneration, config)
    return _save(model, tf.Llama4Processor(images, tokenizer, patch_size=4), directory)


def nemotron_omni(directory, **text_changes):
    """A row covers 8 x 8 pixels. An image has 4 to 64 rows, and a pair of frames about 16."""
    tokenizer = tiny._tokenizer(["<img>", "</img>", "<image>"])
    text = tiny._text_config(
        tokenizer,
        model_type="nemotron_h",
        num_hidden_layers=6,
        hybrid_override_pattern="ME*M-*",
        head_dim=16,
        mamba_num_heads=4,
        mamba_head_dim=8,
        n_groups=2,
        ssm_state_size=8,
        chunk_size=24,
        n_routed_experts=4,
        moe_intermediate_size=32,
        moe_shared_expert_intermediate_size=48,
        routed_scaling_factor=0.7,
    )
    vision = {"model_type": "radio", "hidden_size": 32, "patch_size": 4, "max_img_size": 48}
    vision |= {"num_hidden_layers": 2, "num_attention_heads": 2, "video_temporal_patch_size": 2}
    config = tf.NemotronH_Omni_Reasoning_V3_Config(
        text_config=text | text_changes,
        vision_config=vision,
        vision_hidden_size=32,
        projector_hidden_size=48,
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
    )
    budgets = {"min_num_patches": 16, "max_num_patches": 256}
    processor = tf.NemotronH_Omni_Reasoning_V3Processor(
        tf.NemotronH_Omni_Reasoning_V3ImageProcessor(patch_size=4, **budgets),
        tf.NemotronH_Omni_Reasoning_V3VideoProcessor(
            patch_size=4, video_target_num_patches=64, **STATISTICS
        ),
        tokenizer,
        tf.ParakeetFeatureExtractor(),
        chat_template=tiny._template(tiny._CHATML, image="<image>\n", video="<video>\n"),
    )
    return _save(_random(tf.NemotronH_Omni_Reasoning_V3, config), processor, directory)


def nemotron_v2(directory):
    """In the layout of NVIDIA's files. Tiles are 32 pixels and 16 rows, at most 4 and one more."""
    native = nemotron_omni(directory / NATIVE, hybrid_override_pattern="M-*M-*")
    tensors = {name: t.clone() for name, t in load_file(native / "model.safetensors").items()}
    for name in tensors:
        if "layer_scale" in name:
            tensors[name].fill_(1)
    save_file(tensors, native / "model.safetensors", {"format": "pt"})
    kept = {n: t for n, t in tensors.items() if "layer_scale" not in n and "video" not in n}
    save_file(kept, directory / "model.safetensors")
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        shutil.copy(native / name, directory)

    config, tokens = (
        json.loads((native / name).read_text()) for name in ("config.json", "tokenizer_config.json")
    )
    files = {
        "config.json": as_published(config, "NemotronH_Nano_VL_V2") | {"force_image_size": 32},
        "tokenizer_config.json": tokens | {"processor_class": "NemotronNanoVLV2Processor"},
        "preprocessor_config.json": STATISTICS
        | {"image_processor_type": "NemotronNanoVLV2ImageProcessor", "max_num_tiles": 4},
    }
    for name, content in files.items():
        (directory / name).write_text(json.dumps(content))
    return directory


def as_published(native, name):
    """A config of transformers' class, in the spelling of NVIDIA's checkpoints."""
    text, vision = dict(native["text_config"]), native["vision_config"]
    letters = {"linear_attention": "M", "full_attention": "*", "mlp": "-", "moe": "E"}
    text["hybrid_override_pattern"] = "".join(map(letters.get, text.pop("layers_block_type")))
    text["time_step_limit"] = [0.0, float("inf")]
    args = {"model": "vit_huge_patch16_224", "cpe_max_size": vision["max_img_size"]}
    args |= {"teachers": [{"name": letter} for letter in "abcd"], "cls_token_per_teacher": True}
    sizes = ("hidden_size", "num_hidden_layers", "num_attention_heads", "patch_size")
    return STATISTICS | {
        "architectures": [name],
        "model_type": name,
        "auto_map": {"AutoConfig": f"configuration.{name}_Config"},
        "ps_version": "v2",
        "projector_hidden_size": native["projector_hidden_size"],
        "llm_config": text,
        "vision_config": {"args": args | {"register_multiple": 10}} | {n: vision[n] for n in sizes},
    }


def _random(model_class, config):
    with torch.random.fork_rng(devices=[]):
        model = model_class(config)
    model.get_output_embeddings = model.language_model.get_output_embeddings
    tiny._randomize(model)
    for name, tensor in model.state_dict().items():
        if ".experts." in name:  # scaled as one matrix, they would add next to nothing
            tensor *= 0.1 / tensor.std()
        elif name.endswith("A_log"):  # some heads remember hundreds of tokens
            tensor.copy_(torch.linspace(-5, 0, len(tensor)))
        elif name.endswith("e_score_correction_bias"):
            tensor.copy_(torch.linspace(-0.1, 0.1, len(tensor)))
        elif name.endswith("model.embeddings.weight"):
            tensor /= tensor.std()
    return model


def _save(model, processor, directory):
    tokenizer = processor.tokenizer
    model.generation_config = tf.GenerationConfig(
        eos_token_id=tokenizer.eos_token_id, pad_token_id=tokenizer.pad_token_id
    )
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory


def _text_of(build, model_class, directory):
    """The decoder of a checkpoint that has a tower."""
    whole = tf.AutoModelForMultimodalLM.from_pretrained(build(directory / NATIVE))
    model = model_class(whole.config.text_config)
    model.load_state_dict(whole.language_model.state_dict())
    tokenizer = tf.AutoTokenizer.from_pretrained(directory / NATIVE)
    tokenizer.chat_template = tiny._template(tiny._CHATML)
    shutil.rmtree(directory / NATIVE)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


BUILDERS = {"llama4": llama4, "nemotron_h_omni": nemotron_omni, "NemotronH_Nano_VL_V2": nemotron_v2}
BARE_DECODERS = {
    "llama4_text": partial(_text_of, llama4, tf.Llama4ForCausalLM),
    "nemotron_h": partial(_text_of, nemotron_omni, tf.NemotronHForCausalLM),
}
BUILDERS |= BARE_DECODERS
