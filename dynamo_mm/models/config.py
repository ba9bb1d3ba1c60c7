"""Reads a checkpoint's JSON files, in the spellings of old and new `transformers` versions.

Importing one config class of `transformers` loads torchvision and torch's compiler, which would
cost every worker seconds and about 200 MB. So the defaults are repeated here, and tested.
"""

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from dynamo_mm.errors import StartupError

Json = dict[str, Any]

_LLAMA: Json = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
}
_QWEN = _LLAMA | {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
}
_QWEN3 = _QWEN | {"head_dim": 128}
_QWEN2_VL = _QWEN | {
    "vocab_size": 152064,
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}
TEXT_DEFAULTS: dict[str, Json] = {
    "llama": _LLAMA,
    "mistral": _LLAMA
    | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072},
    "qwen2": _QWEN,
    "qwen3": _QWEN3,
    "qwen2_vl": _QWEN2_VL,
    "qwen2_5_vl": _QWEN2_VL,
    "qwen3_vl": _QWEN3 | {"max_position_embeddings": 128000, "rope_theta": 5e5},
}
_MROPE_SECTIONS = {"qwen2_vl": (16, 24, 24), "qwen2_5_vl": (16, 24, 24), "qwen3_vl": (24, 20, 20)}
# "dynamic" changes nothing below max_position_embeddings, which is as far as we serve.
_ROPE_TYPES = ("default", "dynamic", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class TextConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    rope_theta: float
    rope_type: str
    mrope_section: tuple[int, ...]  # frequencies per position axis; empty for one axis
    mrope_interleaved: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied: bool


@dataclass(frozen=True)
class ModelConfig:
    directory: Path
    top: Json  # config.json, with the family's defaults
    text: TextConfig
    vision: Json  # its vision_config, likewise


def read_json(path: Path) -> Json:
    """An absent file reads as empty."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise StartupError(f"cannot read {path}: {error}") from error


def read_image_settings(directory: Path) -> Json:
    nested = read_json(directory / "processor_config.json").get("image_processor")
    return nested or read_json(directory / "preprocessor_config.json")


def require(name: str, value: Any, *supported: Any) -> None:
    """Refuse a setting that we would compute wrongly."""
    if value not in supported:
        choices = ", ".join(map(repr, supported))
        raise StartupError(f"the model's {name} is {value!r}; supported: {choices}")


def read_text_config(top: Json, default_type: str) -> TextConfig:
    given = top.get("text_config") or top
    kind = given.get("model_type", default_type).removesuffix("_text")
    require("text model_type", kind, *TEXT_DEFAULTS)
    text = TEXT_DEFAULTS[kind] | given
    rope = text.get("rope_scaling") or text.get("rope_parameters") or {}
    rope_type = rope.get("rope_type", rope.get("type", "default")).replace("mrope", "default")
    require("rope_type", rope_type, *_ROPE_TYPES)
    require("partial_rotary_factor", (text | rope).get("partial_rotary_factor") or 1, 1)
    require("hidden_act", text.get("hidden_act", "silu"), "silu")
    _refuse_sliding_window(kind, text)

    heads = text["num_attention_heads"]
    head_dim = text.get("head_dim") or text["hidden_size"] // heads
    sections = rope.get("mrope_section", _MROPE_SECTIONS[kind]) if kind in _MROPE_SECTIONS else ()
    if sections:
        require("mrope_section total", sum(sections), head_dim // 2)
    is_qwen2 = kind.startswith("qwen2")
    output_bias = bool(text.get("attention_bias")) and not is_qwen2 and kind != "mistral"
    text |= {
        "num_key_value_heads": text.get("num_key_value_heads") or heads,
        "head_dim": head_dim,
        "rope_theta": rope.get("rope_theta", text["rope_theta"]),
        "rope_type": rope_type,
        "mrope_section": tuple(sections),
        "mrope_interleaved": kind == "qwen3_vl",
        "qkv_bias": is_qwen2 or output_bias,
        "output_bias": output_bias,
        "mlp_bias": kind == "llama" and bool(text.get("mlp_bias")),
        "qk_norm": kind.startswith("qwen3"),
        "tied": bool(top.get("tie_word_embeddings") or text.get("tie_word_embeddings")),
    }
    return TextConfig(**{field.name: text[field.name] for field in fields(TextConfig)})


def _refuse_sliding_window(kind: str, text: Json) -> None:
    window = text.get("sliding_window", 4096)
    is_on = kind == "mistral" or text.get("use_sliding_window")
    if is_on and window and window < text["max_position_embeddings"]:
        raise StartupError(f"the model uses a sliding window ({window}), which is not supported")
    for layer_type in text.get("layer_types") or ():
        require("layer type", layer_type, "full_attention")
