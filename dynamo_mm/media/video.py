"""Sampling a clip's frames by timestamp, decoding only the packets that they depend on."""

import itertools
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import av
import numpy as np
from av.sidedata.sidedata import Type as SideDataType
from av.video.reformatter import VideoReformatter
from PIL import Image

from dynamo_mm.config.frontend import MediaPolicy
from dynamo_mm.errors import RequestError
from dynamo_mm.media import colour
from dynamo_mm.media.blob import Blob
from dynamo_mm.media.clock import Clock
from dynamo_mm.media.containers import check_frame_size, decode_packet, open_clip, readable
from dynamo_mm.media.images import on_white
from dynamo_mm.media.signatures import is_still_image
from dynamo_mm.media.timeline import PacketRun, Timeline
from dynamo_mm.models.media import SampledClip, VideoInfo

_DECODER_THREADS = min(os.cpu_count() or 1, 8)
_UNREADABLE = "The video has no readable frames."
_UPRIGHT = [1, 0, 0, 0, 1]


class Clip:
    """`checkpoint` is called before every packet, and ends the work by raising."""

    def __init__(self, blob: Blob, policy: MediaPolicy, checkpoint: Callable[[], None]) -> None:
        if is_still_image(blob):
            raise RequestError("The file is an image. Send it in an image_url part.")
        self._blob = blob
        self._max_pixels = policy.max_video_pixels
        self._checkpoint = checkpoint
        self._first: av.VideoFrame | None = None
        with open_clip(blob, self._max_pixels) as (container, stream):
            clock = Clock(container)
            packets = self._noting_first_frame(readable(clock.packets(stream)), stream)
            self._timeline = Timeline(packets, stream, clock, policy.max_video_seconds)
            first = self._first or next(iter(decode_packet(stream, None)), None)
            if first is None:
                raise RequestError(_UNREADABLE)
            self._view = _View(first, float(stream.sample_aspect_ratio or 1), self._max_pixels)
        self.first_frame = self._view.render(first)
        height, width, _ = self.first_frame.shape
        self.info = VideoInfo(self._timeline.duration, self._timeline.fps, width, height)

    def sample(
        self, times: Sequence[float], transform: Callable[[np.ndarray], np.ndarray]
    ) -> SampledClip:
        """The frames on screen at `times`, less those that cannot be decoded."""
        wanted = self._timeline.packets_at(times)
        frames: dict[int, np.ndarray] = {}
        with open_clip(self._blob, self._max_pixels) as (container, stream):
            stream.codec_context.thread_type = "AUTO"
            stream.codec_context.thread_count = _DECODER_THREADS
            # Reading past packets costs little beside decoding, and unlike a seek it is exact.
            packets = enumerate(readable(container.demux(stream)))
            for run in self._timeline.runs(wanted):
                for number, frame in self._pick(run, self._decode(run, packets, stream)):
                    frames[number] = transform(self._view.render(frame))
        if not frames:
            raise RequestError(_UNREADABLE)
        return SampledClip(
            self.info,
            [frames[number] for number in wanted if number in frames],
            tuple(time for time, number in zip(times, wanted, strict=True) if number in frames),
        )

    def _noting_first_frame(
        self, packets: Iterator[av.Packet], stream: av.VideoStream
    ) -> Iterator[av.Packet]:
        """Only a decoded frame tells the true size and rotation."""
        for packet in packets:
            self._checkpoint()
            if self._first is None:
                self._first = next(iter(decode_packet(stream, packet)), None)
            yield packet

    def _decode(
        self, run: PacketRun, packets: Iterator[tuple[int, av.Packet]], stream: av.VideoStream
    ) -> Iterator[av.VideoFrame]:
        """Each frame's `pts` is the number of its packet."""
        decoder, wanted = stream.codec_context, set(run.wanted)
        for number, packet in itertools.dropwhile(lambda pair: pair[0] < run.first, packets):
            self._checkpoint()
            packet.pts = number
            # Only in H.264 does "non-reference" mean that no other frame needs it.
            if decoder.name == "h264":
                decoder.skip_frame = "DEFAULT" if number in wanted else "NONREF"
            yield from decode_packet(stream, packet)
            if number == run.last:
                break
        yield from decode_packet(stream, None)
        decoder.flush_buffers()

    def _pick(
        self, run: PacketRun, frames: Iterator[av.VideoFrame]
    ) -> Iterator[tuple[int, av.VideoFrame]]:
        """Where a packet gives no frame, the one before stays on screen, as in a player."""
        times, waiting = self._timeline.times, deque(run.wanted)
        previous = None
        for frame in frames:
            if frame.pts is None:
                continue
            while waiting and times[waiting[0]] <= times[frame.pts]:
                number = waiting.popleft()
                yield number, frame if number == frame.pts else previous or frame
            previous = frame
        if previous is not None:
            yield from ((number, previous) for number in waiting)


class _View:
    """Draws frames upright, with square pixels, and all at the size of the first."""

    def __init__(self, first: av.VideoFrame, pixel_aspect: float, max_pixels: int) -> None:
        self._size = max(1, round(first.width * pixel_aspect)), first.height
        check_frame_size(*self._size, max_pixels)
        self._reformatter = VideoReformatter()
        side_data = first.side_data.get(SideDataType.DISPLAYMATRIX)
        # The display matrix takes (x, y) to (ax + cy, bx + dy).
        a, b, _, c, d = np.frombuffer(side_data, np.int32)[:5].tolist() if side_data else _UPRIGHT
        self._transposed = abs(b) > abs(a)
        x_factor, y_factor = (c, b) if self._transposed else (a, d)
        self._x_step, self._y_step = (-1 if x_factor < 0 else 1), (-1 if y_factor < 0 else 1)

    def render(self, frame: av.VideoFrame) -> np.ndarray:
        has_alpha = any(component.is_alpha for component in frame.format.components)
        space = frame.color_primaries, frame.color_trc
        # The quick way to 8 bits is a few levels off, which tone mapping would magnify.
        is_deep = not (has_alpha or colour.is_standard(*space))
        format = "rgba" if has_alpha else "rgb48le" if is_deep else "rgb24"
        try:
            shown = self._reformatter.reformat(frame, *self._size, format=format, threads=1)
        except av.FFmpegError as error:
            raise RequestError(
                "The video's colour space cannot be converted. Use BT.601, BT.709 or BT.2020."
            ) from error
        pixels = shown.to_ndarray()
        if has_alpha:
            pixels = np.array(on_white(Image.fromarray(pixels)))
        elif is_deep:
            signal = Image.fromarray((pixels // 256).astype(np.uint8))
            pixels = np.array(colour.by_code_points(signal, *space))
        if self._transposed:
            pixels = pixels.swapaxes(0, 1)
        return np.ascontiguousarray(pixels[:: self._y_step, :: self._x_step])
