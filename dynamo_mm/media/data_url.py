"""Data URLs and bare base64, decoded in pieces so that no call holds the GIL for long."""

import binascii
import re
from collections.abc import Iterable, Iterator
from urllib.parse import unquote_to_bytes

from dynamo_mm.errors import RequestError
from dynamo_mm.media.blob import Blob, BlobWriter

_PIECE = 256 * 1024
_SCHEME = re.compile(r"\s{0,64}data:", re.IGNORECASE)
# A media type's parameter can hold a comma, as in a browser's "video/webm;codecs=vp8,opus".
_BASE64_HEADER = re.compile(r".{0,1024}?;\s{0,8}base64\s{0,8},", re.IGNORECASE)
_FRAME_LIST = re.compile(r"\s{0,64}data:video/(jpe?g|png|webp);base64,\s{0,8}\S", re.IGNORECASE)
# Every binary format needs a percent escape within this many characters.
_UNMARKED_BASE64 = re.compile(r"[A-Za-z0-9+/]{48}")
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def is_data_url(source: str) -> bool:
    return _SCHEME.match(source) is not None


def read_data_url(url: str, max_file_size_mb: float) -> Blob:
    """The media type is ignored: clients often get it wrong, and the content tells."""
    if header := _BASE64_HEADER.match(url):
        return read_base64(url, max_file_size_mb, header.end())
    start = url.find(",", 0, 1024) + 1
    if not start:
        raise RequestError("The data URL has no comma. Its form is data:image/png;base64,DATA.")
    if _UNMARKED_BASE64.match(url, start):
        return read_base64(url, max_file_size_mb, start)
    return _collect(_unescaped(url, start), max_file_size_mb)


def is_frame_list(source: str) -> bool:
    return _FRAME_LIST.match(source) is not None


def read_frame_list(url: str, max_file_size_mb: float, max_frames: int) -> list[Blob]:
    frames: list[Blob] = []
    start, total = url.index(",") + 1, 0
    while start < len(url):
        if len(frames) == max_frames:
            raise RequestError(
                f"The list has more than the limit of {max_frames} frames (--max-video-frames)."
            )
        end = comma if (comma := url.find(",", start)) >= 0 else len(url)
        frames.append(read_base64(url[start:end], max_file_size_mb))
        start, total = end + 1, total + frames[-1].size
        BlobWriter(max_file_size_mb).expect(total)
    return frames


def read_base64(text: str, max_file_size_mb: float, start: int = 0) -> Blob:
    try:
        return _collect(_decoded(_unescaped(text, start)), max_file_size_mb)
    except binascii.Error as error:
        raise RequestError(f"The data is not valid base64: {error}.") from None


def _collect(pieces: Iterable[bytes], max_file_size_mb: float) -> Blob:
    writer = BlobWriter(max_file_size_mb)
    for piece in pieces:
        writer.write(piece)
    return writer.finish()


def _unescaped(text: str, start: int) -> Iterator[bytes]:
    while start < len(text):
        end = start + _PIECE
        if end < len(text) and (escape := text.rfind("%", end - 2, end)) >= 0:
            end = escape
        yield unquote_to_bytes(text[start:end].encode(errors="replace"))
        start = end


def _decoded(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Takes line wraps, the URL-safe alphabet and missing padding."""
    rest = b""
    for piece in pieces:
        text = rest + piece.translate(_URL_SAFE, b" \t\r\n\f")
        digits = len(text.rstrip(b"="))
        whole = digits - digits % 4
        yield binascii.a2b_base64(text[:whole], strict_mode=True)
        rest = text[whole : digits + 1]  # with one "=", so that data after padding is noticed
    rest = rest.rstrip(b"=")
    yield binascii.a2b_base64(rest + b"=" * (-len(rest) % 4), strict_mode=True)
