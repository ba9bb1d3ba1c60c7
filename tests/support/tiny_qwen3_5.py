"""Tiny Qwen3.5 checkpoints, with the tiny Qwen3-VL's tower and processor."""

import transformers as tf

from tests.support.tiny_models import _qwen_vl, _text_config, _text_only

_LAYERS = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
}
_ROPE = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5}
_EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "shared_expert_intermediate_size": 32,
}


def _text(family, tokenizer):
    rope = _ROPE | {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
    text = _text_config(tokenizer, **_LAYERS, rope_parameters=rope)
    return text | (_EXPERTS if "moe" in family else {})


def _without_tower(family):
    *_, tokenizer = _text_only("qwen3")
    model_class = tf.Qwen3_5MoeForCausalLM if "moe" in family else tf.Qwen3_5ForCausalLM
    return model_class, model_class.config_class(**_text(family, tokenizer)), tokenizer


def _with_tower(family):
    _, older, processor = _qwen_vl("qwen3_vl")
    model_class = getattr(tf, f"Qwen3_5{'Moe' * ('moe' in family)}ForConditionalGeneration")
    vision = older.vision_config.to_diff_dict()
    del vision["deepstack_visual_indexes"], vision["model_type"]
    ids = {name: value for name, value in older.to_dict().items() if name.endswith("_token_id")}
    text = _text(family, processor.tokenizer)
    return (
        model_class,
        model_class.config_class(text_config=text, vision_config=vision, **ids),
        processor,
    )


def adjust(model):
    """These norms add one to their weights. Doubled scores would magnify every rounding."""
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.weight.data -= 1


BUILDERS = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), _with_tower),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), _without_tower),
}
