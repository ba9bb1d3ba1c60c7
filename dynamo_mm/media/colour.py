"""Brings colours from the space that a file names into the one that models were trained on."""

import io
from functools import cache

import numpy as np
from PIL import Image, ImageCms, ImageFilter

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


def by_profile(image: Image.Image, profile: bytes) -> Image.Image:
    """An RGB, grey or CMYK image in sRGB. A profile that is damaged or unfit is ignored."""
    try:
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if "srgb" in (own.profile.profile_description or "").lower() and image.mode == "RGB":
            return image
        srgb = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, own, srgb, outputMode="RGB") or image
    except (OSError, ValueError, ImageCms.PyCMSError):
        return image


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
