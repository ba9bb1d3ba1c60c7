"""Makes a `Family` of a transformers class."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from dynamo_mm.errors import StartupError
from dynamo_mm.models.caches import group_layers
from dynamo_mm.models.config import Json, ModelConfig, TextConfig
from dynamo_mm.models.fallback import attention, check, images, placing, survey
from dynamo_mm.models.fallback.architecture import Architecture
from dynamo_mm.models.family import Family
from dynamo_mm.models.interface import Step
from dynamo_mm.models.loading.weights import Weights


def read_config(directory: Path, given: Json) -> tuple[ModelConfig, Family]:
    architecture = Architecture(directory, given)
    with architecture.refusing():
        plan, text = FallbackPlan(architecture), architecture.text
        call = plan.found.calls[0]
        sizes = plan.found.vocab_size, text.hidden_size, 0, len(plan.found.calls)
        heads = call.heads, call.kv_heads, call.head_dim
        read = TextConfig(text.model_type, {}, {}, *sizes, *heads, _context(text), 0.0, tied=False)
    with_images = architecture.takes_images
    return ModelConfig(directory, given, read, {}), Family(
        architecture.name,
        text.model_type,
        ("image",) if with_images else (),
        partial(images.FallbackTower, architecture) if with_images else None,
        partial(images.FallbackAdapter, architecture) if with_images else None,
        decoder=lambda config: plan,
        note=f"{architecture.name} through the transformers fallback",
    )


def _context(text: Any) -> int:
    """Past its original context, longrope changes every position by the step's longest sequence."""
    ropes = getattr(text, "rope_parameters", None) or {}
    limits = [
        rope["original_max_position_embeddings"]
        for rope in (ropes, *ropes.values())
        if isinstance(rope, dict) and rope.get("rope_type") == "longrope"
    ]
    return min([text.max_position_embeddings, *limits])


class FallbackPlan:
    two_way_tokens = ()
    splits = None

    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        self.position_axes = 3 if hasattr(self._unloaded().base_model, "get_rope_index") else 1
        self.found = survey.survey(self._unloaded(), self.position_axes)
        self.embedding_width = self.found.embedding_width
        self.caches, self._places = group_layers([call.remembers for call in self.found.calls])

    def load(self, weights: Weights) -> "FallbackDecoder":
        architecture, kernels = self._architecture, weights.kernels
        with architecture.refusing():
            model = architecture.build(kernels.device, kernels.dtype)
            placing.use_our_products(model, self.found.products, weights)
            decoder = FallbackDecoder(model, attention.PagedLayers(kernels, self._places))
            if kernels.device.type != "meta":
                self._check(model.to(kernels.device), decoder, weights)
            if architecture.takes_images:
                placing.drop_tower(model)
            placing.count_rest(model, weights)
        return decoder

    @torch.inference_mode()
    def _check(self, model: Any, decoder: "FallbackDecoder", weights: Weights) -> None:
        """It leaves our attention plugged in."""
        architecture, unloaded = self._architecture, self._unloaded()
        with check.small_reaches(unloaded):
            shrunk = survey.survey(unloaded, self.position_axes).calls
        for call, small in zip(self.found.calls, shrunk, strict=True):
            if call.reach == small.reach and call.remembers.longest_reach > check.LONGEST_REACH:
                raise StartupError("its window does not follow its config, so cannot be checked")
        tokenizer = architecture.read(transformers.AutoTokenizer)
        kinds = [None, images.Pictures(architecture)] if architecture.takes_images else [None]
        with check.small_reaches(model):
            samples = [check.take_sample(model, tokenizer, k, self.position_axes) for k in kinds]
            attention.plug_in(model)
            for sample in samples:
                check.compare(decoder, sample, self.caches, weights.kernels)

    def _unloaded(self) -> Any:
        return self._architecture.build(torch.device("meta"), torch.float32)


class FallbackDecoder:
    """Its hidden states are already logits, since each class finishes those in its own way."""

    capturable = False

    def __init__(self, model: Any, layers: attention.PagedLayers) -> None:
        self._model = model
        self._layers = layers

    def forward(self, step: Step) -> torch.Tensor:
        table, ids = self._model.get_input_embeddings(), step.token_ids
        if step.media is None:
            rows = table(ids)
        else:  # a placeholder may lie outside the table
            tokens, media = step.media
            rows = table(ids.index_fill(0, tokens, 0))
            rows[tokens] = media.to(rows)
        with attention.handled_by(self._layers.handler(step.caches)):
            return survey.run(self._model, rows, step.positions, step.wanted)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden
