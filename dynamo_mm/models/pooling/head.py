"""From pooled states to a vector or a score. Each goes alone, so no batch changes its rounding."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F

from dynamo_mm.errors import StartupError
from dynamo_mm.models.config import ModelConfig
from dynamo_mm.models.loading.checkpoint import Checkpoint, Cut, RandomTensors, TensorSource
from dynamo_mm.models.pooling.settings import PoolingSettings

Layer = Callable[[torch.Tensor], torch.Tensor]
# Takes the source and the width.
HeadLoader = Callable[[TensorSource, int], list[Layer]]


def dense_layer(
    source: TensorSource, name: str, outputs: int, inputs: int, bias: bool = True
) -> Layer:
    """In float32, on the host: it is too small to matter, and scores need the digits."""
    weight, offsets = torch.empty(outputs, inputs), torch.zeros(outputs)
    source.read(f"{name}.weight", weight)
    if bias:
        source.read(f"{name}.bias", offsets)
    return partial(F.linear, weight=weight, bias=offsets)


def score_layer(source: TensorSource, width: int) -> list[Layer]:
    """The head of a decoder that classifies."""
    return [dense_layer(source, "score", 1, width, bias=False)]


class PoolingHead:
    def __init__(
        self,
        settings: PoolingSettings,
        config: ModelConfig,
        source: TensorSource,
        classifier: HeadLoader,
        width: int,
    ) -> None:
        self._layers: list[Layer] = []
        if settings.classifies:
            self._layers = classifier(source, width)
        elif settings.answers:
            self._layers = [_answer_layer(source, config, settings.answers)]
        for dense in settings.dense:
            if dense.inputs != width:
                raise StartupError(f"{dense.folder} takes {dense.inputs} values, and gets {width}")
            own = source if isinstance(source, RandomTensors) else Checkpoint(dense.folder)
            layer = dense_layer(own, "linear", dense.outputs, width, dense.bias)
            self._layers += [layer, getattr(torch.nn, dense.activation)()]
            width = dense.outputs

    def __call__(self, pooled: np.ndarray) -> np.ndarray:
        x = torch.from_numpy(pooled).float()
        for layer in self._layers:
            x = layer(x)
        return x.numpy()


def _answer_layer(source: TensorSource, config: ModelConfig, ids: tuple[int, ...]) -> Layer:
    """How much likelier yes is than no."""
    text = config.text
    name = "lm_head.weight" if "lm_head.weight" in source else "embed_tokens.weight"
    if not (text.tied or name == "lm_head.weight" or isinstance(source, RandomTensors)):
        raise StartupError("this model cannot rerank: its weights have no lm_head")
    rows, cap = (
        torch.empty(len(ids), 1, text.hidden_size),
        text.settings.get("final_logit_softcapping"),
    )
    for row, token in zip(rows, ids, strict=True):
        source.read(name, row, Cut(0, range(token, token + 1), text.vocab_size))

    def difference(x: torch.Tensor) -> torch.Tensor:
        logits = rows @ x
        logits = (logits / cap).tanh() * cap if cap else logits
        return logits[0] - logits[1:].sum(0)

    return difference
