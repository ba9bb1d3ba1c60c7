"""The times that a player shows for a file's packets, by one clock for its sound and pictures."""

import math
from collections.abc import Iterator
from itertools import chain

import av
from av.container import InputContainer
from av.format import Flags
from av.stream import Stream

from dynamo_mm.media.containers import CLIP_CONTAINERS

# All are seconds.
LEAST_GAP = 0.1  # less is the jitter of timestamps, or a codec's delay
USUAL_LENGTH = 1 / 25
_LONGEST_PAUSE, _LONGEST_OVERLAP = 60, 0.5
_LONGEST_DELAY = 600


class Clock:
    def __init__(self, container: InputContainer) -> None:
        self._container = container
        name = container.format.name.partition(",")[0]
        self.is_stored = name in (*CLIP_CONTAINERS.split(","), "ogg")  # or FFmpeg only counts
        self._may_jump = bool(Flags(container.format.flags) & Flags.ts_discont)
        # Ogg's clock only ever jumps back, and recorders of calls leave long silences out.
        self._longest_pause = math.inf if name == "ogg" else _LONGEST_PAUSE
        start = (container.start_time or 0) / av.time_base
        # A sound track that was copied out of a clip keeps its delay. A much later start is that
        # of a part of a broadcast.
        is_track = name in ("mov", "matroska", "ogg") and not container.streams.video
        self._shift = 0.0 if is_track and start <= _LONGEST_DELAY else -start
        self._shifts: dict[int, float] = {}  # by stream, since each meets a jump in its own time
        self._times: dict[int, float] = {}  # of each stream's last packet
        self._end = 0.0

    def packets(self, stream: Stream) -> Iterator[av.Packet]:
        """In decoding order. Only the other streams tell a long gap in this one from a jump."""
        streams = self._container.streams
        tracks = [*streams.video, *streams.audio]
        first = next(self._container.demux(tracks))
        if first.pts is not None:  # the file's start may leave out a track that is not decoded
            self._shift = max(self._shift, -max(0, first.pts) * float(first.stream.time_base or 0))
        for packet in chain([first], self._container.demux(tracks if self._may_jump else stream)):
            if self._may_jump and packet.dts is not None:
                self._follow(packet, packet.dts)
            if packet.stream.index == stream.index:
                yield packet

    def seconds(self, stream: Stream, stamp: int) -> float:
        """For a timestamp of the packet that `packets` gave last."""
        return stamp * float(stream.time_base or 0) + self._shifts.get(stream.index, self._shift)

    def _follow(self, packet: av.Packet, stamp: int) -> None:
        """Where recordings were joined, the timestamps jump, and a player goes on."""
        index, tick = packet.stream.index, float(packet.stream.time_base or 0)
        own, written = self._shifts.get(index, self._shift), stamp * tick
        earliest = self._times.get(index, -math.inf) - _LONGEST_OVERLAP
        for shift in (own, self._shift):
            if earliest <= written + shift <= self._end + self._longest_pause:
                break
        else:
            shift = self._shift = self._end - written
        self._shifts[index], self._times[index] = shift, written + shift
        self._end = max(
            self._end, written + shift + ((packet.duration or 0) * tick or USUAL_LENGTH)
        )
