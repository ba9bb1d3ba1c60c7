"""Opening a clip with FFmpeg, which gets only the allowed formats and no other file."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn, TypeVar

import av
from av.container import InputContainer
from av.stream import Disposition, Stream

from dynamo_mm.errors import RequestError
from dynamo_mm.media.blob import Blob
from dynamo_mm.media.signatures import document_hint

_Stream = TypeVar("_Stream", bound=Stream)
CLIP_CONTAINERS = "mov,matroska,gif,avi,mpegts,mpeg,mxf,dv,asf,flv"
AUDIO_CONTAINERS = f"{CLIP_CONTAINERS},wav,w64,aiff,caf,au,amr,flac,mp3,aac,ogg"
# By FFmpeg's name for the decoder.
_CODECS = {
    "h264": "H.264",
    "hevc": "HEVC",
    "vp8": "VP8",
    "vp9": "VP9",
    "libdav1d": "AV1",
    "mpeg4": "MPEG-4",
    "mpeg2video": "MPEG-2",
    "mpeg1video": "MPEG-1",
    "h263": "H.263",
    "flv": "H.263",
    "dvvideo": "DV",
    "dnxhd": "DNxHD",
    **dict.fromkeys(("wmv2", "wmv3", "vc1"), "Windows Media"),
    "mjpeg": "Motion JPEG",
    "prores": "ProRes",
    "gif": "GIF",
}


def _refuse_other_file(*_: object) -> NoReturn:
    raise RequestError("The file refers to other files, which are never opened.")


def open_container(blob: Blob, formats: str, limits: dict[str, str]) -> InputContainer | None:
    """None if it is unreadable. Opening already decodes a little, so it needs the `limits`."""
    try:
        return av.open(
            blob.open(),
            "r",
            options=limits,
            container_options={"format_whitelist": formats, "protocol_whitelist": "none"},
            io_open=_refuse_other_file,
            metadata_errors="replace",
            buffer_size=256 * 1024,
        )
    except (av.FFmpegError, ValueError, OverflowError):
        return None


def find_modality(blob: Blob) -> str | None:
    """Video if it has a picture track, else audio if it has sound. Nothing is decoded."""
    container = open_container(blob, AUDIO_CONTAINERS, {"codec_whitelist": "none"})
    if container is None:
        return None
    with container:
        return "video" if _pictures(container) else "audio" if container.streams.audio else None


@contextlib.contextmanager
def open_clip(blob: Blob, max_pixels: int) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    limits = {"codec_whitelist": ",".join(_CODECS), "max_pixels": str(_padded(max_pixels))}
    container = open_container(blob, CLIP_CONTAINERS, limits)
    if container is None:
        raise RequestError(
            "The file is not a readable MP4, MOV, WebM, Matroska, AVI, MPEG, MXF, DV, WMV, FLV or "
            f"GIF video. It is of another kind, damaged or cut short.{document_hint(blob)}"
        )
    with container:
        stream = choose_track(_pictures(container), "video", _CODECS)
        check_frame_size(stream.codec_context.width, stream.codec_context.height, max_pixels)
        stream.codec_context.options = limits
        try:
            yield container, stream
        except av.FFmpegError as error:
            raise RequestError("The video cannot be decoded: it is damaged.") from error


def choose_track(streams: Sequence[_Stream], kind: str, codecs: Mapping[str, str]) -> _Stream:
    """The one that a player would take. `codecs` names those accepted, by FFmpeg's decoder."""
    if not streams:
        raise RequestError(f"The file has no {kind} track.")
    stream = max(streams, key=lambda s: Disposition.default in s.disposition)
    codec = stream.codec_context.name if stream.codec_context else "unknown"
    if codec not in codecs:
        accepted = ", ".join(dict.fromkeys(codecs.values()))
        raise RequestError(f"The {kind}'s codec ({codec}) is not accepted. Use {accepted}.")
    return stream


def check_frame_size(width: int, height: int, max_pixels: int) -> None:
    if width * height > max_pixels:
        raise RequestError(
            f"The video's frames are {width} x {height}, over the limit of {max_pixels:,} pixels "
            "(--max-video-pixels)."
        )


def readable(packets: Iterator[av.Packet]) -> Iterator[av.Packet]:
    """As far as the file can be read."""
    with contextlib.suppress(av.FFmpegError):
        yield from (packet for packet in packets if packet.size)


def decode_packet(stream: av.VideoStream, packet: av.Packet | None) -> list[av.VideoFrame]:
    """A damaged packet gives nothing. None gives the frames that the decoder still holds."""
    try:
        return stream.codec_context.decode(packet)
    except av.FFmpegError:
        return []


def _padded(pixels: int) -> int:
    """FFmpeg counts padding too. Its limit only guards memory; ours gives the message."""
    return min(pixels * 5 // 4 + 2**20, 2**31 - 1)


def _pictures(container: InputContainer) -> list[av.VideoStream]:
    return [s for s in container.streams.video if Disposition.attached_pic not in s.disposition]
