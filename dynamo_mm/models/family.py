"""The record by which a model family joins the registry."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from dynamo_mm.models.config import Json, ModelConfig
from dynamo_mm.models.interface import MediaAdapter, Tower
from dynamo_mm.models.weights import Weights


@dataclass(frozen=True)
class Family:
    architecture: str
    text_type: str  # where the text config does not name its model_type
    modalities: tuple[str, ...] = ()
    tower: Callable[[ModelConfig, Weights], Tower] | None = None
    adapter: Callable[[ModelConfig, Any], MediaAdapter] | None = None  # takes the tokenizer
    # What transformers assumes for keys that config.json leaves out.
    defaults: Json = field(default_factory=dict)
    vision_defaults: Json = field(default_factory=dict)
    # Applies the changes that the family's processor makes to the checkpoint's chat template.
    adapt_template: Callable[[str], str] = str
