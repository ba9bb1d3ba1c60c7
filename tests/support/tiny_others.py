"""Tiny checkpoints of architectures that have no family."""

import transformers as tf

from tests.support.tiny_models import (
    _CHATML,
    WINDOW,
    _llava,
    _template,
    _text_config,
    _text_only,
    _tokenizer,
    _vision_config,
)

_WINDOWED = {"sliding_window": WINDOW, "head_dim": 16}
_MIXED = _WINDOWED | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_WHOLE_HEADS = {"num_key_value_heads": 4}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 48}
_LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16}
_GROUPED = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
SERVED_TEXT = {
    "gpt2": _WHOLE_HEADS,
    "gpt_neox": _WHOLE_HEADS,
    "gpt_bigcode": {},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32},
    "phi": {},
    "phi3": {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 1024},
    "gemma2": _MIXED | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 20},
    "granite": {"embedding_multiplier": 2.0, "logits_scaling": 0.5, "attention_multiplier": 0.2},
    "olmo2": {},
    "cohere2": _MIXED | {"logit_scale": 1.5},
    "starcoder2": _WINDOWED,
    "smollm3": {"no_rope_layer_interval": 2},
    "glm4": {"head_dim": 16},
    "mixtral": {"num_local_experts": 4},
    "deepseek_v3": _WHOLE_HEADS | _LATENT | _EXPERTS | _GROUPED | {"v_head_dim": 16},
}
SERVED_IMAGES = ("vipllava", "glm4v")
REFUSED_TEXT = {
    "gpt_oss": _MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "bloom": {},
    "mamba": {},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv"]},
}


def _text(kind):
    *_, tokenizer = _text_only("llama")
    settings = _text_config(tokenizer, **(SERVED_TEXT | REFUSED_TEXT)[kind])
    config = tf.AutoConfig.for_model(kind, **settings)
    return tf.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config, tokenizer


def _vipllava(kind):
    _, older, processor = _llava("llava")
    config = tf.VipLlavaConfig(
        text_config=older.text_config,
        vision_config=older.vision_config,
        image_token_index=older.image_token_index,
        vision_feature_layers=[-2, 1],
    )
    return tf.VipLlavaForConditionalGeneration, config, processor


def _llava_onevision(kind):
    tokenizer = _tokenizer(["<image>", "<video>"])
    size, canvases = {"height": 32, "width": 32}, [[32, 32], [32, 64], [64, 32], [64, 64]]
    config = tf.LlavaOnevisionConfig(
        text_config=_text_config(tokenizer, model_type="qwen2"),
        vision_config=_vision_config(model_type="siglip_vision_model", vision_use_head=False),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        video_token_index=tokenizer.convert_tokens_to_ids("<video>"),
        image_grid_pinpoints=canvases,
    )
    processor = tf.LlavaOnevisionProcessor(
        tf.LlavaOnevisionImageProcessor(size=size, image_grid_pinpoints=canvases),
        tokenizer,
        tf.LlavaOnevisionVideoProcessor(size=size),
        num_image_tokens=64,
        vision_feature_select_strategy="full",
        chat_template=_template(_CHATML, image="<image>\n"),
    )
    return tf.LlavaOnevisionForConditionalGeneration, config, processor


def _glm4v(kind):
    names = {"image": "<|image|>", "video": "<|video|>"}
    for media in ("image", "video"):
        names |= {f"{media}_start": f"<|begin_of_{media}|>", f"{media}_end": f"<|end_of_{media}|>"}
    tokenizer = _tokenizer(names.values())
    rope = {"rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
    vision = {"depth": 2, "num_heads": 2, "hidden_size": 32, "out_hidden_size": 64}
    config = tf.Glm4vConfig(
        text_config=_text_config(tokenizer, rope_parameters=rope | {"rope_type": "default"}),
        vision_config=vision | {"intermediate_size": 48, "image_size": 32, "patch_size": 4},
        **{f"{name}_token_id": tokenizer.convert_tokens_to_ids(t) for name, t in names.items()},
    )
    pixels = {"patch_size": 4, "size": {"shortest_edge": 512, "longest_edge": 8192}}
    processor = tf.Glm4vProcessor(
        tf.Glm4vImageProcessor(**pixels),
        tokenizer,
        tf.Glm4vVideoProcessor(**pixels),
        _template(_CHATML, image="<|begin_of_image|><|image|><|end_of_image|>"),
    )
    return tf.Glm4vForConditionalGeneration, config, processor


BUILDERS = {
    **dict.fromkeys(SERVED_TEXT | REFUSED_TEXT, _text),
    "vipllava": _vipllava,
    "llava_onevision": _llava_onevision,
    "glm4v": _glm4v,
}
