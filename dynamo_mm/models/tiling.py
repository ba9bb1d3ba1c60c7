"""Chooses among a family's ways to cut a picture, by its real size and a budget of pixels."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

Size = tuple[int, int]  # width and height

# The next tiling up costs two to five times as much, which a small loss of pixels does not justify.
_ENOUGH = 0.75


@dataclass(frozen=True)
class Tiling:
    options: Mapping[str, Any]  # with which `process_image` cuts the picture in this way
    pixels: int  # of its tiles together, without an overview
    kept: float  # the share of the picture's pixels that they hold; enlarging adds nothing


def stretched(options: Mapping[str, Any], picture: Size, canvas: Size) -> Tiling:
    """The picture fills the canvas, whatever its shape."""
    across, down = (min(1, room / side) for room, side in zip(canvas, picture, strict=True))
    return Tiling(options, canvas[0] * canvas[1], across * down)


def fitted(options: Mapping[str, Any], picture: Size, canvas: Size) -> Tiling:
    """The picture is scaled into the canvas, and keeps its shape."""
    scale = min(1, canvas[0] / picture[0], canvas[1] / picture[1])
    return Tiling(options, canvas[0] * canvas[1], scale**2)


def choose(tilings: Iterable[Tiling], budget: int) -> Mapping[str, Any]:
    """The cheapest that keeps enough or, failing that, the sharpest within the budget."""
    cheapest, *others = sorted(tilings, key=lambda tiling: tiling.pixels)
    allowed = [cheapest, *(each for each in others if each.pixels <= max(budget, cheapest.pixels))]
    return max(allowed, key=lambda tiling: min(tiling.kept, _ENOUGH)).options
