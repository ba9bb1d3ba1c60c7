"""What the families' prompt sides share: checks on a request's values, and frame sampling."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from PIL.Image import Image

from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.models import tiling
from dynamo_mm.models.config import ModelConfig
from dynamo_mm.models.interface import MediaAdapter
from dynamo_mm.models.media import Layout, VideoInfo

MAX_PIXELS = 2**24  # of a processed image
MAX_FRAMES = 768
MAX_SECONDS = 1e6
DEFAULT_FPS = 2
DEFAULT_MAX_FRAMES = 128
LABEL_TOKENS = 24  # an allowance for the text around one video tile

# Makes a transformers processor stop at uint8 pixels, which are a quarter the size to send.
RAW_PIXELS: dict[str, Any] = {"do_rescale": False, "do_normalize": False}


def option_error(name: str, expected: str) -> RequestError:
    param = f"mm_processor_kwargs.{name}"
    return RequestError(f"{param} must be {expected}", param=param)


def int_option(options: Mapping[str, Any], name: str, default: int, low: int, high: int) -> int:
    value = options.get(name)
    if value is None:
        return default
    if type(value) is not int or not low <= value <= high:
        raise option_error(name, f"an integer from {low} to {high}")
    return value


def bool_option(options: Mapping[str, Any], name: str, default: bool) -> bool:
    value = options.get(name)
    if not isinstance(value, bool | None):
        raise option_error(name, "true or false")
    return default if value is None else value


def size_options(options: Mapping[str, Any], *edges: str) -> dict[str, Any]:
    """The entries of the `size` option, named "size.EDGE"."""
    size = options.get("size")
    if size is None:
        return {}
    if not isinstance(size, Mapping) or not size or not set(size) <= set(edges):
        raise option_error("size", f"an object with {' or '.join(edges)}")
    return {f"size.{edge}": value for edge, value in size.items()}


def single_token_id(tokenizer: Any, token: str) -> int:
    ids = tokenizer.encode(token, add_special_tokens=False)
    if len(ids) != 1:
        raise StartupError(f"the model's tokenizer lacks the token {token}")
    return ids[0]


def channels_first(frame: np.ndarray) -> torch.Tensor:
    """In memory the channels stay last, where resizing is fastest."""
    return torch.tensor(frame).permute(2, 0, 1)


def as_tiles(images: Sequence[torch.Tensor]) -> list[np.ndarray]:
    return [image[None].numpy().copy() for image in images]


def grouped_frames(frames: list[np.ndarray], size: int) -> list[np.ndarray]:
    """Tiles of `size` frames. The last frame fills up the last of them."""
    frames = frames + frames[-1:] * (-len(frames) % size)
    return [np.concatenate(frames[at : at + size]) for at in range(0, len(frames), size)]


def clip_frames(info: VideoInfo) -> int:
    """How many frames the clip would have at a constant rate."""
    return max(1, round(info.duration * info.fps))


def audio_windows(
    samples: np.ndarray, window: int, rows: Callable[[int], int], least_ms: float
) -> list[np.ndarray]:
    """A sound's tiles. `rows` counts those of a window of so many samples."""
    tiles = [samples[start : start + window] for start in range(0, len(samples), window)]
    if not rows(min(len(samples), window)):
        raise RequestError(f"The audio is too short: this model needs over {least_ms:g} ms.")
    return [tile for tile in tiles if rows(len(tile))]


def rows_by_window(rows: int, most: int, context: int) -> list[int]:
    if not 1 <= rows <= context:
        raise RequestError(f"a sound's grid is its number of rows, from 1 to {context}")
    return [min(most, rows - start) for start in range(0, rows, most)]


class BaseAdapter(MediaAdapter):
    """A family without video needs only the image methods."""

    # Resizing a sliver takes memory in proportion to its long side, not to its area.
    max_aspect_ratio: ClassVar[int] = 200

    def __init__(self, config: ModelConfig, tokenizer: Any, images: Any = None) -> None:
        """`images` replaces the image processor that the checkpoint names."""
        from transformers import AutoImageProcessor

        self._images = images or AutoImageProcessor.from_pretrained(
            config.directory, trust_remote_code=False
        )
        self._tokenizer = tokenizer
        self._context = config.text.max_position_embeddings

    def count_tokens(self, layout: Layout) -> int:
        backend = self._tokenizer.backend_tokenizer
        return len(backend.encode(self.expand(layout), add_special_tokens=False))

    def _token_id(self, token: str) -> int:
        return single_token_id(self._tokenizer, token)

    def _check_aspect(self, width: int, height: int) -> None:
        if max(width, height) > self.max_aspect_ratio * min(width, height):
            raise RequestError(
                f"a picture of {width}x{height} is too narrow: this model takes an aspect ratio "
                f"of at most {self.max_aspect_ratio}"
            )

    def _bounded(self, image: Image) -> Image:
        """Reduce a huge image before the processor copies it, to no less than any model uses."""
        self._check_aspect(*image.size)
        factor = math.isqrt(image.width * image.height // MAX_PIXELS)
        return image.reduce(factor) if factor > 1 else image

    def _resize(self, image: torch.Tensor, height: int, width: int) -> torch.Tensor:
        from transformers.image_processing_backends import TorchvisionBackend
        from transformers.image_utils import SizeDict

        size = SizeDict(height=height, width=width)
        return TorchvisionBackend.resize(self._images, image, size, self._images.resample)

    def _shrink(self, height: int, width: int, frame: np.ndarray) -> np.ndarray:
        """A tile of one frame."""
        return as_tiles([self._resize(channels_first(frame), height, width)])[0]

    def _choose_grid(self, option: str, size: tuple[int, int], budget: int) -> Mapping[str, Any]:
        """For InternVL's rule of cutting, where `option` is the most tiles."""
        from transformers.models.got_ocr2.image_processing_got_ocr2 import get_optimal_tiled_canvas

        images, side = self._images, self._images.size.height

        def limited(most: int) -> tiling.Tiling:
            least = min(images.min_patches, most)
            columns, rows = get_optimal_tiled_canvas(size[::-1], (side, side), least, most)
            return tiling.stretched({option: most}, size, (columns * side, rows * side))

        *smaller, own = map(limited, range(1, images.max_patches + 1))
        return tiling.choose([own, *(each for each in smaller if each.pixels < own.pixels)], budget)

    def _frame_limit(self, rows_per_frame: int) -> int:
        """Pruning can make a clip of twice the context fit."""
        return min(MAX_FRAMES, 2 * self._context // rows_per_frame)

    def _sample_times(
        self, info: VideoInfo, sample: Callable[[Any], Any], limit: int
    ) -> tuple[float, ...]:
        """`sample` is the model's own rule, from `VideoMetadata` to frame numbers."""
        from transformers.video_utils import VideoMetadata

        self._check_aspect(info.width, info.height)
        total = clip_frames(info)
        if total == 1:
            return (0.0,)
        numbers = sample(VideoMetadata(total, info.fps, duration=info.duration))
        times = tuple(number / info.fps for number in map(int, numbers) if number < total)
        if len(times) > limit:
            raise RequestError(
                f"this model takes at most {limit} frames of a clip: lower the rate or frame cap"
            )
        return times

    def _check_layout(self, layout: Layout, axes: int) -> None:
        """The checks that hold for every family."""
        if layout.modality not in self.markers:
            raise RequestError(f"this model does not take {layout.modality}")
        if len(layout.grid) != axes or any(type(n) is not int or n < 0 for n in layout.grid):
            raise RequestError(f"this model needs a grid of {axes} whole numbers")
        if layout.modality == "video" and not 1 <= len(layout.times) <= MAX_FRAMES:
            raise RequestError(f"a clip needs the times of 1 to {MAX_FRAMES} frames")
        if not all(0 <= seconds <= MAX_SECONDS for seconds in (*layout.times, layout.duration)):
            raise RequestError(f"a clip's times must be from 0 to {MAX_SECONDS:.0f} seconds")
