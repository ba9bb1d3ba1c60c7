"""config.json for each architecture of GGUF. What a file leaves out is as llama.cpp assumes it."""

from collections.abc import Callable
from functools import partial

from dynamo_mm.errors import StartupError
from dynamo_mm.models.config import Json, require
from dynamo_mm.models.sources.gguf_file import GgufFile

_FULL, _SLIDING = "full_attention", "sliding_attention"
_YARN = {
    "original_max_position_embeddings": "original_context_length",
    "beta_fast": "yarn_beta_fast",
    "beta_slow": "yarn_beta_slow",
    "attention_factor": "yarn_attn_factor",
    "truncate": "yarn_truncate",
    "mscale_all_dim": "yarn_log_multiplier",
}


def text_config(file: GgufFile) -> Json:
    if file.architecture == "clip":
        raise StartupError(f"{file.path} is a model's vision part: give it as --mmproj")
    if file.get("general.type", "model") == "adapter":
        raise StartupError(f"{file.path} is an adapter, and not a model")
    if file.architecture not in _CONFIGS:
        raise StartupError(
            f"{file.path} has the architecture {file.architecture!r}, which is not supported in "
            f"GGUF; supported: {', '.join(_CONFIGS)}"
        )
    return _CONFIGS[file.architecture](file)


def count_layers(file: GgufFile) -> int:
    return file.own("block_count") - file.own("nextn_predict_layers", 0)


def _by_layer(file: GgufFile, key: str, *default: int) -> list[int]:
    value, count = file.own(key, *default), count_layers(file)
    return value[:count] if isinstance(value, list) else [value] * count


def _sizes(file: GgufFile, kind: str, class_name: str) -> Json:
    return {
        "model_type": kind,
        "architectures": [class_name],
        "vocab_size": file.tensor("token_embd.weight").shape[0],
        "hidden_size": file.own("embedding_length"),
        "intermediate_size": max(_by_layer(file, "feed_forward_length", 0)),
        "num_hidden_layers": count_layers(file),
        "num_attention_heads": max(_by_layer(file, "attention.head_count")),
        "max_position_embeddings": file.own("context_length"),
    }


def _decoder(file: GgufFile, kind: str, prefix: str) -> Json:
    config = _sizes(file, kind, f"{prefix}ForCausalLM")
    heads = config["num_attention_heads"]
    width = file.own("attention.key_length", config["hidden_size"] // heads)
    if not file.own("attention.causal", True):
        raise StartupError(f"{file.path} is a decoder whose tokens see ahead: not supported")
    return config | {
        "num_key_value_heads": max(_by_layer(file, "attention.head_count_kv", heads)),
        "head_dim": width,
        "rms_norm_eps": file.own("attention.layer_norm_rms_epsilon", None)
        or file.own("attention.layer_norm_epsilon"),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
        "rope_parameters": _rope(file, width),
    }


def _rope(file: GgufFile, head_dim: int) -> Json:
    rope: Json = {"rope_type": "default", "rope_theta": file.own("rope.freq_base", 1e4)}
    if (share := file.own("rope.dimension_count", head_dim) / head_dim) != 1:
        rope["partial_rotary_factor"] = share
    factor = file.own("rope.scaling.factor", file.own("rope.scale_linear", 0))
    kind = file.own("rope.scaling.type", "linear" if factor else "none")
    require("rope.scaling.type", kind, "none", "linear", "yarn")
    if kind != "none":
        rope |= {"rope_type": kind, "factor": factor or 1.0}
    if kind == "yarn":
        given = {name: file.own(f"rope.scaling.{key}", None) for name, key in _YARN.items()}
        rope |= {name: value for name, value in given.items() if value is not None}
        rope |= {"mscale": 1.0} if "mscale_all_dim" in rope else {}
    if "rope_freqs.weight" in file.tensors:
        require("rope.scaling.type, beside rope_freqs,", kind, "none")
        # Llama 3's settings are gone, and this is transformers' rope with a divisor for each rate.
        divisors = file.tensor("rope_freqs.weight").floats().tolist()
        rope |= dict.fromkeys(("short_factor", "long_factor"), divisors) | {
            "rope_type": "longrope",
            "factor": 1.0,
            "attention_factor": 1.0,
            "original_max_position_embeddings": file.own("context_length"),
        }
    return rope


def _llama(file: GgufFile) -> Json:
    if file.own("expert_count", 0):
        raise StartupError(f"{file.path} is a Mixtral, which is not supported in GGUF")
    return _decoder(file, "llama", "Llama") | {"mlp_bias": "blk.0.ffn_up.bias" in file.tensors}


def _mistral3(file: GgufFile) -> Json:
    if not (beta := file.own("attention.temperature_scale", 0)):
        return _decoder(file, "mistral", "Mistral") | {"sliding_window": None}
    config = _decoder(file, "ministral3", "Ministral3")
    config["rope_parameters"]["llama_4_scaling_beta"] = beta
    return config | {"sliding_window": None}


def _experts(file: GgufFile) -> Json:
    return {
        "num_experts": file.own("expert_count"),
        "num_experts_per_tok": file.own("expert_used_count"),
        "moe_intermediate_size": max(_by_layer(file, "expert_feed_forward_length")),
    }


def _layers_with(file: GgufFile, tensor: str) -> list[int]:
    return [n for n in range(count_layers(file)) if f"blk.{n}.{tensor}.weight" in file.tensors]


def _qwen3_moe(file: GgufFile) -> Json:
    more = {"norm_topk_prob": True, "mlp_only_layers": _layers_with(file, "ffn_up")}
    return _decoder(file, "qwen3_moe", "Qwen3Moe") | _experts(file) | more


def _qwen3_5(file: GgufFile, kind: str = "qwen3_5_text", prefix: str = "Qwen3_5") -> Json:
    config, linear = _decoder(file, kind, prefix), _layers_with(file, "ssm_out")
    config["rope_parameters"].setdefault("partial_rotary_factor", 1.0)
    layers = range(count_layers(file))
    return config | {
        "layer_types": ["linear_attention" if n in linear else _FULL for n in layers],
        "linear_conv_kernel_dim": file.own("ssm.conv_kernel"),
        "linear_key_head_dim": file.own("ssm.state_size"),
        "linear_num_key_heads": file.own("ssm.group_count"),
        "linear_num_value_heads": file.own("ssm.time_step_rank"),
        "linear_value_head_dim": file.own("ssm.inner_size") // file.own("ssm.time_step_rank"),
    }


def _qwen3_5_moe(file: GgufFile) -> Json:
    shared = {"shared_expert_intermediate_size": file.own("expert_shared_feed_forward_length")}
    return _qwen3_5(file, "qwen3_5_moe_text", "Qwen3_5Moe") | _experts(file) | shared


def _gemma(file: GgufFile, kind: str, prefix: str) -> Json:
    config, window = _decoder(file, kind, prefix), file.own("attention.sliding_window", 0)
    slides = file.own("attention.sliding_window_pattern", 6 if window else 1)
    if not isinstance(slides, list):
        slides = [(n + 1) % slides for n in range(count_layers(file))]
    local = {"rope_type": "default", "rope_theta": file.own("rope.freq_base_swa", 1e4)}
    far = config["rope_parameters"] | {"rope_theta": file.own("rope.freq_base", 1e6)}
    return config | {
        "layer_types": [_SLIDING if each else _FULL for each in slides],
        "sliding_window": window or config["max_position_embeddings"],
        "rope_parameters": {_FULL: far, _SLIDING: local},
        "final_logit_softcapping": file.own("final_logit_softcapping", 0) or None,
    }


def _gemma3(file: GgufFile) -> Json:
    config = _gemma(file, "gemma3_text", "Gemma3")
    is_27b = config["num_hidden_layers"] == 62  # the file does not have the scale of its scores
    width = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return config | {"query_pre_attn_scalar": width}


def _gemma4(file: GgufFile) -> Json:
    config, inner = _gemma(file, "gemma4_text", "Gemma4"), _by_layer(file, "feed_forward_length")
    far, kinds = config["rope_parameters"][_FULL], config["layer_types"]
    config["rope_parameters"][_FULL] = {
        "rope_type": "proportional",
        "rope_theta": far["rope_theta"],
        "partial_rotary_factor": far["long_factor"].count(1) / len(far["long_factor"]),
    }
    heads = dict(zip(kinds, _by_layer(file, "attention.head_count_kv"), strict=True))
    own = {"head_dim": config["head_dim"], "num_key_value_heads": heads[_FULL]}
    if is_mixture := bool(file.own("expert_count", 0)):
        config |= _experts(file)
        config["top_k_experts"] = config.pop("num_experts_per_tok")
    return config | {
        "head_dim": file.own("attention.key_length_swa"),
        "num_key_value_heads": heads[_SLIDING],
        "per_layer_config": {str(n): own for n, kind in enumerate(kinds) if kind == _FULL},
        "attention_k_eq_v": kinds.index(_FULL) not in _layers_with(file, "attn_v"),
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "num_kv_shared_layers": file.own("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": file.own("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "enable_moe_block": is_mixture,
        "pad_token_id": file.get("tokenizer.ggml.padding_token_id", 0),
    }


def _llama4(file: GgufFile) -> Json:
    config, experts = _decoder(file, "llama4_text", "Llama4"), _experts(file)
    require("attention.sliding_window", file.own("attention.sliding_window", 8192), 8192)
    return config | {
        "intermediate_size": experts["moe_intermediate_size"],
        "intermediate_size_mlp": config["intermediate_size"],
        "num_local_experts": experts["num_experts"],
        "num_experts_per_tok": experts["num_experts_per_tok"],
        "moe_layers": _layers_with(file, "ffn_gate_inp"),
        "no_rope_layers": [*map(int, file.own("attention.rope_pattern", ()))] or None,
        "use_qk_norm": experts["num_experts"] != 128,  # all but Maverick
    }


def _nemotron_h(file: GgufFile) -> Json:
    config = _decoder(file, "nemotron_h", "NemotronH")
    marks = {"ssm_in": "M", "attn_q": "*", "ffn_up": "-", "ffn_gate_inp": "E"}
    kinds = {n: mark for tensor, mark in marks.items() for n in _layers_with(file, tensor)}
    heads, inner = file.own("ssm.time_step_rank"), file.own("ssm.inner_size")
    if "E" in kinds.values():
        config |= _experts(file) | {
            "moe_shared_expert_intermediate_size": file.own("expert_shared_feed_forward_length"),
            "norm_topk_prob": file.own("expert_weights_norm", False),
            "routed_scaling_factor": file.own("expert_weights_scale", 1.0),
            "n_group": file.own("expert_group_count", 1),
        }
        config["n_routed_experts"] = config.pop("num_experts")
    for n in _layers_with(file, "ffn_up")[:1]:  # beside experts, the key has their width
        config["intermediate_size"] = file.tensor(f"blk.{n}.ffn_up.weight").shape[0]
    del config["rope_parameters"], config["num_hidden_layers"]
    return config | {
        "hybrid_override_pattern": "".join(kinds[n] for n in range(count_layers(file))),
        "layer_norm_epsilon": config["rms_norm_eps"],
        "mamba_num_heads": heads,
        "mamba_head_dim": inner // heads,
        "n_groups": file.own("ssm.group_count"),
        "ssm_state_size": file.own("ssm.state_size"),
        "conv_kernel": file.own("ssm.conv_kernel"),
        "use_conv_bias": any(name.endswith("ssm_conv1d.bias") for name in file.tensors),
    }


def _bert(file: GgufFile) -> Json:
    """RoBERTa's files are BERT's too: they lack the positions that it skips."""
    scores = "cls.output.weight" in file.tensors
    return _sizes(file, "bert", "BertForSequenceClassification" if scores else "BertModel") | {
        "max_position_embeddings": file.tensor("position_embd.weight").shape[0],
        "type_vocab_size": file.get("tokenizer.ggml.token_type_count", 2),
        "layer_norm_eps": file.own("attention.layer_norm_epsilon"),
        "num_labels": file.tensor("cls.output.bias").shape[0] if scores else 1,
    }


# Without media, a rope of three axes is the plain one, so Qwen-VL's text is a plain Qwen's.
_CONFIGS: dict[str, Callable[[GgufFile], Json]] = {
    **dict.fromkeys(("llama", "paddleocr"), _llama),
    "mistral3": _mistral3,
    **dict.fromkeys(
        ("qwen2", "qwen2vl", "qwen25vl"), partial(_decoder, kind="qwen2", prefix="Qwen2")
    ),
    **dict.fromkeys(("qwen3", "qwen3vl"), partial(_decoder, kind="qwen3", prefix="Qwen3")),
    **dict.fromkeys(("qwen3moe", "qwen3vlmoe"), _qwen3_moe),
    "qwen35": _qwen3_5,
    "qwen35moe": _qwen3_5_moe,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "llama4": _llama4,
    **dict.fromkeys(("nemotron_h", "nemotron_h_moe"), _nemotron_h),
    "bert": _bert,
}
