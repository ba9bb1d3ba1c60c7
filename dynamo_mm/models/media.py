"""Decoded media, and the family-neutral description of how it sits in a prompt."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class VideoInfo:
    """What is known of a clip before its frames are decoded. Sizes are after rotation."""

    duration: float
    fps: float  # average
    width: int
    height: int


@dataclass(frozen=True)
class SampledClip:
    info: VideoInfo
    frames: list[np.ndarray]  # uint8 [height, width, 3], or what `transform` made of them
    times: tuple[float, ...]  # seconds from the clip's start


@dataclass(frozen=True)
class Layout:
    """All that a family needs, beside the embeddings, to write an item into a prompt."""

    modality: str  # image, video or audio
    grid: tuple[int, ...]  # the family's own: tile rows and columns, or patches (t, h, w)
    times: tuple[float, ...] = ()  # of the sampled frames
    duration: float = 0.0
