"""Sends each token through the experts that a router chose for it."""

from collections.abc import Callable, Mapping

import torch

Expert = Callable[[torch.Tensor], torch.Tensor]


def mix(
    experts: Mapping[int, Expert],
    x: torch.Tensor,
    choices: torch.Tensor,
    scores: torch.Tensor,
    *,
    scale_inputs: bool = False,
) -> torch.Tensor:
    """The sum over each token's `choices`, of those in `experts`, weighted by `scores`.

    Both are [tokens, choices]. Reading the counts waits for the device.
    """
    order = choices.flatten().argsort(stable=True)
    counts = choices.flatten().bincount().tolist()
    tokens = (order // choices.shape[1]).split(counts)
    factors = scores.flatten()[order, None].split(counts)
    total = torch.zeros_like(x, dtype=torch.float32)
    for number, (rows, factor) in enumerate(zip(tokens, factors, strict=True)):
        if len(rows) and number in experts:
            if scale_inputs:
                result = experts[number]((x[rows] * factor).to(x.dtype)).float()
            else:
                result = experts[number](x[rows]) * factor
            total.index_add_(0, rows, result)
    return total.to(x.dtype)
