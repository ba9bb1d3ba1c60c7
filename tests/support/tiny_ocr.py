"""Tiny checkpoints of the OCR families. A row covers 8 x 8 pixels."""

import transformers as tf

from tests.support.tiny_models import _CHATML, _template, _text_config, _tokenizer, _vision_config
from tests.support.tiny_others import _glm4v


def _lighton(family):
    """Its processor rounds to patches, so a grid's last row or column may fill no square."""
    names = {
        "image": "<|image_pad|>",
        "image_break": "<|vision_pad|>",
        "image_end": "<|vision_end|>",
    }
    tokenizer = _tokenizer(**{f"{name}_token": text for name, text in names.items()})
    config = tf.LightOnOcrConfig(
        text_config=_text_config(tokenizer, model_type="qwen3", head_dim=32),
        vision_config=_vision_config(model_type="pixtral", image_size=64, hidden_act="silu"),
        image_token_id=tokenizer.image_token_id,
    )
    images = tf.PixtralImageProcessor(size={"longest_edge": 64}, patch_size=4)
    template = _template(_CHATML, image=names["image"])
    processor = tf.LightOnOcrProcessor(images, tokenizer, patch_size=4, chat_template=template)
    return tf.LightOnOcrForConditionalGeneration, config, processor


def _paddle(family):
    start, image, end = "<|IMAGE_START|>", "<|IMAGE_PLACEHOLDER|>", "<|IMAGE_END|>"
    tokenizer = _tokenizer([start, end], image_token=image)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    config = tf.PaddleOCRVLConfig(
        text_config=_text_config(tokenizer, head_dim=16, rope_parameters=rope),
        vision_config=_vision_config(),
        image_token_id=tokenizer.image_token_id,
        vision_start_token_id=tokenizer.convert_tokens_to_ids(start),
        vision_end_token_id=tokenizer.convert_tokens_to_ids(end),
    )
    images = tf.PaddleOCRVLImageProcessor(
        patch_size=4, size={"shortest_edge": 256, "longest_edge": 4096}
    )
    processor = tf.PaddleOCRVLProcessor(
        images, tokenizer, _template(_CHATML, image=start + image + end)
    )
    return tf.PaddleOCRVLForConditionalGeneration, config, processor


def _glm(family):
    _, older, processor = _glm4v(family)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    vision = {"depth": 2, "num_heads": 2, "hidden_size": 32, "out_hidden_size": 64}
    ids = {name: value for name, value in older.to_dict().items() if name.endswith("_token_id")}
    config = tf.GlmOcrConfig(
        text_config=_text_config(processor.tokenizer, rope_parameters=rope),
        vision_config=vision | {"intermediate_size": 48, "patch_size": 4},
        **ids,
    )
    return tf.GlmOcrForConditionalGeneration, config, processor


BUILDERS = {"lighton_ocr": _lighton, "paddleocr_vl": _paddle, "glm_ocr": _glm}
