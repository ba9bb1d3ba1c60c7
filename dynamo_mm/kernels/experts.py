"""Sends each token through the experts that a router chose for it, in plain torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from dynamo_mm.kernels.reference import Linear

Expert = tuple[Linear, Linear]  # into its inner width, with the activation, and back


@dataclass(frozen=True, eq=False)
class Routing:
    """From a router's logits to each token's experts and their factors."""

    experts: int
    chosen: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalized: bool = True  # the chosen scores are divided by their sum
    scale: float = 1.0
    scales_inputs: bool = False  # a factor applies before its expert, and not after
    # Both are float32 [experts], on the device.
    favour: torch.Tensor | None = None  # added to the scores, only to choose
    factors: torch.Tensor | None = None

    def choose(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The experts' numbers and their factors, both [tokens, chosen]. Ties go to the first."""
        scores = logits.softmax(1) if self.scoring == "softmax" else logits.sigmoid()
        ranks = logits if self.favour is None else scores + self.favour
        choices = ranks.argsort(dim=1, descending=True, stable=True)[:, : self.chosen]
        scores = scores.gather(1, choices)
        if self.normalized:
            scores /= scores.sum(1, keepdim=True) + 1e-20
        if self.factors is not None:
            scores *= self.factors[choices]
        return choices, scores * self.scale


class RoutedExperts:
    """Holds the experts from number `first` on. Any others add nothing."""

    def __init__(self, experts: Sequence[Expert], first: int, routing: Routing) -> None:
        self._experts = experts
        self._first = first
        self._routing = routing
        # The host waits for each expert's count of tokens, which a CUDA graph cannot do.
        self.capturable = not experts

    def __call__(
        self, x: torch.Tensor, logits: torch.Tensor, residual: torch.Tensor | None = None
    ) -> torch.Tensor:
        """`logits` is float32 [tokens, experts]. The result may be `residual`, changed in place."""
        routing = self._routing
        if not self._experts:
            return torch.zeros_like(x) if residual is None else residual
        choices, scores = routing.choose(logits)
        order = choices.flatten().argsort(stable=True)
        counts = choices.flatten().bincount(minlength=routing.experts).tolist()
        tokens = (order // routing.chosen).split(counts)[self._first :]
        factors = scores.flatten()[order, None].split(counts)[self._first :]
        total = torch.zeros_like(x, dtype=torch.float32)
        for (up, down), rows, factor in zip(self._experts, tokens, factors, strict=False):
            if not len(rows):
                continue
            if routing.scales_inputs:
                total.index_add_(0, rows, down(up((x[rows] * factor).to(x.dtype))).float())
            else:
                total.index_add_(0, rows, down(up(x[rows])) * factor)
        return (total if residual is None else total.add_(residual)).to(x.dtype)
