"""Reads a checkpoint's JSON files, in the spellings of old and new `transformers` versions.

Importing one config class of `transformers` loads torchvision and torch's compiler, which would
cost every worker seconds and about 200 MB. So the defaults are repeated here, and tested.
"""

import json
import os
from collections.abc import Mapping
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
_QWEN3_MOE = _QWEN | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "decoder_sparse_step": 1,
}
_QWEN3_VL_MOE = _QWEN3_MOE | {
    "intermediate_size": 5632,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "max_position_embeddings": 128000,
    "rope_theta": 5e5,
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
}
# The text models that `models/llama.py` describes.
TEXT_DEFAULTS: dict[str, Json] = {
    "llama": _LLAMA,
    "mistral": _LLAMA
    | {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072},
    "qwen2": _QWEN,
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3_MOE | {"norm_topk_prob": False},
    "qwen2_vl": _QWEN2_VL,
    "qwen2_5_vl": _QWEN2_VL,
    "qwen3_vl": _QWEN3 | {"max_position_embeddings": 128000, "rope_theta": 5e5},
    "qwen3_vl_moe": _QWEN3_VL_MOE,
}


@dataclass(frozen=True)
class TextConfig:
    kind: str  # its model_type, without "_text"
    settings: Json  # all of the text config, with its defaults
    rope: Json  # as `rope_parameters`, whichever way the config spells it
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    max_position_embeddings: int
    rms_norm_eps: float
    tied: bool


@dataclass(frozen=True)
class ModelConfig:
    directory: Path
    top: Json  # config.json, with the family's defaults
    text: TextConfig
    vision: Json  # its vision_config, likewise


def cache_folder() -> Path:
    """For what is made from a model's files, and can be made again."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "dynamo-mm"
    return Path(os.environ.get("DYNAMO_MM_CACHE") or usual).expanduser().absolute()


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


def read_text_config(
    top: Json, default_type: str, known: Mapping[str, Json] = TEXT_DEFAULTS
) -> TextConfig:
    """`known` has the defaults of each text model that may be named."""
    given = top.get("text_config") or top
    kind = given.get("model_type", default_type).removesuffix("_text")
    require("text model_type", kind, *known)
    text = known[kind] | given
    older = {key: text[key] for key in ("rope_theta", "partial_rotary_factor") if key in text}
    heads = text["num_attention_heads"]
    values: Json = text | {
        "kind": kind,
        "settings": text,
        "rope": older | (text.get("rope_scaling") or text.get("rope_parameters") or {}),
        "num_key_value_heads": text.get("num_key_value_heads") or heads,
        "head_dim": text.get("head_dim") or text["hidden_size"] // heads,
        "tied": bool(top.get("tie_word_embeddings") or text.get("tie_word_embeddings")),
    }
    return TextConfig(**{field.name: values[field.name] for field in fields(TextConfig)})
