"""From an image file to the RGB pixels that a person sees."""

import contextlib
import math
from collections.abc import Iterator

import numpy as np
import pillow_heif
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from dynamo_mm.errors import RequestError
from dynamo_mm.media.blob import Blob
from dynamo_mm.media.signatures import document_hint, is_video

# No model looks at more than a quarter of this, so larger images are shrunk as they are read.
FULL_SIZE_PIXELS = 2**26
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


def count_pixels(blob: Blob, max_pixels: int) -> int:
    """Reads the header only."""
    with _opened(blob, max_pixels) as image:
        return image.width * image.height


def decode_image(blob: Blob, max_pixels: int) -> Image.Image:
    """Of an animation or a file with several pages, this is the first picture."""
    with _opened(blob, max_pixels) as image:
        if image.format != "HEIF" and (factor := _shrink_factor(image)) > 1:
            image.draft(None, (max(1, image.width // factor), max(1, image.height // factor)))
        image.load()
        # Damaged EXIF data can raise almost anything. What can be read of it has been applied.
        with contextlib.suppress(Exception):
            ImageOps.exif_transpose(image, in_place=True)
        rgb = on_white(_eight_bit(image))
        return rgb.reduce(factor) if (factor := _shrink_factor(rgb)) > 1 else rgb


def on_white(image: Image.Image) -> Image.Image:
    """The image as RGB, with white showing through where it is transparent."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    rgba = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(rgba, mask=rgba)
    return page


@contextlib.contextmanager
def _opened(blob: Blob, max_pixels: int) -> Iterator[Image.Image]:
    # Pillow's own guard stays on, as it also covers what a format allocates while it is opened.
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or 0, max_pixels)
    limit = f"the limit of {max_pixels:,} pixels (--max-image-pixels)"
    try:
        image = Image.open(blob.open(), formats=_FORMATS)
        if image.width * image.height > max_pixels:
            raise RequestError(f"The image is {image.width} x {image.height}, over {limit}.")
        yield image
    except (RequestError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise RequestError(f"The image is over {limit}.") from None
    except UnidentifiedImageError:
        raise RequestError(_unrecognised(blob)) from None
    except Exception as error:  # each decoder has its own kinds, with internals in the message
        raise RequestError("The image cannot be decoded: it is damaged or cut short.") from error


def _unrecognised(blob: Blob) -> str:
    if is_video(blob):
        return "The file is a video. Send it in a video_url part."
    formats = "JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC"
    return f"The file is not a readable {formats} image.{document_hint(blob)}"


def _shrink_factor(image: Image.Image) -> int:
    """A power of two, which is what a JPEG decoder can skip work for."""
    return 2 ** max(0, math.ceil(math.log(image.width * image.height / FULL_SIZE_PIXELS, 4)))


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow scales deep colour as it reads it, but would clip deep grey."""
    if image.mode.startswith("I;16"):
        values = np.asarray(image)
        bits = getattr(image, "tag_v2", {}).get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0]
        grey = (values >> (bits - 8)).astype(np.uint8)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        return Image.fromarray(grey)
    if image.mode in ("I", "F"):
        values = np.asarray(image)
        if image.mode == "I" or not (values.min() >= 0 and values.max() <= 1):
            raise RequestError(
                "The image has signed or 32-bit values with no agreed white. "
                "Save it with 8 or 16 bits, or as floats from 0 to 1."
            )
        return Image.fromarray((values * 255 + 0.5).astype(np.uint8))
    return image
