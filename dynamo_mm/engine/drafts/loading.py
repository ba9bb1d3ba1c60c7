"""Opens the model that drafts, and gives it its memory."""

from dataclasses import dataclass

import numpy as np
import torch

from dynamo_mm.config.engine import OWN_LAYER, EngineConfig
from dynamo_mm.engine.cache import memory
from dynamo_mm.errors import StartupError
from dynamo_mm.kernels import Kernels
from dynamo_mm.models.caches import KvGroup
from dynamo_mm.models.download import fetch_model
from dynamo_mm.models.interface import Decoder, ModelShape, Tower
from dynamo_mm.models.layers.predictor import Predictor
from dynamo_mm.models.registry import Model, open_model

# Whisper's last tokens, from its tasks to its times. Later versions have more languages before.
_AFTER_LANGUAGES = 6 + 1501


@dataclass(frozen=True)
class DraftModel:
    decoder: Decoder
    shape: ModelShape
    pools: tuple[torch.Tensor, ...]  # of equally many blocks
    vocabulary: int  # of the model that it drafts for
    tower: Tower | None = None  # of a speech model, which hears the sound for itself
    own_ids: np.ndarray | None = None  # for each token of that vocabulary, if they differ

    @property
    def reads_states(self) -> bool:
        return isinstance(self.decoder, Predictor)

    def next_states(self, hidden: torch.Tensor) -> torch.Tensor | None:
        """What stands for the main model's states, behind a token that it has not seen."""
        return self.decoder.onward(hidden) if isinstance(self.decoder, Predictor) else None


def open_draft_model(model: Model, name: str) -> Model:
    if model.pooling:
        raise StartupError("a draft model is only for a model that writes text")
    if name == OWN_LAYER:
        return model.predictor()
    draft = open_model(fetch_model(name), task="generate")
    if _hearing(draft) != _hearing(model):
        raise StartupError(f"{name} cannot draft: Whisper drafts for Whisper, and for no other")
    if not all(isinstance(g, KvGroup) for g in draft.shape.caches):
        raise StartupError(f"{name} cannot draft: only a model of plain attention layers can")
    ours, theirs = (each.load_tokenizer().get_vocab() for each in (model, draft))
    # Models of one line differ in a few special tokens.
    if sum(ours.get(token) == number for token, number in theirs.items()) < 0.95 * len(theirs):
        raise StartupError(f"{name} cannot draft for this model: it has another tokenizer")
    return draft


def _hearing(model: Model) -> tuple[int, int] | None:
    form = model.load_speech_format()
    return (form.window, form.rows) if form else None


def load_draft_model(
    draft: Model, vocabulary: int, config: EngineConfig, kernels: Kernels, kv_bytes: int
) -> DraftModel:
    size, dtype, caches = config.tokens_per_block, kernels.dtype, draft.shape.caches
    blocks = max(1, kv_bytes // sum(group.pool(1, size, dtype).nbytes for group in caches))
    shapes = (group.pool(blocks, size, dtype).shape for group in caches)
    pools = tuple(memory.allocate(shape, dtype, kernels.device) for shape in shapes)
    decoder, tower, own_ids = draft.load_decoder(kernels, config.quantization), None, None
    if "speech" in draft.modalities:
        tower = draft.load_tower(kernels, config.quantization)
        if shift := draft.shape.vocab_size - vocabulary:
            own_ids = np.arange(vocabulary)
            own_ids[-_AFTER_LANGUAGES:] += shift
    return DraftModel(decoder, draft.shape, pools, vocabulary, tower, own_ids)
