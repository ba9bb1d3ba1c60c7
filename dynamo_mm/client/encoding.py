"""From objects in memory to files that a server reads back with the same values."""

import io
import sys
import wave
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from dynamo_mm.errors import RequestError
from dynamo_mm.media.images import in_srgb

_CHANNELS = (1, 3, 4)
_LOSSLESS = {"qp": "0", "g": "1", "preset": "ultrafast"}


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or _is_tensor(value)


def image_file(picture: Any) -> bytes:
    """An uncompressed TIFF, which takes a copy to write and a copy to read."""
    image = _image(picture)
    seen = {"dpi": dpi} if (dpi := image.info.get("dpi")) else {}
    is_grey = Image.getmodebase(image.mode) == "L" and image.mode != "P"
    image = in_srgb(image).convert("L") if is_grey else in_srgb(image)
    image.info.clear()  # it may ask for the lossy compression that its own file had
    buffer = io.BytesIO()
    image.save(buffer, "TIFF", **seen)
    return buffer.getvalue()


def video_file(frames: Iterable[Any], fps: float | None) -> bytes:
    """Lossless H.264 in RGB, all key frames, so that sampling decodes only what it takes."""
    import av

    if fps is None or not 0.001 <= fps <= 1000:
        raise RequestError(
            "Frames need their rate, from 0.001 to 1000, as in Video(frames, fps=2)."
        )
    if is_array(frames) and np.ndim(frames) != 4:  # type: ignore[arg-type]
        raise RequestError("A video's array must have four axes, with the frames on the first.")
    buffer = io.BytesIO()
    size = None
    with av.open(buffer, "w", format="mov") as container:
        rate = Fraction(float(fps)).limit_denominator(1001)
        stream: Any = container.add_stream("libx264rgb", rate=rate, options=_LOSSLESS)
        stream.pix_fmt = "rgb24"
        for picture in frames:
            image = in_srgb(_image(picture))
            if size is None:
                size = stream.width, stream.height = image.size
            if image.size != size:
                raise RequestError(f"A video's frames differ in size: {size} and {image.size}.")
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        if size is None:
            raise RequestError("The video has no frames.")
        container.mux(stream.encode())
    return buffer.getvalue()


def audio_file(samples: Any, rate: int | None) -> bytes:
    """A WAV file of 16 bits, which is what a server keeps of any audio."""
    if rate is None or not 1 <= rate <= 2**24:
        raise RequestError("Samples need their rate in Hz, as in Audio(samples, rate=16000).")
    values = _numpy(samples)
    if values.ndim not in (1, 2) or not values.size:
        raise RequestError("Samples must have one axis, or a second and shorter one of channels.")
    values = values.reshape(len(values), -1)
    values = values.T if len(values) < values.shape[1] else values
    # Resampling and lossy codecs overshoot a little.
    if values.dtype.kind == "f" and np.abs(values).max() <= 2:
        values = np.rint(values.astype(np.float32) * 2**15).clip(-(2**15), 2**15 - 1)
    elif values.dtype != np.int16:
        raise RequestError("Samples must be int16, or floats from -1 to 1.")
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((values.shape[1], 2, int(rate), len(values), "NONE", ""))
        file.writeframes(values.astype(np.int16).tobytes())
    return buffer.getvalue()


def tensor_file(values: Any, grid: Any) -> bytes:
    import safetensors.numpy

    if not is_array(values):
        raise TypeError(f"embeddings must be a tensor or an array, not a {type(values).__name__}")
    arrays = {"image_embeds": np.ascontiguousarray(_numpy(values))}
    if grid is not None:
        arrays["image_grid_thw"] = np.ascontiguousarray(_numpy(grid))
    return safetensors.numpy.save(arrays)


def _is_tensor(value: Any) -> bool:
    """Whoever has a tensor has imported torch. Others need not wait for that."""
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _numpy(value: Any) -> np.ndarray:
    if not _is_tensor(value):
        return np.asarray(value)
    # NumPy has no bfloat16, and float32 holds each of its values.
    return (value.float() if value.is_floating_point() else value).numpy(force=True)


def _image(picture: Any) -> Image.Image:
    """A copy, turned as its EXIF data says."""
    if isinstance(picture, Image.Image):
        try:
            image = ImageOps.exif_transpose(picture)
            if image.size != picture.size and "dpi" in image.info:
                image.info["dpi"] = image.info["dpi"][::-1]
        except OSError as error:
            raise RequestError(f"The image cannot be decoded: {error}.") from error
    elif is_array(picture):
        image = Image.fromarray(_levels(_channels_last(_numpy(picture), _is_tensor(picture))))
    else:
        raise TypeError(f"an image cannot be a {type(picture).__name__}")
    if 0 in image.size:
        raise RequestError("The image has no pixels.")
    return image


def _channels_last(pixels: np.ndarray, is_tensor: bool) -> np.ndarray:
    """Where both ends could be the channels, torch has them first and NumPy last."""
    if pixels.ndim == 2 and pixels.size:
        return pixels
    if pixels.ndim == 3 and pixels.size:
        first, last = pixels.shape[0] in _CHANNELS, pixels.shape[2] in _CHANNELS
        if first or last:
            pixels = pixels.transpose(1, 2, 0) if first and (is_tensor or not last) else pixels
            return pixels[:, :, 0] if pixels.shape[2] == 1 else pixels
    raise RequestError(
        f"An image's array must be [H, W], [H, W, C] or [C, H, W], with 1, 3 or 4 channels, not "
        f"{list(pixels.shape)}. Wrap frames in Video(...), and embeddings in Embeddings(...)."
    )


def _levels(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype in (np.uint8, np.bool_) or (pixels.dtype == np.uint16 and pixels.ndim == 2):
        return pixels
    if pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1:
        return np.rint(pixels.astype(np.float32) * 255).astype(np.uint8)
    raise RequestError(
        f"Pixels must be uint8, or floats from 0 to 1, not {pixels.dtype} from {pixels.min()} to "
        f"{pixels.max()}. Give them before any normalising, and wrap embeddings in Embeddings(...)."
    )
