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

from dynamo_mm.media.documents.letters import judge, pieces_of, shapes_of

_SIDE = 1200
_COARSE = 1.1  # times that. Such a page is enlarged, to part its letters
# In pixels of a page that is reduced to that, with the 4 that an outline adds.
_CREASE, _SPECK, _WORD, _PICTURE = 6, 10, 24, 32
# Steps in brightness, of 255.
_LEAST_STEP, _FAINT, _DARK, _MOST_GRAIN, _MOST_SHADING = 7, 32, 110, 48, 100
_FEW_SHAPES, _MOST_SHAPES, _MOST_OF_ONE = 100, 600, 60
_LEAST_INK = 0.1  # of a word's box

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
    has_content, across, down = False, 0, 0
    share = max(_MOST_OF_ONE, _MOST_SHAPES // max(len(outlines), 1))
    for box, step in outlines:
        ink = _ink(grey, box, scale)
        pieces = pieces_of(ink)
        own = list(islice(shapes_of(ink, pieces), share))
        height, width = _sides(box)
        short, long = sorted((height, width))
        is_large = long > _WORD or (step > _DARK and long > _SPECK + 2)
        # Dirt is one lump. Small print, bars and joined letters have no letter's shape either.
        is_group = short > _CREASE and pieces.max() > 2 and ink.mean() > _LEAST_INK
        is_print = is_group or (own and short >= _SPECK - 1)
        has_content |= short > _PICTURE or bool(is_large and is_print)
        if own and long > 3 * short:
            across, down = across + width, down + height
        count, shapes = len(shapes), shapes + own
        # Clean print is told by a few shapes, which spares most pages the rest.
        is_due = count <= _FEW_SHAPES < len(shapes)
        if len(shapes) > _MOST_SHAPES or (is_due and judge(shapes).is_clean):
            break
    verdict = judge(shapes)
    if verdict.turn in (90, 270) and across > 2 * down:  # letters that run together look turned
        verdict = verdict._replace(turn=None)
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
        if short > _SIDE / 2 and not inside[number]:
            continue  # the scanner's lid, all around it
        is_round = not inside[number] and _WORD < long < 1.25 * short < _SIDE / 15
        if not (is_round and ndimage.binary_fill_holes(own).mean() > 0.7):  # a punched hole
            yield box, int(steps[box][own].max())


def _ink(grey: np.ndarray, box: _Box, scale: float) -> np.ndarray:
    """From 0 to 1, be it dark or light."""
    crop = grey[tuple(slice(int(s.start * scale), int(s.stop * scale) + 1) for s in box)]
    if scale < _COARSE:
        size = 2 * crop.shape[1], 2 * crop.shape[0]
        crop = np.asarray(Image.fromarray(crop).resize(size, Image.Resampling.LANCZOS))
    ink = np.abs(crop - np.median(np.r_[crop[0], crop[-1], crop[:, 0], crop[:, -1]]))
    return np.minimum(ink / max(np.percentile(ink, 98), 1), 1)


def _sides(box: _Box) -> list[int]:
    return [each.stop - each.start for each in box]
