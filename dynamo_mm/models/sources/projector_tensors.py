"""An mmproj file's tensors under their names in transformers, with the converter's changes undone.

A table's key is a layer, whose .weight and .bias follow, or one whole tensor. # is a block's
number. A value of None is a tensor that we have no use for.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from dynamo_mm.errors import StartupError
from dynamo_mm.models.sources.file_tensor import FileTensor
from dynamo_mm.models.sources.gguf_file import GgufFile
from dynamo_mm.models.sources.translation import Translated

Names = Mapping[str, str | None]


def _under(prefix: str, names: Mapping[str, str]) -> dict[str, str | None]:
    return {theirs: f"{prefix}.{ours}" for theirs, ours in names.items()}


def _blocks(
    parent: str,
    attention: str = "self_attn.{}_proj",
    mlp: str = "mlp.{}_proj",
    side: str = "v",
    **others: str,
) -> dict[str, str]:
    """What is not given is as in CLIP, or as in Llama where CLIP has no such layer."""
    names = {f"attn_{part}": attention.format(part) for part in ("q", "k", "v", "out")}
    names |= {f"ffn_{part}": mlp.format(part) for part in ("gate", "up", "down")}
    names |= {"ln1": "layer_norm1", "ln2": "layer_norm2"} | others
    return {f"{side}.blk.#.{theirs}": f"{parent}.#.{ours}" for theirs, ours in names.items()}


def _numbered(first: str, second: str, parent: str = "multi_modal_projector") -> Names:
    return {first: f"{parent}.linear_1", second: f"{parent}.linear_2"}


def _pixtral(tower: str, projector: str) -> Names:
    others = {"attn_out": "attention.o_proj", "ln1": "attention_norm", "ln2": "ffn_norm"}
    blocks = _blocks("transformer.layers", "attention.{}_proj", "feed_forward.{}_proj", **others)
    return {
        **_under(tower, blocks | {"v.patch_embd": "patch_conv", "v.pre_ln": "ln_pre"}),
        **_numbered("mm.1", "mm.2", projector),
        "mm.input_norm": f"{projector}.norm",
        "mm.patch_merger": f"{projector}.patch_merger.merging_layer",
        "v.token_embd.img_break": None,  # the decoder's table has it
    }


def _qwen(merger: tuple[str, ...], **mlp: str) -> Names:
    others = {"attn_qkv": "attn.qkv", "attn_out": "attn.proj", "ln1": "norm1", "ln2": "norm2"}
    names = _blocks("blocks", "attn.{}", **others, **mlp)
    names |= zip(("v.post_ln", "mm.0", "mm.2"), (f"merger.{n}" for n in merger), strict=True)
    names |= {f"v.deepstack.#.{n.removeprefix('linear_')}": f"deepstack.#.{n}" for n in merger}
    names |= {"v.patch_embd": "patch_embed.proj", "v.position_embd": "pos_embed"}
    return _under("visual", names) | {"v.patch_embd.weight.1": None}


_FC = {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
_LLAMA = {"attn_out": "self_attn.o_proj", "ln1": "input_layernorm"}
_SIGLIP = _blocks("encoder.layers", **_FC) | {
    "v.patch_embd": "embeddings.patch_embedding",
    "v.position_embd": "embeddings.position_embedding",
    "v.post_ln": "post_layernorm",
}
IDEFICS3 = _under("vision_model", _SIGLIP) | {"mm.model.fc": "connector.modality_projection.proj"}
GEMMA3 = _under("vision_tower", _SIGLIP) | {
    "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
    "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
}
PADDLEOCR = _under("visual.vision_model", _SIGLIP) | {
    **_numbered("mm.1", "mm.2", "mlp_AR"),
    "mm.input_norm": "mlp_AR.pre_norm",
}
LLAVA = _under("vision_tower", _SIGLIP) | {
    "v.class_embd": "vision_tower.embeddings.class_embedding",
    "v.pre_ln": "vision_tower.pre_layrnorm",
    "model.image_newline": "image_newline",
    **_numbered("mm.0", "mm.2"),
}
QWEN2 = _qwen(("ln_q", "mlp.0", "mlp.2"), **_FC)
QWEN25 = _qwen(("ln_q", "mlp.0", "mlp.2"))
QWEN3 = _qwen(
    ("norm", "linear_fc1", "linear_fc2"), ffn_up="mlp.linear_fc1", ffn_down="mlp.linear_fc2"
)
PIXTRAL = _pixtral("vision_tower", "multi_modal_projector")
LIGHTONOCR = _pixtral("vision_encoder", "vision_projection")

_INTERN_BLOCK = _FC | {
    "attn_out": "attention.projection_layer",
    "ln1": "layernorm_before",
    "ln2": "layernorm_after",
    "ls1.weight": "lambda_1",
    "ls2.weight": "lambda_2",
}
INTERNVL = {
    **_blocks("vision_tower.encoder.layer", "attention.{}_proj", **_INTERN_BLOCK),
    "v.class_embd": "vision_tower.embeddings.cls_token",
    "v.patch_embd": "vision_tower.embeddings.patch_embeddings.projection",
    "v.position_embd.weight": "vision_tower.embeddings.position_embeddings",
    "mm.model.mlp.0": "multi_modal_projector.layer_norm",
    **_numbered("mm.model.mlp.1", "mm.model.mlp.3"),
}

# Converters differ in their name for Llama 4's second norm.
_SECOND_NORM = dict.fromkeys(("ln2", "attn_post_norm"), "post_attention_layernorm")
_LLAMA4_TOWER = _blocks("model.layers", **_FC, **_LLAMA, **_SECOND_NORM) | {
    "v.class_embd": "class_embedding",
    "v.patch_embd": "patch_embedding.linear",
    "v.position_embd.weight": "positional_embedding_vlm",
    "v.pre_ln": "layernorm_pre",
    "v.post_ln": "layernorm_post",
    **{f"mm.model.mlp.{n}": f"vision_adapter.mlp.fc{n}" for n in (1, 2)},
}
LLAMA4 = _under("vision_model", _LLAMA4_TOWER) | {"mm.model.fc": "multi_modal_projector.linear_1"}

_WHISPER_BLOCK = {"ffn_up": "fc1", "ffn_down": "fc2"}
_WHISPER_BLOCK |= {"ln1": "self_attn_layer_norm", "ln2": "final_layer_norm"}
QWEN2_AUDIO = {
    **_blocks("audio_tower.layers", side="a", **_WHISPER_BLOCK),
    **{f"a.conv1d.{n}": f"audio_tower.conv{n}" for n in (1, 2)},
    "a.position_embd": "audio_tower.embed_positions",
    "a.post_ln": "audio_tower.layer_norm",
    "mm.a.fc": "multi_modal_projector.linear",
}

_BOUNDED = "self_attn.{}_proj.linear", "mlp.{}_proj.linear"
_GEMMA4_BLOCK = _LLAMA | {
    "attn_out": "self_attn.o_proj.linear",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
}
_CONFORMER_FFN = {"up": "ffw_layer_1.linear", "down": "ffw_layer_2.linear"}
_CONFORMER_FFN |= {"norm": "pre_layer_norm", "post_norm": "post_layer_norm"}
_CONFORMER = {
    **{f"ffn_{theirs}": f"feed_forward1.{ours}" for theirs, ours in _CONFORMER_FFN.items()},
    **{f"ffn_{theirs}_1": f"feed_forward2.{ours}" for theirs, ours in _CONFORMER_FFN.items()},
    "attn_out": "self_attn.post.linear",
    "attn_k_rel": "self_attn.relative_k_proj",
    "per_dim_scale.weight": "self_attn.per_dim_scale",
    "attn_pre_norm": "norm_pre_attn",
    "attn_post_norm": "norm_post_attn",
    "conv_norm": "lconv1d.pre_layer_norm",
    "conv_pw1": "lconv1d.linear_start.linear",
    "conv_dw": "lconv1d.depthwise_conv1d",
    "norm_conv": "lconv1d.conv_norm",
    "conv_pw2": "lconv1d.linear_end.linear",
    "ln2": "norm_out",
}
_SUBSAMPLE = "audio_tower.subsample_conv_projection"
GEMMA4 = {
    **_blocks("vision_tower.encoder.layers", *_BOUNDED, **_GEMMA4_BLOCK),
    "v.patch_embd": "vision_tower.patch_embedder.input_proj",
    "v.position_embd.weight": "vision_tower.patch_embedder.position_embedding_table",
    **{f"v.std_{part}": f"vision_tower.std_{part}" for part in ("bias", "scale")},
    "mm.input_projection": "embed_vision.embedding_projection",
    **_blocks("audio_tower.layers", *_BOUNDED, side="a", **_CONFORMER),
    **{f"a.conv1d.{n}": f"{_SUBSAMPLE}.layer{n}.conv" for n in (0, 1)},
    **{f"a.conv1d.{n}.norm": f"{_SUBSAMPLE}.layer{n}.norm" for n in (0, 1)},
    "a.input_projection": f"{_SUBSAMPLE}.input_proj_linear",
    "a.pre_encode.out": "audio_tower.output_proj",
    "mm.a.input_projection": "embed_audio.embedding_projection",
}
_BOUND = re.compile(r"(in|out)put_(min|max)")


def tower_tensors(file: GgufFile, names: Names) -> dict[str, Translated]:
    found: dict[str, Translated] = {}
    for full, tensor in _unswapped(file).items():
        numbered = re.fullmatch(r"([va]\.(?:blk|deepstack)\.)(\d+)(\..+)", full)
        key = f"{numbered[1]}#{numbered[3]}" if numbered else full
        layer, _, part = key.rpartition(".")
        if key in names:
            name = names[key]
        elif layer in names and part in ("weight", "bias"):
            name = f"{names[layer]}.{part}"
        elif (own := names.get(layer) or "").endswith(".linear") and _BOUND.fullmatch(part):
            name = own.removesuffix("linear") + part
        else:
            raise StartupError(f"{file.path} has the tensor {full}, which is not supported")
        if name:
            name = name.replace("#", numbered[2]) if numbered else name
            found[name] = _restored(file, names, full, tensor)
    for name in [name for name in found if ".attn.q." in name]:  # Qwen's were one layer
        parts = (found.pop(name.replace(".q.", f".{part}.")) for part in "qkv")
        found[name.replace(".q.", ".qkv.")] = tuple(p for p in parts if isinstance(p, FileTensor))
    # These are numbered by the block that they follow, and in transformers by their order.
    for order, block in enumerate(deepstack_blocks(file)):
        old = f"visual.deepstack.{block}."
        for name in [name for name in found if name.startswith(old)]:
            found[name.replace(old, f"visual.deepstack_merger_list.{order}.")] = found.pop(name)
    return found


def deepstack_blocks(file: GgufFile) -> list[int]:
    return [n for n, taps in enumerate(file.get("clip.vision.is_deepstack_layers", ())) if taps]


def inner_width(file: GgufFile) -> int:
    """Of the tower's MLP, which Qwen2-VL's key does not give."""
    return _unswapped(file)["v.blk.0.ffn_up.weight"].shape[0]


def _unswapped(file: GgufFile) -> dict[str, FileTensor]:
    """Older files have each of an MLP's two layers under the other's name."""
    down = file.tensors.get("v.blk.0.ffn_down.weight")
    if not down or down.shape[0] == file.get("clip.vision.embedding_length"):
        return file.tensors
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {
        re.sub("|".join(other), lambda found: other[found[0]], name): tensor
        for name, tensor in file.tensors.items()
    }


def _restored(file: GgufFile, names: Names, name: str, tensor: FileTensor) -> Translated:
    if names in (PIXTRAL, LIGHTONOCR) and name.endswith(("attn_q.weight", "attn_k.weight")):
        return tensor.unpaired(tensor.shape[0] // file.get("clip.vision.attention.head_count"))
    if name == "v.patch_embd.weight" and f"{name}.1" in file.tensors:  # one for each frame
        return np.stack([tensor.floats(), file.tensor(f"{name}.1").floats()], axis=2)
    if name == "v.patch_embd.weight" and names is GEMMA4:
        return tensor.floats().transpose(0, 2, 3, 1).reshape(tensor.shape[0], -1)
    if name == "mm.soft_emb_norm.weight":
        return tensor.floats() - 1
    if name.endswith("per_dim_scale.weight"):
        return np.log(np.expm1(tensor.floats()))  # the file has its softplus
    if name.endswith("conv_dw.weight"):
        return replace(tensor, shape=(tensor.shape[0], 1, tensor.shape[1]))
    if _BOUND.search(name):
        return tensor.floats().reshape(())
    return replace(tensor, shape=tensor.shape[:1]) if name.endswith(".bias") else tensor
