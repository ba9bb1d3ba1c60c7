"""Which way up print is, by how well its shapes match known letters when they are turned."""

import string
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps
from scipy import ndimage

# A sample of Chinese, Japanese and Korean characters, since few hosts have their fonts.
CJK_SHEET = Path(__file__).with_name("cjk.png")
_SIDE, _LEAST_LETTER = 20, 7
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
_CJK_KNOWN, _CJK_LEAD = 0.81, 5
_LEAST_SPREAD = 0.03


class Verdict(NamedTuple):
    turn: int | None = None  # in degrees anticlockwise; None where that is not clear
    is_clean: bool = False
    is_mirrored: bool = False


def pieces_of(ink: np.ndarray) -> np.ndarray:
    """Labels each separate one. Ink is from 0 to 1."""
    return ndimage.label(ink > 0.5, np.ones((3, 3)))[0]


def shapes_of(ink: np.ndarray, pieces: np.ndarray) -> Iterator[np.ndarray]:
    """The pieces that are no specks, bars or blots."""
    for number, part in enumerate(ndimage.find_objects(pieces), 1):
        short, long = sorted(pieces[part].shape)
        if _LEAST_LETTER <= long < 4 * short and (own := pieces[part] == number).mean() < 0.75:
            yield ink[part] * ndimage.binary_dilation(own)


def judge(shapes: Sequence[np.ndarray]) -> Verdict:
    if not shapes:
        return Verdict()
    squares = np.stack([_square(shape) for shape in shapes])
    fits = np.vstack([_fits(each, _letters()) for each in (squares, squares[:, :, ::-1])])
    means = fits.mean(axis=1)
    best = int(means[:4].argmax())
    is_mirrored = bool(means[4:].max() > max(means[best] + 0.002, _KNOWN))
    is_clean = bool(means[best] > _CLEAN)
    if means[best] < _KNOWN and (turn := _cjk_turn(squares, means[best])) is not None:
        return Verdict(turn)
    leads = _lead(fits[best] - fits[0]) > (_CLEAN_LEAD if is_clean else _LEAD)
    is_clear = means[best] >= _KNOWN and (leads or not best)
    return Verdict(90 * best if is_clear else None, is_clean, is_mirrored)


def _cjk_turn(squares: np.ndarray, fit_of_letters: float) -> int | None:
    """So many strokes fit any shape somewhat, so one turn must lead all the others by far."""
    fits = _fits(squares, _cjk())
    best = int(fits.mean(axis=1).argmax())
    lead = min(_lead(fits[best] - other) for other in np.delete(fits, best, axis=0))
    is_clear = lead > _CJK_LEAD and fits[best].mean() > max(_CJK_KNOWN, fit_of_letters + 0.04)
    return 90 * best if is_clear else None


def _fits(squares: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Each square's best correlation, by quarter turn."""
    views = (np.rot90(squares, turns, (1, 2)).reshape(len(squares), -1) for turns in range(4))
    return np.stack([(view @ known.T).max(axis=1) for view in views])


def _lead(gains: np.ndarray) -> float:
    return float(gains.sum() / np.linalg.norm(np.maximum(np.abs(gains), _LEAST_SPREAD)))


@cache
def _cjk() -> np.ndarray:
    with Image.open(CJK_SHEET) as sheet:
        ink = np.asarray(sheet.convert("L")) / 255
    return np.stack([_square(shape).ravel() for shape in shapes_of(ink, pieces_of(ink))])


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
