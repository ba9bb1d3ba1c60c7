"""A checkpoint's MTP layer: from a hidden state and the token drawn there, the token after it."""

from dataclasses import dataclass, replace

import torch

from dynamo_mm.kernels.operations import Values
from dynamo_mm.models.caches import CacheGroup
from dynamo_mm.models.interface import Step
from dynamo_mm.models.layers.decoder import DecoderEntry, DecoderSpec
from dynamo_mm.models.layers.specs import STREAM, LayerSpec, NormSpec
from dynamo_mm.models.loading.weights import Weights


@dataclass(frozen=True)
class PredictorSpec:
    """A `DecoderPlan`. A step's `media` has, for every token, `state_of` or `onward`."""

    main: DecoderSpec
    layer: LayerSpec
    token_norm: NormSpec
    state_norm: NormSpec
    projection: str  # of a token and its state, side by side
    final_norm: NormSpec

    two_way_tokens = ()
    splits = None

    @property
    def embedding_width(self) -> int:
        return self.main.hidden

    @property
    def position_axes(self) -> int:
        return self.decoder.position_axes

    @property
    def caches(self) -> tuple[CacheGroup, ...]:
        return self.decoder.caches

    @property
    def decoder(self) -> DecoderSpec:
        return replace(self.main, layers=[self.layer], final_norm=self.final_norm, deep_inputs=0)

    def load(self, weights: Weights) -> "Predictor":
        return Predictor(self, weights)


class Predictor:
    capturable = False

    def __init__(self, spec: PredictorSpec, weights: Weights) -> None:
        width, self._kernels = spec.main.hidden, weights.kernels
        self._main_norm, self._token_norm, self._state_norm, self._own_norm = (
            norm.load(weights, width)
            for norm in (spec.main.final_norm, spec.token_norm, spec.state_norm, spec.final_norm)
        )
        self._project = weights.linear({spec.projection: width}, 2 * width, bias=False)
        self._decoder = replace(spec.decoder, wrap_entry=self._joining).load(weights)

    def forward(self, step: Step) -> torch.Tensor:
        return self._decoder.forward(step)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._decoder.logits(hidden)

    def state_of(self, main_hidden: torch.Tensor) -> torch.Tensor:
        return self._kernels.norm(main_hidden, self._main_norm)

    def onward(self, own_hidden: torch.Tensor) -> torch.Tensor:
        return self._kernels.norm(own_hidden, self._own_norm)

    def _joining(self, weights: Weights, embed: DecoderEntry) -> DecoderEntry:
        def enter(step: Step) -> tuple[Step, Values]:
            assert step.media is not None
            norm, tokens = self._kernels.norm, embed(replace(step, media=None))[1][STREAM]
            halves = norm(tokens, self._token_norm), norm(step.media[1], self._state_norm)
            return step, {STREAM: self._project(torch.cat(halves, dim=1))}

        return enter
