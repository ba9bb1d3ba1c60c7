"""Which way up print is, by how well its shapes match known letters when they are turned."""

import string
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from scipy import ndimage

_SIDE = 20
_FONTS = (
    *("DejaVuSans", "DejaVuSans-Bold", "DejaVuSans-Oblique", "DejaVuSansMono"),
    *("DejaVuSerif", "DejaVuSerif-Bold", "STIXGeneral", "STIXGeneralBol", "STIXGeneralItalic"),
)
# Cyrillic and Greek. Then Hebrew, Armenian, Georgian and Arabic, which only the first font has.
_COMMON = (*range(0x410, 0x450), *range(0x3B1, 0x3CA))
_RARE = (*range(0x5D0, 0x5EB), *range(0x561, 0x587), *range(0x10D0, 0x10F1), *range(0x627, 0x63B))
# Mean correlations. Photos and other scripts reach 0.80, poor scans 0.83 and clean print 0.92.
_KNOWN, _CLEAN = 0.82, 0.92
# In standard errors, by which a turn must fit better than none: for clean print, and for any.
_CLEAN_LEAD, _LEAD = 1.3, 2.2
_LEAST_SPREAD = 0.03


class Verdict(NamedTuple):
    turn: int | None = None  # in degrees anticlockwise; None for shapes of no known script
    is_clean: bool = False
    is_mirrored: bool = False


def judge(shapes: Sequence[np.ndarray]) -> Verdict:
    """Each shape is ink from 0 to 1."""
    if not shapes:
        return Verdict()
    squares = np.stack([_square(shape) for shape in shapes])
    views = [np.rot90(each, n, (1, 2)) for each in (squares, squares[:, :, ::-1]) for n in range(4)]
    fits = np.stack([(view.reshape(len(shapes), -1) @ _letters().T).max(axis=1) for view in views])
    means = fits.mean(axis=1)
    best = int(means[:4].argmax())
    is_mirrored = bool(means[4:].max() > max(means[best] + 0.002, _KNOWN))
    if means[best] < _KNOWN:
        return Verdict(is_mirrored=is_mirrored)
    gains, is_clean = fits[best] - fits[0], bool(means[best] > _CLEAN)
    lead = gains.sum() / np.linalg.norm(np.maximum(np.abs(gains), _LEAST_SPREAD))
    is_turned = lead > (_CLEAN_LEAD if is_clean else _LEAD)
    return Verdict(90 * best if is_turned else 0, is_clean, is_mirrored)


@cache
def _letters() -> np.ndarray:
    """The fonts come with matplotlib, so every host has the same."""
    squares = []
    for name in _FONTS:
        font = ImageFont.truetype(Path(matplotlib.get_data_path(), f"fonts/ttf/{name}.ttf"), 48)
        codes = (*_COMMON, *_RARE) if name == _FONTS[0] else _COMMON
        for letter in (*string.ascii_letters, *string.digits, *map(chr, codes)):
            image = Image.new("L", (96, 96))
            ImageDraw.Draw(image).text((16, 16), letter, 255, font)
            squares.append(_square(np.asarray(image.crop(image.getbbox())) / 255).ravel())
    return np.stack(squares)


def _square(shape: np.ndarray) -> np.ndarray:
    """Widths vary by font, so they count only by half."""
    height, width = (
        max(3, round(_SIDE * (side / max(shape.shape)) ** 0.5)) for side in shape.shape
    )
    image = Image.fromarray(shape.astype(np.float32))
    image = image.resize((width - width % 2, height - height % 2), Image.Resampling.BILINEAR)
    image = ImageOps.expand(
        image, ((_SIDE - image.width) // 2 + 2, (_SIDE - image.height) // 2 + 2)
    )
    square = ndimage.gaussian_filter(np.asarray(image), 0.8)
    square -= square.mean()
    return square / np.linalg.norm(square)
