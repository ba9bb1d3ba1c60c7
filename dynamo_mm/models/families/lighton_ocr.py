"""LightOnOCR: Mistral 3's tower before a Qwen3 decoder, with no tokens between a picture's rows."""

import math
from typing import Any

from dynamo_mm.models.config import ModelConfig, require
from dynamo_mm.models.families import pixtral
from dynamo_mm.models.family import Family
from dynamo_mm.models.media import Layout

# The first checkpoints have this name, and Mistral 3's model_type.
_FIRST_NAME = "LightOnOCRForConditionalGeneration"
_FIXED = {
    "vision_feature_layer": -1,
    "projector_hidden_act": "gelu",
    "multimodal_projector_bias": False,
}


class LightOnOcrTower(pixtral.MergingTower):
    _name, _projector = "vision_encoder", "vision_projection"


class LightOnOcrAdapter(pixtral.PixtralAdapter):
    def __init__(self, config: ModelConfig, tokenizer: Any) -> None:
        self._image_id = config.top["image_token_id"]
        super().__init__(config, tokenizer)
        patch, given = config.vision["patch_size"], self._images.patch_size
        self._step = given if isinstance(given, int) else given["height"]
        require("image processor's patch_size", self._step, patch, self._cell)

    def expand(self, layout: Layout) -> str:
        return self.markers["image"] * math.prod(layout.grid)

    def _own_tokens(self) -> list[str]:
        return [self._tokenizer.convert_ids_to_tokens(self._image_id)]


LIGHTON_OCR = Family(
    "LightOnOcrForConditionalGeneration",
    "qwen3",
    ("image",),
    LightOnOcrTower,
    LightOnOcrAdapter,
    defaults={"spatial_merge_size": 2, "image_token_id": 151655, "tie_word_embeddings": True},
    vision_defaults=pixtral.VISION_DEFAULTS,
    respell=lambda config: config | _FIXED,
    other_names=(_FIRST_NAME,),
    claims=lambda config: _FIRST_NAME in (config.get("architectures") or ()),
    page_format="lighton_ocr",
)
