"""Tiny checkpoints of Ministral 3, Mistral 3 and Pixtral."""

import transformers as tf

from tests.support.tiny_models import (
    _CHATML,
    CONTEXT,
    WINDOW,
    _template,
    _text_config,
    _text_only,
    _tokenizer,
    _vision_config,
)

# Every prompt is longer than this original context, so its queries are scaled.
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": CONTEXT / 16,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def _ministral3(family):
    *_, tokenizer = _text_only("mistral")
    text = _text_config(tokenizer, head_dim=32, sliding_window=WINDOW, rope_parameters=dict(_YARN))
    return tf.Ministral3ForCausalLM, tf.Ministral3Config(**text), tokenizer


def _with_tower(family):
    """A row covers 8 x 8 pixels, and an image has at most 8 x 8 rows."""
    tokenizer = _tokenizer(["[IMG]", "[IMG_BREAK]", "[IMG_END]"])
    shared = {"image_token_index": tokenizer.convert_tokens_to_ids("[IMG]")}
    if family == "mistral3":
        model_class, patch, merge = tf.Mistral3ForConditionalGeneration, 4, 2
        text = {"model_type": "ministral3", "head_dim": 32, "rope_parameters": dict(_YARN)}
        activation = "silu"
    else:
        model_class, patch, merge = tf.LlavaForConditionalGeneration, 8, 1
        text = {"model_type": "mistral", "sliding_window": WINDOW}
        shared |= {"vision_feature_layer": -1, "vision_feature_select_strategy": "full"}
        activation = "gelu"
    vision = _vision_config(
        model_type="pixtral", image_size=64, patch_size=patch, hidden_act=activation
    )
    config = model_class.config_class(
        text_config=_text_config(tokenizer, **text), vision_config=vision, **shared
    )
    processor = tf.PixtralProcessor(
        tf.PixtralImageProcessor(size={"longest_edge": 64}, patch_size=patch),
        tokenizer,
        patch_size=patch,
        spatial_merge_size=merge,
        chat_template=_template(_CHATML, image="[IMG]"),
    )
    return model_class, config, processor


BUILDERS = {"ministral3": _ministral3, "mistral3": _with_tower, "pixtral": _with_tower}
