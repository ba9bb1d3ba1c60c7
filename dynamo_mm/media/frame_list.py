"""A clip that comes as separate pictures, as in vLLM's `data:video/jpeg;base64,FRAME,FRAME`."""

from collections.abc import Callable, Sequence

import numpy as np

from dynamo_mm.media.blob import Blob
from dynamo_mm.media.images import decode_image
from dynamo_mm.models.media import SampledClip, VideoInfo


class FrameList:
    """It stands in for a `Clip`. Every frame gets the size of the first."""

    def __init__(
        self, frames: Sequence[Blob], fps: float, max_pixels: int, checkpoint: Callable[[], None]
    ) -> None:
        self._frames = frames
        self._max_pixels = max_pixels
        self._checkpoint = checkpoint
        first = decode_image(frames[0], max_pixels)
        self.first_frame = np.array(first)
        self.info = VideoInfo(len(frames) / fps, fps, *first.size)

    def sample(
        self, times: Sequence[float], transform: Callable[[np.ndarray], np.ndarray]
    ) -> SampledClip:
        last = len(self._frames) - 1
        numbers = [min(round(time * self.info.fps), last) for time in times]
        shown = {number: transform(self._frame(number)) for number in dict.fromkeys(numbers)}
        return SampledClip(self.info, [shown[number] for number in numbers], tuple(times))

    def _frame(self, number: int) -> np.ndarray:
        self._checkpoint()
        if not number:
            return self.first_frame
        image = decode_image(self._frames[number], self._max_pixels)
        return np.array(image.resize((self.info.width, self.info.height)))
