"""Brings colours from the space that a file names into the one that models were trained on."""

import io
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageCms, ImageFilter

from dynamo_mm.media import profiles

# Code points of ITU-T H.273, which clips and HEIC photos use.
_PQ, _HLG = 16, 18
# From linear light in BT.2020 and in Display P3, to BT.709.
_GAMUTS = {
    9: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    12: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],
}
_WHITE_NITS = 203  # of paper and graphics, as in ITU-R BT.2408
_HLG_PEAK_NITS = 1000
_KNEE = 0.8  # of white. Brighter light is compressed, so that highlights keep some detail
_GAMMA = 2.4
_TABLE_SIDE = 52  # so that its points lie on whole 8-bit values
_SRGB_ERROR = 4  # levels, by which sRGB's many profiles differ in their rounding
_MOST_BYTES_KEPT = 2**17

Conversion = Callable[[Image.Image], Image.Image]


def conversion(info: Mapping[Any, Any], mode: str) -> Conversion | None:
    """To sRGB, for an L, RGB or CMYK image with Pillow's `info`. None if nothing would change."""
    if profile := info.get("icc_profile"):
        return _by_profile(profile, mode)
    if codes := info.get("nclx_profile"):
        primaries, transfer = codes["color_primaries"], codes["transfer_characteristics"]
        if transfer in (_PQ, _HLG):
            return lambda image: by_code_points(image.convert("RGB"), primaries, transfer)
        profile = profiles.of_code_points(primaries, transfer)
    elif "gamma" in info and "srgb" not in info:
        profile = profiles.of_png(info["gamma"], info.get("chromaticity"))
    return _by_profile(profile, mode) if profile else None


def _by_profile(profile: bytes, mode: str) -> Conversion | None:
    """A profile that is damaged or unfit is ignored."""
    is_small = isinstance(profile, bytes) and len(profile) <= _MOST_BYTES_KEPT
    try:
        return (_read_profile if is_small else _read_profile.__wrapped__)(profile, mode)
    except (OSError, TypeError, ValueError, ImageCms.PyCMSError):
        return None


@lru_cache(32)
def _read_profile(profile: bytes, mode: str) -> Conversion | None:
    """Judged by what it does to colours: the linear profiles of editors are named sRGB too."""
    own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    source = "RGB" if mode == "L" and own.profile.xcolor_space == "RGB " else mode
    # Optimizing samples a grey curve too coarsely for its shadows.
    flags = ImageCms.Flags.NOOPTIMIZE if mode == "L" else ImageCms.Flags.NONE
    srgb = ImageCms.createProfile("sRGB")
    convert = ImageCms.buildTransform(own, srgb, source, "RGB", flags=flags).point
    if mode == "CMYK":
        return convert
    greys = np.arange(256)[:, None].repeat(3, 1)
    colours = (
        greys if mode == "L" else np.vstack([greys, 15 * np.indices((18,) * 3).reshape(3, -1).T])
    )
    shown = np.asarray(convert(Image.fromarray(colours[None].astype(np.uint8)).convert(source)))[0]
    if np.abs(shown - colours).max() <= _SRGB_ERROR:
        return None
    if mode == "L":
        return lambda image: image.convert("RGB").point(shown.T.ravel().tolist())
    return convert


def is_standard(primaries: int, transfer: int) -> bool:
    return primaries not in _GAMUTS and transfer not in (_PQ, _HLG)


def by_code_points(image: Image.Image, primaries: int, transfer: int) -> Image.Image:
    """An RGB image as it looks on a standard display: tone-mapped, and in BT.709's gamut."""
    if is_standard(primaries, transfer):
        return image
    known = primaries if primaries in _GAMUTS else 0, transfer if transfer in (_PQ, _HLG) else 0
    return image.filter(_table(*known))


@cache
def _table(primaries: int, transfer: int) -> ImageFilter.Color3DLUT:
    signal = np.indices((_TABLE_SIDE,) * 3).reshape(3, -1)[::-1].T / (_TABLE_SIDE - 1)
    light = _light(signal, transfer)
    if transfer:
        # By channel: a factor from the brightest one has a crease along grey, which a table blurs.
        excess = np.maximum(light - _KNEE, 0)
        light += (1 - _KNEE) * np.tanh(excess / (1 - _KNEE)) - excess
    shown = (light @ np.transpose(_GAMUTS.get(primaries, np.eye(3)))).clip(0, 1) ** (1 / _GAMMA)
    return ImageFilter.Color3DLUT(_TABLE_SIDE, shown.astype(np.float32))


def _light(signal: np.ndarray, transfer: int) -> np.ndarray:
    """Linear, with 1 for white. The curves are those of ITU-R BT.2100."""
    if transfer == _PQ:
        power = signal ** (32 / 2523)
        ratio = np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)
        return ratio ** (8192 / 1305) * 10_000 / _WHITE_NITS
    if transfer == _HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, bright)
        luminance = scene @ [[0.2627], [0.6780], [0.0593]]
        return scene * luminance**0.2 * _HLG_PEAK_NITS / _WHITE_NITS
    return signal**_GAMMA
