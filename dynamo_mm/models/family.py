"""The record by which a model family joins the registry."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from dynamo_mm.models import llama
from dynamo_mm.models.caches import CacheGroup
from dynamo_mm.models.config import TEXT_DEFAULTS, Json, ModelConfig
from dynamo_mm.models.interface import Decoder, MediaAdapter, SpeechFormat, Tower
from dynamo_mm.models.loading.sharding import Split
from dynamo_mm.models.loading.weights import Weights
from dynamo_mm.models.pooling.head import HeadLoader, score_layer


class DecoderPlan(Protocol):
    """What is known of a decoder from its config alone. `DecoderSpec` is the usual one."""

    @property
    def embedding_width(self) -> int: ...

    @property
    def position_axes(self) -> int: ...

    @property
    def caches(self) -> tuple[CacheGroup, ...]: ...

    @property
    def two_way_tokens(self) -> tuple[int, ...]: ...

    @property
    def splits(self) -> Mapping[str, Split] | None:
        """How ranks divide its layers. None if they cannot."""

    @property
    def load(self) -> Callable[[Weights], Decoder]: ...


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
    # The same for each model_type that the text config may name.
    text_defaults: Mapping[str, Json] = field(default_factory=lambda: TEXT_DEFAULTS)
    # Applies the changes that the family's processor makes to the checkpoint's chat template.
    adapt_template: Callable[[str], str] = str
    decoder: Callable[[ModelConfig], DecoderPlan] = llama.describe  # it refuses what it cannot run
    predictor: Callable[[ModelConfig], DecoderPlan] | None = None  # its MTP layer
    respell: Callable[[Json], Json] = dict  # config.json, in the terms of `read_text_config`
    # A layer's name in the published checkpoints, where transformers renames it as it loads.
    stored_name: Callable[[str], str] = str
    other_names: tuple[str, ...] = ()  # that checkpoints give as model_type and architecture
    # Tells a config.json of this family from one of another that has the same model_type.
    claims: Callable[[Json], bool] = lambda config: False
    pooling: str | None = None  # of a family that cannot generate: how it pools unless told
    pads_texts: bool = False  # to its whole context, as it was trained
    classifier: HeadLoader = score_layer
    page_format: str | None = None  # of an OCR model: the name of its recipe in `convert`
    note: str = ""  # for the start-up line
    speech: Callable[[ModelConfig], SpeechFormat] | None = None  # in place of an adapter
