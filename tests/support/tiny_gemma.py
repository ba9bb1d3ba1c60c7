"""Tiny Gemma checkpoints. Between them, the two of Gemma 4 with towers have all its options."""

import torch
import transformers as tf

from tests.support.tiny_models import (
    _CHATML,
    WINDOW,
    _template,
    _text_config,
    _text_only,
    _tokenizer,
    _vision_config,
)

_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA3 = {
    "head_dim": 32,
    "query_pre_attn_scalar": 48,
    "sliding_window": WINDOW,
    "layer_types": [_SLIDING, _FULL, _SLIDING],
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "final_logit_softcapping": 6.0,
}
# As the small published sizes: shared KV, inputs by layer, and bounds in the towers.
_SMALL = {
    "num_hidden_layers": 5,
    "layer_types": [_SLIDING, _FULL, _SLIDING, _SLIDING, _FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
}
# As the large ones: experts, values from keys, and images that see ahead.
_LARGE = {
    "layer_types": [_SLIDING, _SLIDING, _FULL],
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_key_value_heads": 4,
    "num_global_key_value_heads": 2,
    "use_bidirectional_attention": "vision",
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 48,
}


def _gemma4_text(tokenizer, size):
    heads = {"head_dim": 16, "global_head_dim": 32, "sliding_window": WINDOW}
    table = {"vocab_size_per_layer_input": len(tokenizer), "pad_token_id": tokenizer.pad_token_id}
    return _text_config(tokenizer, **heads, **table, final_logit_softcapping=6.0) | size


def _without_tower(family):
    *_, tokenizer = _text_only("llama")
    if family == "gemma4_text":
        return (
            tf.Gemma4ForCausalLM,
            tf.Gemma4TextConfig(**_gemma4_text(tokenizer, _SMALL)),
            tokenizer,
        )
    return (
        tf.Gemma3ForCausalLM,
        tf.Gemma3TextConfig(**_text_config(tokenizer, **_GEMMA3)),
        tokenizer,
    )


def _gemma3(family):
    """A tile is 40 pixels and 25 rows, which is more than the window."""
    tokenizer = _tokenizer(
        boi_token="<start_of_image>", image_token="<image_soft_token>", eoi_token="<end_of_image>"
    )
    config = tf.Gemma3Config(
        text_config=_text_config(tokenizer, **_GEMMA3),
        vision_config=_vision_config(image_size=40, vision_use_head=False),
        mm_tokens_per_image=25,
        image_token_index=tokenizer.image_token_id,
    )
    images = tf.Gemma3ImageProcessor(size={"height": 40, "width": 40})
    template = _template(_CHATML, image="<start_of_image>")
    processor = tf.Gemma3Processor(images, tokenizer, template, image_seq_length=25)
    return tf.Gemma3ForConditionalGeneration, config, processor


def _gemma4(family):
    """A row covers 8 x 8 pixels. A picture has up to 140 rows, and a clip 13 frames of 70."""
    is_small = family == "gemma4_with_audio"
    markers = {kind: f"<|{kind}|>" for kind in ("image", "video", "audio")}
    tokenizer = _tokenizer(
        [markers["video"]],
        **{"boi_token": "<|image>", "image_token": markers["image"], "eoi_token": "<image|>"},
        **{"boa_token": "<|audio>", "audio_token": markers["audio"], "eoa_token": "<audio|>"},
    )
    cells = {"patch_size": 4, "pooling_kernel_size": 2}
    vision = _vision_config(num_key_value_heads=2, head_dim=16, position_embedding_size=600) | cells
    audio = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    audio |= {
        "subsampling_conv_channels": [16, 8],
        "output_proj_dims": 48,
        "attention_logit_cap": 5.0,
    }
    config = tf.Gemma4Config(
        text_config=_gemma4_text(tokenizer, _SMALL if is_small else _LARGE),
        vision_config=vision | {"use_clipped_linears": is_small, "standardize": not is_small},
        audio_config=audio if is_small else None,
        **{f"{kind}_token_id": tokenizer.convert_tokens_to_ids(t) for kind, t in markers.items()},
    )
    processor = tf.Gemma4Processor(
        tf.Gemma4AudioFeatureExtractor(feature_size=16),
        tf.Gemma4ImageProcessor(**cells, max_soft_tokens=140),
        tokenizer,
        tf.Gemma4VideoProcessor(**cells, num_frames=13),
        _template(_CHATML, **markers),
    )
    return tf.Gemma4ForConditionalGeneration, config, processor


def adjust(model):
    """Gives the stored buffers values that matter, and scores the spread of other families'."""
    generator, is_third = torch.Generator().manual_seed(1), "gemma3" in model.config.model_type
    for name, tensor in model.state_dict().items():
        noise = torch.rand(tensor.shape, generator=generator)
        if name.endswith(("_min", "_max")):
            tensor.copy_((1.5 + noise) * (-1 if name.endswith("_min") else 1))
        elif name.endswith(("layer_scalar", "std_scale", "std_bias")):
            tensor.copy_(0.5 + noise)
        elif "embed_tokens" in name:
            tensor *= 0.5
        elif is_third and name.endswith("norm.weight") and "vision_tower" not in name:
            tensor -= 1  # these norms add it again
        elif name.endswith("router.proj.weight"):
            tensor *= 4  # as after training, a near tie is then between experts that weigh little
        elif name.endswith("q_norm.weight"):
            tensor *= 0.3


BUILDERS = {
    "gemma3": _gemma3,
    **dict.fromkeys(("gemma4", "gemma4_with_audio"), _gemma4),
    **dict.fromkeys(("gemma3_text", "gemma4_text"), _without_tower),
}
