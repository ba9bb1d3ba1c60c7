"""A GGUF file's tensors under their names in transformers, with the converter's changes undone."""

import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from dynamo_mm.errors import StartupError
from dynamo_mm.models.config import Json
from dynamo_mm.models.sources.configs import count_layers
from dynamo_mm.models.sources.file_tensor import FileTensor, Swap
from dynamo_mm.models.sources.gguf_file import GgufFile
from dynamo_mm.models.sources.translation import Translated

_MATRICES = ("gate", "up", "gate_up", "down")
_FUSED = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}

# A key is a layer, whose .weight and .bias follow, or one whole tensor. A value that starts with a
# dot lies in the file's block. {} is an expert's number.


def _attention(parent: str) -> dict[str, str]:
    names = {f"attn_{part}": f"{parent}.{part}_proj" for part in "qkv"}
    norms = {f"attn_{part}_norm": f"{parent}.{part}_norm" for part in "qk"}
    return names | norms | {"attn_output": f"{parent}.o_proj"}


def _feed_forward(parent: str, shared: str = "shared_expert") -> dict[str, str]:
    places = {"": parent, "_exps": parent + ".experts.{}", "_shexp": f"{parent}.{shared}"}
    return {"ffn_gate_inp": f"{parent}.gate"} | {
        f"ffn_{part}{kind}": f"{place}.{part}_proj"
        for part in _MATRICES
        for kind, place in places.items()
    }


def _state_space(parent: str) -> dict[str, str]:
    parts = {"conv1d": "conv1d", "norm": "norm", "out": "out_proj", "a": "A_log", "d": "D"}
    parts |= {"dt.bias": "dt_bias", "in": "in_proj", "alpha": "in_proj_a", "beta": "in_proj_b"}
    return {f"ssm_{theirs}": f"{parent}.{ours}" for theirs, ours in parts.items()}


_LLAMA = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": ".input_layernorm",
    "ffn_norm": ".post_attention_layernorm",
    "post_attention_norm": ".post_attention_layernorm",
    **_attention(".self_attn"),
    **_feed_forward(".mlp"),
}
_QWEN3_5 = _LLAMA | {
    **_state_space(".linear_attn"),
    "attn_qkv": ".linear_attn.in_proj_qkv",
    "attn_gate": ".linear_attn.in_proj_z",
    "ffn_gate_inp_shexp": ".mlp.shared_expert_gate",
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}
_GEMMA = _LLAMA | {
    "ffn_norm": ".pre_feedforward_layernorm",
    "post_ffw_norm": ".post_feedforward_layernorm",
}
_GEMMA4 = _GEMMA | {
    **{f"ffn_{part}_exps": f".experts.{{}}.{part}_proj" for part in _MATRICES},
    "pre_ffw_norm_2": ".pre_feedforward_layernorm_2",
    "post_ffw_norm_1": ".post_feedforward_layernorm_1",
    "post_ffw_norm_2": ".post_feedforward_layernorm_2",
    "ffn_gate_inp": ".router.proj",
    "ffn_gate_inp.scale": ".router.scale",
    "ffn_down_exps.scale": ".router.per_expert_scale",
    "layer_output_scale.weight": ".layer_scalar",
    "inp_gate": ".per_layer_input_gate",
    "proj": ".per_layer_projection",
    "post_norm": ".post_per_layer_input_norm",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
}
_NEMOTRON_H = {
    "token_embd": "backbone.embeddings",
    "output_norm": "backbone.norm_f",
    "output": "lm_head",
    "attn_norm": ".norm",
    "exp_probs_b.bias": ".mixer.gate.e_score_correction_bias",
    **_attention(".mixer"),
    **_feed_forward(".mixer", "shared_experts"),
    **_state_space(".mixer"),
}
_BERT = {
    "token_embd": "embeddings.word_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
    **{f"attn_{part[0]}": f".attention.self.{part}" for part in ("query", "key", "value")},
    "attn_output": ".attention.output.dense",
    "attn_output_norm": ".attention.output.LayerNorm",
    "ffn_up": ".intermediate.dense",
    "ffn_down": ".output.dense",
    "layer_output_norm": ".output.LayerNorm",
    "cls": "bert.pooler.dense",
    "cls.output": "classifier",
}
_LLAMA4 = _LLAMA | _feed_forward(".feed_forward") | {"ffn_gate_inp": ".feed_forward.router"}
_NAMES = {"gemma3": _GEMMA, "gemma4": _GEMMA4, "llama4": _LLAMA4, "bert": _BERT}
_NAMES |= {"qwen35": _QWEN3_5, "nemotron_h": _NEMOTRON_H}
_LAYERS = {"nemotron_h": "backbone.layers", "bert": "encoder.layer"}


def text_tensors(file: GgufFile, config: Json) -> dict[str, Translated]:
    line = re.sub("_?moe$", "", file.architecture)
    names, found = _NAMES.get(line, _LLAMA), dict[str, Translated]()
    layers, parent = count_layers(file), _LAYERS.get(line, "layers")
    for full, tensor in _unfused(file.tensors, config):
        if full == "rope_freqs.weight":  # the config has it
            continue
        number, own = full.split(".", 2)[1:] if full.startswith("blk.") else ("0", full)
        layer, _, part = own.rpartition(".")
        if not (own in names or (layer in names and part in ("weight", "bias"))):
            raise StartupError(f"{file.path} has the tensor {full}, which is not supported")
        name = names.get(own) or f"{names[layer]}.{part}"
        if name.startswith("."):
            at = int(number)
            name = (f"{parent}.{at}" if at < layers else f"mtp.layers.{at - layers}") + name
        if "{}" in name:
            found |= _experts(name, tensor)
        else:
            found[name] = _restored(line, own, tensor, config)
    return found


def _unfused(tensors: dict[str, FileTensor], config: Json) -> Iterator[tuple[str, FileTensor]]:
    """Newer converters join a delta-net's projections."""
    for name, tensor in tensors.items():
        block, _, layer = name.removesuffix(".weight").rpartition(".")
        if layer not in _FUSED:
            yield name, tensor
            continue
        each = config["linear_value_head_dim"] if layer == "attn_qkv_gate" else 1
        cut = -config["linear_num_value_heads"] * each
        for part, rows in zip(_FUSED[layer], (tensor[:cut], tensor[cut:]), strict=True):
            yield f"{block}.{part}.weight", rows


def _experts(name: str, stack: FileTensor) -> dict[str, FileTensor]:
    named = {name.format(number): stack[number] for number in range(stack.shape[0])}
    if "gate_up" not in name:
        return named
    half = stack.shape[1] // 2
    gates = {key.replace("gate_up", "gate"): both[:half] for key, both in named.items()}
    return gates | {key.replace("gate_up", "up"): both[half:] for key, both in named.items()}


def _restored(line: str, name: str, tensor: FileTensor, config: Json) -> Translated:
    layer = name.removesuffix(".weight").removesuffix(".bias")
    if line in ("llama", "mistral3", "nemotron_h") and layer in ("attn_q", "attn_k"):
        return tensor.unpaired(config["head_dim"])
    if line == "qwen35":
        tensor = _by_key_head(layer, tensor, config)
    if layer == "ssm_a":
        return np.log(-tensor.floats()).ravel()
    if layer in ("ssm_d", "ssm_norm"):
        return tensor.floats().ravel()
    if name == "ssm_conv1d.weight":
        return replace(tensor, shape=(tensor.shape[0], 1, tensor.shape[-1]))
    if layer in ("ffn_gate_inp_shexp", "token_types", "cls.output") and name.endswith("weight"):
        return replace(tensor, shape=(1, *tensor.shape)[-2:])  # ggml drops a first axis of 1
    if line in ("gemma3", "qwen35") and layer.endswith("norm"):
        return tensor.floats() - 1
    return tensor


def _by_key_head(layer: str, tensor: FileTensor, config: Json) -> FileTensor:
    """The file has each key head's first value head, then each one's second, and so on."""
    keys, width = config["linear_num_key_heads"], config["linear_value_head_dim"]
    if (sharing := config["linear_num_value_heads"] // keys) == 1:
        return tensor
    if layer == "ssm_out":
        return replace(tensor, columns=Swap(sharing, keys, width))
    after_keys = Swap(sharing, keys, width, 2 * keys * config["linear_key_head_dim"])
    swaps = {
        **dict.fromkeys(("attn_qkv", "ssm_conv1d"), after_keys),
        **dict.fromkeys(("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"), Swap(sharing, keys)),
        "attn_gate": Swap(sharing, keys, width),
    }
    return replace(tensor, rows=swaps.get(layer))
