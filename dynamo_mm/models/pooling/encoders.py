"""What the encoders of whole texts share. They remember nothing, so a text is never cut."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from dynamo_mm.models.interface import Step
from dynamo_mm.models.loading.weights import Weights


class TextEncoderModel(ABC):
    """A `Decoder` whose `logits` are states. Its positions' second axis is a token's segment."""

    capturable = False

    @abstractmethod
    def forward(self, step: Step) -> torch.Tensor: ...

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden.float()


@dataclass(frozen=True)
class EncoderPlan:
    embedding_width: int
    load: Callable[[Weights], TextEncoderModel]
    position_axes = 2
    caches = ()
    two_way_tokens = ()
    splits = None


def text_lengths(positions: torch.Tensor) -> Sequence[int]:
    starts = (positions == 0).nonzero()[:, 0].tolist()
    return [end - start for start, end in zip(starts, [*starts[1:], len(positions)], strict=True)]
