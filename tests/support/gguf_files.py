"""Tiny checkpoints as GGUF files, written without llama.cpp and without our reader's tables.

gguf_keys.json has the keys that llama.cpp's converter wrote for each family's tiny checkpoint.
"""

import json
import re
from collections import defaultdict
from pathlib import Path

import gguf
import numpy as np
from safetensors.torch import load_file

KEYS = json.loads(Path(__file__).with_name("gguf_keys.json").read_text())
_RESPELLINGS = {
    r"^((model|language_model|text_model)\.)+(?!backbone|lm_head)": "model.",
    r"^(model\.)?language_model\.": "",
    r"dt_bias$": "dt_proj.bias",
    r"mixer\.dt_proj": "mixer.dt",
    r"_correction_bias$": "_correction.bias",
    r"layer_scalar$": "layer_scalar.weight",
}
_BY_HAND = {
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
}
_FUSED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


def write_file(path, architecture, values, tensors, kind="F32", **options):
    """`values` has whole keys. Matrices are rounded to `kind` where their rows allow it."""
    writer, kind = gguf.GGUFWriter(path, architecture, **options), gguf.GGMLQuantizationType[kind]
    for key, value in values.items():
        if value is not None:
            types = gguf.GGUFValueType
            writer.add_key_value(
                key, value, types.UINT32 if type(value) is int else types.get_type(value)
            )
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):  # blocks, and their type
            writer.add_tensor(name, tensor[0], raw_dtype=gguf.GGMLQuantizationType[tensor[1]])
        elif tensor.ndim > 1 and tensor.shape[-1] % 32 == 0 and "ffn_gate_inp" not in name:
            writer.add_tensor(name, gguf.quantize(tensor, kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, np.ascontiguousarray(tensor))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_gguf(family, folder, path, kind="F32", keys=None, tensors=None, **options):
    """The text model of a family's tiny checkpoint. `keys` and `tensors` replace its own."""
    architecture, own = KEYS[family]
    values = {f"{architecture}.{key}": value for key, value in own.items()}
    converted = convert(architecture, own, folder)
    converted = {name: t for name, t in (converted | (tensors or {})).items() if t is not None}
    values |= vocabulary(folder) | (keys or {})
    return write_file(path, architecture, values, converted, kind, **options)


def vocabulary(folder):
    core = json.loads((folder / "tokenizer.json").read_text())
    added = [token["content"] for token in core["added_tokens"]]
    tokens = [*dict.fromkeys([*core["model"]["vocab"], *added])]
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    template = folder / "chat_template.jinja"
    values = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens,
        "token_type": [3 if token in added else 1 for token in tokens],
        "merges": [m if isinstance(m, str) else " ".join(m) for m in core["model"]["merges"]],
    }
    for ours, theirs in (("bos", "bos"), ("eos", "eos"), ("pad", "padding")):
        if token := settings.get(f"{ours}_token"):
            values[f"{theirs}_token_id"] = tokens.index(token)
    values["add_bos_token"] = "SpecialToken" in str(core["post_processor"])
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()} | {
        "tokenizer.chat_template": template.read_text()
        if template.exists()
        else settings.get("chat_template")
    }


def convert(architecture, keys, folder):
    number = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}[architecture]
    names = gguf.get_tensor_name_map(number, keys["block_count"])
    found, experts = {}, defaultdict(dict)
    for name, stored in load_file(folder / "model.safetensors").items():
        tensor = stored.float().numpy()
        for pattern, text in _RESPELLINGS.items():
            name = re.sub(pattern, text, name)
        layer, rest = (re.findall(r"layers?\.(\d+)\.(.*)", name) or [("", "")])[0]
        if re.search(
            "position_ids|vis|audio|projector|connector|mlp1|mlp_AR|image|sound|pooler", name
        ):
            continue
        if expert := re.fullmatch(r".*experts\.(\d+)\.(\w+)_proj.weight", rest):
            experts[f"blk.{layer}.ffn_{expert[2]}_exps.weight"][int(expert[1])] = tensor
        elif stack := re.fullmatch(r".*experts\.(\w+)_proj", rest):
            tensor = tensor.mT if architecture == "llama4" else tensor
            parts = [stack[1]] if architecture == "gemma4" else stack[1].split("_")
            for part, own in zip(parts, np.split(tensor, len(parts), 1), strict=True):
                found[f"blk.{layer}.ffn_{part}_exps.weight"] = own
        elif rest in _BY_HAND:
            found[f"blk.{layer}.{_BY_HAND[rest]}"] = tensor
        elif dense := re.fullmatch(r"mlp\.(gate|up|down)_proj\.(\w+)", rest):
            found[f"blk.{layer}.ffn_{dense[1]}.{dense[2]}"] = tensor
        else:
            theirs = names.get_name(name, (".weight", ".bias"))
            assert theirs, name
            found[theirs] = _changed(architecture, keys, theirs, tensor)
    found |= {name: np.stack([own[n] for n in sorted(own)]) for name, own in experts.items()}
    if architecture == "qwen35":
        for block in [name.removesuffix("ssm_a") for name in found if name.endswith("ssm_a")]:
            for whole, parts in _FUSED.items():
                rows = [found.pop(f"{block}{part}.weight") for part in parts]
                found[f"{block}{whole}.weight"] = np.concatenate(rows)
    if architecture == "gemma4":
        found["rope_freqs.weight"] = np.float32([1] * 4 + [1e30] * 12)
    return found


def _changed(architecture, keys, name, tensor):
    def swapped(values, *shape):
        return values.reshape(*shape, -1, *values.shape[1:]).swapaxes(0, 1).reshape(values.shape)

    layer = re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", name)
    if layer in ("attn_q", "attn_k") and re.match("llama$|mistral3|nemotron", architecture):
        heads = tensor.reshape(-1, keys["attention.key_length"], *tensor.shape[1:])
        return np.concatenate([swapped(head, 2, len(head) // 2) for head in heads])
    if layer.endswith("norm") and layer != "ssm_norm" and re.match("gemma3|qwen35", architecture):
        return tensor + 1
    tensor = -np.exp(tensor) if layer == "ssm_a" else tensor
    tensor = tensor.squeeze() if layer == "ssm_conv1d" else tensor
    if architecture.startswith("nemotron") and layer in ("ssm_a", "ssm_d", "ssm_norm"):
        return tensor.reshape(keys["ssm.group_count"] if layer == "ssm_norm" else len(tensor), -1)
    if architecture.startswith("qwen35") and re.match("ssm_(?!norm)|attn_qkv|attn_gate", layer):
        count = keys["ssm.group_count"]
        heads = count, keys["ssm.time_step_rank"] // count
        if layer == "ssm_out":
            return swapped(tensor.T, *heads).T
        start = 2 * count * keys["ssm.state_size"] * (layer in ("attn_qkv", "ssm_conv1d"))
        return np.concatenate([tensor[:start], swapped(tensor[start:], *heads)])
    return tensor
