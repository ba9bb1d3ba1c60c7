"""torchvision's functions on tensors of [..., channels, height, width], with the same results."""

import platform
from collections.abc import Sequence
from enum import StrEnum
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

# Elsewhere torchvision resizes bilinearly in floats, which rounds differently.
_HAS_VECTORS = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
_BILINEAR_IN_BYTES = _HAS_VECTORS or platform.machine() in ("aarch64", "arm64")


class InterpolationMode(StrEnum):
    NEAREST = "nearest"
    NEAREST_EXACT = "nearest-exact"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    BOX = "box"
    HAMMING = "hamming"
    LANCZOS = "lanczos"


_BY_PILLOWS_NUMBER = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")


def resize(
    image: torch.Tensor,
    size: Sequence[int],
    interpolation: str | int = InterpolationMode.BILINEAR,
    *,
    antialias: bool | None = True,
) -> torch.Tensor:
    height, width = size
    if image.shape[-2:] == (height, width):
        return image
    given: Any = getattr(interpolation, "value", interpolation)
    mode = _BY_PILLOWS_NUMBER[given] if isinstance(given, int) else given
    batch = image.reshape(-1, *image.shape[-3:])
    if len(batch) == 1:  # by this stride torch tells whether the channels are last, and quick
        batch = batch.as_strided(batch.shape, (batch.numel(), *batch.stride()[1:]))
    as_it_is = batch.dtype in (torch.float32, torch.float64) or (
        batch.dtype == torch.uint8 and (mode != "bilinear" or _BILINEAR_IN_BYTES)
    )
    smooths = bool(antialias) and not mode.startswith("nearest")
    out = F.interpolate(
        batch if as_it_is else batch.float(), (height, width), mode=mode, antialias=smooths
    )
    if out.is_floating_point() and not image.is_floating_point():
        out.round_()
    return out.to(image.dtype).reshape(*image.shape[:-2], height, width)


def pad(
    image: torch.Tensor, padding: Sequence[int], fill: Any = 0, padding_mode: str = "constant"
) -> torch.Tensor:
    left, top, right, bottom = [*padding] * (4 // len(padding))
    sides, (height, width) = (left, right, top, bottom), image.shape[-2:]
    if padding_mode != "constant":
        planes = image.reshape(-1, height, width)
        out = F.pad(planes, sides, "replicate" if padding_mode == "edge" else padding_mode)
        return out.reshape(*image.shape[:-2], *out.shape[1:])
    inside = F.pad(image.new_ones(height, width, dtype=torch.bool), sides)
    return F.pad(image, sides).where(inside, _by_channel(fill or 0, image))


def crop(image: torch.Tensor, top: int, left: int, height: int, width: int) -> torch.Tensor:
    rows, columns = image.shape[-2:]
    return F.pad(image, (-left, left + width - columns, -top, top + height - rows))


def normalize(image: torch.Tensor, mean: Any, std: Any, inplace: bool = False) -> torch.Tensor:
    return (image - _by_channel(mean, image)).div_(_by_channel(std, image))


def grayscale_to_rgb(image: torch.Tensor) -> torch.Tensor:
    return image if image.shape[-3] >= 3 else image.repeat_interleave(3, dim=-3)


def pil_to_tensor(image: Any) -> torch.Tensor:
    return torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)


def _by_channel(values: Any, image: torch.Tensor) -> torch.Tensor:
    return torch.as_tensor(values, dtype=image.dtype, device=image.device).reshape(-1, 1, 1)
