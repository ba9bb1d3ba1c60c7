"""When each frame of a clip is shown, read from its packets because headers can be wrong."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import av
import numpy as np

from dynamo_mm.errors import RequestError
from dynamo_mm.media.clock import LEAST_GAP, USUAL_LENGTH, Clock

MAX_SOURCE_FRAMES = 4_000_000
_ROUNDING = 0.002  # seconds: Matroska stores whole milliseconds


@dataclass(frozen=True)
class PacketRun:
    """Packets, numbered in decoding order, that can be decoded without any others."""

    first: int
    last: int
    wanted: list[int]  # in the order in which they are shown


class Timeline:
    def __init__(
        self, packets: Iterable[av.Packet], stream: av.VideoStream, clock: Clock, max_seconds: float
    ) -> None:
        tick = float(stream.time_base or 0)
        starts, lengths, keyframes, shown = array("d"), array("d"), array("q"), array("q")
        for number, packet in enumerate(packets):
            stamp = packet.dts if packet.pts is None else packet.pts
            if stamp is not None:
                starts.append(clock.seconds(stream, stamp))
            else:
                starts.append(starts[-1] + lengths[-1] if starts else 0.0)
            lengths.append((packet.duration or 0) * tick)
            # A GIF frame is drawn over the ones before it, whatever its flag says.
            if packet.is_keyframe and stream.codec_context.name != "gif":
                keyframes.append(number)
            if not packet.is_discard:  # an edit list trims a clip without removing packets
                shown.append(number)
                _check_length(starts[-1] - starts[shown[0]], number, max_seconds)
        if not shown:
            raise RequestError("The video has no readable frames.")

        self.times = np.array(starts)  # by packet, in seconds
        self._keyframes = np.array(keyframes)
        self._shown = np.array(shown)[np.argsort(self.times[shown], kind="stable")]
        first = float(self.times[self._shown[0]])
        self.times -= first
        self.duration, self.fps = self._measure(lengths[self._shown[-1]], stream)
        if stream.container.streams.audio and first >= LEAST_GAP:  # the sound starts earlier
            self.times += first
            self.duration += first
        _check_length(self.duration, len(shown), max_seconds)

    def _measure(self, last_length: float, stream: av.VideoStream) -> tuple[float, float]:
        count, last_start = len(self._shown), float(self.times[self._shown[-1]])
        # A steady rate is taken as stated, so that rounded timestamps cannot shift time labels.
        for rate in (stream.average_rate, stream.guessed_rate):
            if rate and count > 1 and abs(float((count - 1) / rate) - last_start) < _ROUNDING:
                held = last_length - float(1 / rate) > _ROUNDING
                if not held:
                    return float(count / rate), float(rate)
        usual = last_start / (count - 1) if last_start else USUAL_LENGTH
        duration = last_start + (last_length if last_length > 0 else usual)
        return duration, count / duration

    def packets_at(self, times: Sequence[float]) -> list[int]:
        """The packet whose frame is on screen at each time."""
        places = np.searchsorted(self.times[self._shown], np.add(times, _ROUNDING), "right")
        return self._shown[np.maximum(places - 1, 0)].tolist()

    def runs(self, wanted: Iterable[int]) -> list[PacketRun]:
        """The least that must be decoded to get these packets' frames."""
        runs: list[PacketRun] = []
        for first, packet in sorted((self._keyframe_for(packet), packet) for packet in set(wanted)):
            if runs and first <= runs[-1].last:
                run = runs.pop()
                runs.append(PacketRun(run.first, max(run.last, packet), [*run.wanted, packet]))
            else:
                runs.append(PacketRun(first, packet, [packet]))
        for run in runs:
            run.wanted.sort(key=self.times.__getitem__)
        return runs

    def _keyframe_for(self, packet: int) -> int:
        place = int(np.searchsorted(self._keyframes, packet, "right")) - 1
        # In an open group, frames that are shown before their keyframe need the group before.
        if place >= 0 and self.times[self._keyframes[place]] > self.times[packet]:
            place -= 1
        return int(self._keyframes[place]) if place >= 0 else 0


def _check_length(seconds: float, frames: int, max_seconds: float) -> None:
    if seconds > max_seconds + _ROUNDING:
        raise RequestError(
            f"The video is longer than the limit of {max_seconds:g} seconds (--max-video-seconds)."
        )
    if frames > MAX_SOURCE_FRAMES:
        raise RequestError(f"The video has more than the limit of {MAX_SOURCE_FRAMES:,} frames.")
