"""From an image file to the RGB pixels that a person sees."""

import contextlib
import io
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from dynamo_mm.errors import RequestError
from dynamo_mm.media import colour
from dynamo_mm.media.blob import Blob
from dynamo_mm.media.signatures import document_hint, is_tiff

# No model looks at more than a quarter of this, so larger images are shrunk as they are read.
FULL_SIZE_PIXELS = 2**26
MAX_PAGES = 10_000
_LEAST_DPI, _USUAL_DPI = 30, 200  # a scan that states less has stated none
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "HEIF")
_JPEG_END = b"\xff\xd9"
_THUMBNAIL_OR_MASK = 0b101  # in a TIFF's NewSubfileType
# A fax's pixels are up to about 4 to 1. Beyond these, the resolutions are rounding or nonsense.
_LEAST_STRETCH, _MOST_STRETCH = 1.03, 4.5
_DEEP_COLOUR = re.compile("(RGB[AX]?;16)([BLN])")  # Pillow's names of such pixels
_MOST_DEEP_PIXELS = FULL_SIZE_PIXELS // 2  # their second reading takes memory
_AVIF_COLOUR, _AVIF_HEADER_BYTES = re.compile(rb"\x13colrnclx\0(.)\0(.)", re.S), 2**16

pillow_heif.register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


class PageHeader(NamedTuple):
    frame: int  # its place in the file, among thumbnails and masks
    size: tuple[int, int]  # as it will be decoded
    dpi: float


def count_pixels(blob: Blob, max_pixels: int) -> int:
    """Of the first page. It reads only the header."""
    with _opened(blob, max_pixels) as image:
        _check_size(image, max_pixels)
        return image.width * image.height


def survey_pages(blob: Blob, max_pixels: int) -> list[PageHeader]:
    """It reads only a TIFF's headers."""
    with _opened(blob, max_pixels) as image:
        return [_header(page) for page in _pages(image, max_pixels)]


def decode_page(blob: Blob, frame: int, max_pixels: int) -> Image.Image:
    with _opened(blob, max_pixels) as image:
        if frame:
            image.info.clear()
            image.seek(frame)
        _check_size(image, max_pixels)
        return _as_seen(image, blob)


def decode_image(blob: Blob, max_pixels: int) -> Image.Image:
    """For where only one picture has a place. Of an animation, it is the first."""
    if is_tiff(blob) and len(survey_pages(blob, max_pixels)) > 1:
        raise RequestError("The file has several pages, where one picture is needed.")
    return decode_page(blob, 0, max_pixels)


def on_white(image: Image.Image) -> Image.Image:
    """The image as RGB, with white showing through where it is transparent."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    rgba = image if image.mode == "RGBA" else image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(rgba, mask=rgba)
    return page


def in_srgb(image: Image.Image, blob: Blob | None = None) -> Image.Image:
    """As 8-bit RGB on white. `blob` is the file that it was read from."""
    shallow = _eight_bit(image)
    mode = "CMYK" if image.mode == "CMYK" else "L" if shallow.mode in ("1", "L", "LA") else "RGB"
    if not (convert := colour.conversion(image.info, mode)):
        return on_white(shallow)
    opaque = shallow if shallow.mode == mode else shallow.convert(mode)
    shown = convert(opaque)
    # One step of 8-bit linear light is 13 of sRGB in the shadows, so the low bytes count.
    if image.width * image.height <= _MOST_DEEP_PIXELS and (low := _low_bytes(image, blob)):
        above = convert(opaque.point(lambda level: level + 1))
        bands = above.split(), shown.split(), low.convert("RGB").split()
        shown = Image.merge("RGB", list(map(Image.composite, *bands)))
    if shallow.has_transparency_data:
        shown.putalpha(shallow.convert("RGBA").getchannel("A"))
    return on_white(shown)


def _pages(image: Image.Image, max_pixels: int) -> Iterator[Image.Image]:
    """The same object, turned to each page."""
    for number in itertools.count():
        kind = getattr(image, "tag_v2", {}).get(ExifTags.Base.NewSubfileType, 0)
        if not (number and kind & _THUMBNAIL_OR_MASK):
            _check_size(image, max_pixels)
            yield image
        image.info.clear()  # or a page would inherit the profile and resolution of the one before
        try:
            image.seek(number + 1)
        except EOFError:
            return
        if number + 1 == MAX_PAGES:
            raise RequestError(f"The file has more than the limit of {MAX_PAGES:,} pages.")


def _check_size(image: Image.Image, max_pixels: int) -> None:
    if image.width * image.height > max_pixels:
        size = f"{image.width} x {image.height}"
        raise RequestError(f"The image is {size}, over {_limit(max_pixels)}.")


def _header(page: Image.Image) -> PageHeader:
    factor = _shrink_factor(page)
    size = math.ceil(page.width / factor), math.ceil(page.height / factor)
    dpi = float(max(page.info.get("dpi") or (0,)))
    dpi = dpi if _LEAST_DPI <= dpi < math.inf else _USUAL_DPI
    return PageHeader(page.tell(), _squared(size, _pixel_aspect(page)), dpi / factor)


def _squared(size: tuple[int, int], stretch: float) -> tuple[int, int]:
    if not _LEAST_STRETCH < max(stretch, 1 / stretch) < _MOST_STRETCH:
        return size
    return round(size[0] * max(stretch, 1)), round(size[1] / min(stretch, 1))


def _as_seen(page: Image.Image, blob: Blob) -> Image.Image:
    stretch, image = _pixel_aspect(page), _upright(page, blob)
    image.info.update(_code_points(image, blob))
    rgb = in_srgb(image, blob)
    if (factor := _shrink_factor(rgb)) > 1:
        rgb = rgb.reduce(factor)
    size = _squared(rgb.size, stretch)
    return rgb if size == rgb.size else rgb.resize(size)


def _upright(page: Image.Image, blob: Blob) -> Image.Image:
    image = _loaded(page, blob)
    # Damaged EXIF data can raise almost anything. What can be read of it has been applied.
    with contextlib.suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _pixel_aspect(page: Image.Image) -> float:
    """A pixel's width over its height, once it is upright. Loading a TIFF drops its orientation."""
    given = (page.info.get(key) for key in ("dpi", "resolution", "aspect", "jfif_density"))
    across, down = map(float, next(filter(None, given), (1, 1)))
    if not 0 < across * down < math.inf or across == down:
        return 1.0
    with contextlib.suppress(Exception):
        if page.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8):
            return across / down
    return down / across


def _loaded(image: Image.Image, blob: Blob) -> Image.Image:
    if not isinstance(image, JpegImageFile):
        return _load(image)
    # Its header has been read, with any thumbnail and the end marker of that.
    content, header = blob.open().read(), image.fp.tell() if image.fp else 0
    if content.find(_JPEG_END, header) >= 0:
        with contextlib.suppress(OSError):
            return _load(image)
    # If only the end marker is missing, then what comes before it makes no difference. Pillow
    # does not pass on its decoder's word that data ran out, so nothing tells it sooner.
    content = content.rstrip(b"\xff")
    ended, padded = (
        _load(Image.open(io.BytesIO(content + filler + _JPEG_END), formats=["JPEG"]))
        for filler in (b"", _stray_data(content))
    )
    if ended.tobytes() != padded.tobytes():
        raise OSError("its rows end early")
    return ended


def _load(image: Image.Image) -> Image.Image:
    if image.format != "HEIF" and (factor := _shrink_factor(image)) > 1:
        image.draft(None, (max(1, image.width // factor), max(1, image.height // factor)))
    image.load()
    return image


def _stray_data(jpeg: bytes) -> bytes:
    """What a decoder takes for more rows, also if it waits for the next restart marker."""
    last = max(range(7, -1, -1), key=lambda number: jpeg.rfind(bytes([0xFF, 0xD0 + number])))
    noise = bytes(range(91, 155))
    return noise + bytes([0xFF, 0xD0 + (last + 1) % 8]) + noise


def _code_points(image: Image.Image, blob: Blob) -> dict[str, Any]:
    """Pillow reads those of neither PNG, where they come before any profile, nor AVIF."""
    found, beside = None, {}
    if image.format == "AVIF" and (box := _AVIF_COLOUR.search(blob.head(_AVIF_HEADER_BYTES))):
        found = box[1] + box[2]
    elif image.format == "PNG":
        file = blob.open()
        file.seek(8)
        while len(head := file.read(8)) == 8 and head[4:] not in (b"IDAT", b"cICP"):
            file.seek(int.from_bytes(head[:4]) + 4, io.SEEK_CUR)
        if head == b"\0\0\0\4cICP":
            found, beside = file.read(2), {"icc_profile": None}
    if not found:
        return {}
    return beside | {
        "nclx_profile": {"color_primaries": found[0], "transfer_characteristics": found[1]}
    }


def _low_bytes(image: Image.Image, blob: Blob | None) -> Image.Image | None:
    """What a deep image has beyond its first 8 bits. Of colour, Pillow drops that as it reads."""
    if image.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(image) << (16 - _bits(image))).astype(np.uint8))
    if blob is None or image.format not in ("PNG", "TIFF"):
        return None
    again = Image.open(blob.open(), formats=_FORMATS)
    again.seek(image.tell())
    for index, tile in enumerate(again.tile):
        layout, *rest = tile.args if isinstance(tile.args, tuple) else (tile.args,)
        if not (deep := _DEEP_COLOUR.fullmatch(str(layout))):
            return None
        # In the other byte order, the low byte is the one that is kept.
        other = deep[1] + ("L" if deep[2] == "B" else "B")
        again.tile[index] = tile._replace(args=(other, *rest) if rest else other)
    return _upright(again, blob).convert("RGB")


def _limit(max_pixels: int) -> str:
    return f"the limit of {max_pixels:,} pixels (--max-image-pixels)"


@contextlib.contextmanager
def _opened(blob: Blob, max_pixels: int) -> Iterator[Image.Image]:
    # Pillow's own guard stays on, as it also covers what a format allocates while it is opened.
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS or 0, max_pixels)
    try:
        yield Image.open(blob.open(), formats=_FORMATS)
    except (RequestError, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise RequestError(f"The image is over {_limit(max_pixels)}.") from None
    except UnidentifiedImageError:
        raise RequestError(_unrecognised(blob)) from None
    except Exception as error:  # each decoder has its own kinds, with internals in the message
        raise RequestError("The image cannot be decoded: it is damaged or cut short.") from error


def _unrecognised(blob: Blob) -> str:
    formats = "JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC"
    return f"The file is not a readable {formats} image.{document_hint(blob)}"


def _shrink_factor(image: Image.Image) -> int:
    """A power of two, which is what a JPEG decoder can skip work for."""
    return 2 ** max(0, math.ceil(math.log(image.width * image.height / FULL_SIZE_PIXELS, 4)))


def _bits(image: Image.Image) -> int:
    return getattr(image, "tag_v2", {}).get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0]


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow scales deep colour as it reads it, but would clip deep grey."""
    if image.mode.startswith("I;16"):
        values = np.asarray(image)
        grey = (values >> (_bits(image) - 8)).astype(np.uint8)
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
