"""What a page's pixels tell without a model: whether it is blank, and which way up it is.

A model cannot be asked: it writes as surely about a blank or turned page as about any other.
"""

import random
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps
from scipy import ndimage

from dynamo_mm.client.convert.letters import judge

_SIDE = 1200
# In pixels of a page that is reduced to that, with the 4 that an outline adds.
_CREASE, _SPECK, _WORD, _PICTURE = 6, 10, 24, 32
# Steps in brightness, of 255.
_LEAST_STEP, _FAINT, _DARK, _MOST_GRAIN, _MOST_SHADING = 7, 32, 110, 48, 100
_FEW_SHAPES, _MOST_SHAPES, _MOST_OF_ONE, _LEAST_LETTER = 100, 600, 60, 7

_Box = tuple[slice, ...]


class Marks(NamedTuple):
    is_blank: bool
    turn: int | None = None  # that sets it upright, in degrees anticlockwise, where that is clear


def find_marks(page: Image.Image) -> Marks:
    small = page if max(page.size) <= _SIDE else ImageOps.contain(page, (_SIDE, _SIDE))
    colours = ndimage.uniform_filter(np.asarray(small), (2, 2, 1))
    inner = tuple(slice(side // 10, side - side // 10) for side in colours.shape[:2])
    outlines = list(_outlines(colours, inner))
    grey, scale = np.asarray(page.convert("L")), max(page.size) / max(small.size)
    random.Random(0).shuffle(outlines)
    shapes: list[np.ndarray] = []
    has_content = False
    for box, step in outlines:
        own = list(islice(_shapes(grey, box, scale), _MOST_OF_ONE))
        short, long = sorted(_sides(box))
        is_large = long > _WORD or (step > _DARK and long > _SPECK + 2)
        has_content |= short > _PICTURE or (is_large and short >= _SPECK - 1 and bool(own))
        count, shapes = len(shapes), shapes + own
        # Clean print is told by a few shapes, which spares most pages the rest.
        is_due = count <= _FEW_SHAPES < len(shapes)
        if len(shapes) > _MOST_SHAPES or (is_due and judge(shapes).is_clean):
            break
    verdict = judge(shapes)
    if verdict.is_mirrored and all(step < _FAINT for _, step in outlines):
        return Marks(True)  # the other side's print, which shows through
    shading = np.ptp(np.percentile(colours[inner], (1, 99), axis=(0, 1)), axis=0).max()
    return Marks(not (has_content or verdict.is_clean or shading > _MOST_SHADING), verdict.turn)


def _outlines(colours: np.ndarray, inner: _Box) -> Iterator[tuple[_Box, int]]:
    """Of words and pictures, each with its sharpest step. Tints and stains have no steps."""
    steps = ndimage.morphological_gradient(colours, (4, 4, 1)).max(axis=2)
    grain = float(np.percentile(steps, 40))
    labels, count = ndimage.label(steps > min(_LEAST_STEP + 3 * grain, _MOST_GRAIN))
    inside = np.bincount(labels[inner].ravel(), minlength=count + 1)
    for number, box in enumerate(ndimage.find_objects(labels), 1):
        short, long = sorted(_sides(box))
        if long < _SPECK:
            continue
        own = labels[box] == number
        is_at_edge = any(s.start == 0 or s.stop == n for s, n in zip(box, steps.shape, strict=True))
        if is_at_edge and inside[number] <= _CREASE * long * (long > _SIDE / 2):
            continue  # the sheet's own edge, or a fold across it
        is_round = not inside[number] and _WORD < long < 1.25 * short < _SIDE / 15
        if not (is_round and ndimage.binary_fill_holes(own).mean() > 0.7):  # a punched hole
            yield box, int(steps[box][own].max())


def _shapes(grey: np.ndarray, box: _Box, scale: float) -> Iterator[np.ndarray]:
    """The separate pieces of ink in an outline, be they dark or light."""
    crop = grey[tuple(slice(int(s.start * scale), int(s.stop * scale) + 1) for s in box)]
    ink = np.abs(crop - np.median(np.r_[crop[0], crop[-1], crop[:, 0], crop[:, -1]]))
    ink = np.minimum(ink / max(np.percentile(ink, 98), 1), 1)
    labels, _ = ndimage.label(ink > 0.5, np.ones((3, 3)))
    for number, part in enumerate(ndimage.find_objects(labels), 1):
        short, long = sorted(_sides(part))
        if _LEAST_LETTER <= long < 4 * short and (own := labels[part] == number).mean() < 0.75:
            yield ink[part] * ndimage.binary_dilation(own)


def _sides(box: _Box) -> list[int]:
    return [each.stop - each.start for each in box]
