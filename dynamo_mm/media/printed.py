"""Tells pages, screenshots and charts from photos."""

import numpy as np
from PIL import Image

_SIDE = 768
# Steps in grey between neighbours.
_FLAT, _SHARP = 4, 48
# Of all edges. Photos have under a fifth, and clean text over half.
_LEAST_SHARP_SHARE = 0.2


def looks_printed(image: Image.Image) -> bool:
    """Print is mostly flat, and its edges are sharp."""
    size = [max(1, side * _SIDE // max(*image.size, _SIDE)) for side in image.size]
    grey = image.resize((size[0], size[1]), Image.Resampling.BOX).convert("L")
    steps = np.abs(np.diff(np.asarray(grey, np.int16), axis=1))
    edges = np.count_nonzero(steps > _FLAT)
    sharp = np.count_nonzero(steps > _SHARP)
    return bool(edges < steps.size / 2 and sharp > edges * _LEAST_SHARP_SHARE)
