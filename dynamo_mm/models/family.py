"""The record by which a model family joins the registry."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dynamo_mm.models.config import Json, ModelConfig
from dynamo_mm.models.interface import Decoder, MediaAdapter, ModelShape, SpeechFormat, Tower
from dynamo_mm.models.layers.decoder import TextDecoder
from dynamo_mm.models.loading.weights import Weights


@dataclass(frozen=True)
class Family:
    architecture: str
    text_type: str  # where the text config does not name its model_type
    modalities: tuple[str, ...] = ()  # image, video, audio; or speech, which is only transcribed
    tower: Callable[[ModelConfig, Weights], Tower] | None = None
    adapter: Callable[[ModelConfig, Any], MediaAdapter] | None = None  # takes the tokenizer
    # What transformers assumes for keys that config.json leaves out.
    defaults: Json = field(default_factory=dict)
    vision_defaults: Json = field(default_factory=dict)
    # Applies the changes that the family's processor makes to the checkpoint's chat template.
    adapt_template: Callable[[str], str] = str
    decoder: Callable[[ModelConfig, Weights], Decoder] = TextDecoder
    # For another decoder: config.json in the terms of `read_text_config`, and changes to the shape.
    respell: Callable[[Json], Json] = dict
    reshape: Callable[[ModelConfig, ModelShape], ModelShape] = lambda _, shape: shape
    other_names: tuple[str, ...] = ()  # that checkpoints give as model_type and architecture
    speech: Callable[[ModelConfig], SpeechFormat] | None = None  # in place of an adapter
