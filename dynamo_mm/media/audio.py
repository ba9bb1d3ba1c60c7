"""Decoding a file's sound to one channel of 16-bit samples, at a model's rate."""

import contextlib
import math
from collections.abc import Callable, Generator, Iterator
from itertools import chain, groupby, pairwise

import av
import numpy as np
from av.container import InputContainer

from dynamo_mm.errors import RequestError
from dynamo_mm.media.blob import Blob
from dynamo_mm.media.clock import LEAST_GAP, Clock
from dynamo_mm.media.containers import AUDIO_CONTAINERS, choose_track, open_container
from dynamo_mm.media.signatures import document_hint

_PCM = ["u8", "alaw", "mulaw", "s16be", "s24be", "s16le", "s24le", "s32le", "f32le", "f64le"]
_PCM += ["s8", "s32be", "f32be", "bluray", "dvd"]
# By FFmpeg's name for the decoder.
_CODECS = {
    **{f"pcm_{kind}": "PCM" for kind in _PCM},
    "flac": "FLAC",
    "mp3float": "MP3",
    "aac": "AAC",
    "alac": "ALAC",
    "opus": "Opus",
    "vorbis": "Vorbis",
    "speex": "Speex",
    "wmav2": "WMA",
    **dict.fromkeys(("mp2", "mp2float"), "MP2"),
    **dict.fromkeys(("ac3", "eac3"), "AC-3"),
    **dict.fromkeys(("adpcm_ms", "adpcm_ima_wav", "adpcm_ima_qt"), "ADPCM"),
    **dict.fromkeys(("gsm", "gsm_ms"), "GSM"),
    **dict.fromkeys(("amrnb", "amrwb"), "AMR"),
    **dict.fromkeys(("g726", "g726le"), "G.726"),
    "g722": "G.722",
    "g723_1": "G.723.1",
    "g729": "G.729",
    "ilbc": "iLBC",
}
_LIMITS = {"codec_whitelist": ",".join(_CODECS)}
# Resampling multiplies a frame's size by the ratio of the rates, before anything can count it.
_LEAST_RATE, _MOST_RATE = 1000, 768_000
_MOST_CHANNELS = 64
# Tags at a file's end, or a last packet that was cut, look like a little damage.
_HARMLESS_PACKETS = 2
_OPPOSED = -0.5  # a correlation, at which two channels' mean has lost three quarters of its power
_DAMAGED = "The audio cannot be decoded: it is damaged."


def decode_audio(
    blob: Blob, rate: int, max_seconds: float, progress: Callable[[int], None]
) -> np.ndarray:
    """int16, with the channels averaged, and with silence wherever a player has no sound.

    `progress` gets the count so far, and may raise.
    """
    mixer = _Mixer()

    def collect() -> np.ndarray:
        samples = bytearray()
        with contextlib.closing(_decode(blob, rate, max_seconds, mixer)) as pieces:
            for piece in pieces:
                samples += piece
                progress(len(samples) // 2)
        return np.frombuffer(samples, np.int16)

    samples = collect()
    # Only the whole recording tells, and few need a second pass.
    return collect() if mixer.turn_opposed() else samples


def stream_audio(blob: Blob, rate: int) -> tuple[int, Iterator[bytes]]:
    """The count of `decode_audio`'s samples, and those in pieces, for a file of any length."""
    mixer = _Mixer()
    count = sum(map(len, _decode(blob, rate, math.inf, mixer))) // 2
    mixer.turn_opposed()
    return count, _decode(blob, rate, math.inf, mixer)


class _Mixer:
    """Its records are by the count of channels, which a stream may change."""

    def __init__(self) -> None:
        self._products: dict[int, np.ndarray] = {}
        self._signs: dict[int, np.ndarray] = {}

    def mix(self, frame: av.AudioFrame) -> bytes:
        values = frame.to_ndarray().reshape(frame.samples, -1)
        if not np.isfinite(values).all():
            raise RequestError("The audio holds NaN or infinity.")
        values, count = values.clip(-1, 1), values.shape[1]
        if count > 1:
            varying = values - values.mean(0)
            self._products.setdefault(count, np.zeros((count, count)))[:] += varying.T @ varying
        mean = values @ np.full(count, 2**15 / count * self._signs.get(count, 1), np.float32)
        return mean.round().clip(max=2**15 - 1).astype(np.int16).tobytes()

    def turn_opposed(self) -> bool:
        """Invert the channels that have cancelled others, as a miswired microphone's do."""
        for count, products in self._products.items():
            levels = np.sqrt(products.diagonal())
            loudest = levels.argmax()
            if (opposed := products[loudest] < _OPPOSED * levels * levels[loudest]).any():
                self._signs[count] = np.where(opposed, -1, 1)
        return bool(self._signs)


def _decode(blob: Blob, rate: int, max_seconds: float, mixer: _Mixer) -> Generator[bytes]:
    is_empty = True
    with _open(blob) as (container, stream):
        spaced = _after_gaps(_frames(container, stream), max_seconds)
        # A stream may change its rate or channels midway, as joined MP3 files do.
        for _, frames in groupby(spaced, lambda pair: _form(pair[1])):
            resampler = av.AudioResampler("flt", rate=rate)
            for gap, frame in chain(frames, [(0.0, None)]):
                for left in range(round(gap * rate), 0, -rate):
                    yield bytes(2 * min(left, rate))
                yield (piece := b"".join(map(mixer.mix, resampler.resample(frame))))
                is_empty &= not piece
    if is_empty:
        raise RequestError("The audio has no samples.")


@contextlib.contextmanager
def _open(blob: Blob) -> Iterator[tuple[InputContainer, av.AudioStream]]:
    container = open_container(blob, AUDIO_CONTAINERS, _LIMITS)
    if container is None:
        raise RequestError(
            "The file is not readable WAV, AIFF, FLAC, MP3, AAC, Ogg, AMR, M4A, MP4 or WebM audio. "
            f"It is of another kind, damaged or cut short.{document_hint(blob)}"
        )
    with container:
        stream = choose_track(container.streams.audio, "audio", _CODECS)
        try:
            yield container, stream
        except av.FFmpegError as error:
            raise RequestError(_DAMAGED) from error


def _frames(
    container: InputContainer, stream: av.AudioStream
) -> Iterator[tuple[float, av.AudioFrame]]:
    """Each with the time at which it is played, or 0 if the file does not tell."""
    clock, damaged = Clock(container), 0
    for packet in clock.packets(stream):
        try:
            frames = stream.decode(packet)
        except av.FFmpegError:
            damaged += 1
            if damaged > _HARMLESS_PACKETS:
                raise
            continue
        for frame in frames:
            _check_form(frame)
            stamp, frame.pts = frame.pts, None
            yield (
                clock.seconds(stream, stamp) if clock.is_stored and stamp is not None else 0,
                frame,
            )


def _after_gaps(
    frames: Iterator[tuple[float, av.AudioFrame]], max_seconds: float
) -> Iterator[tuple[float, av.AudioFrame]]:
    """Each with the seconds of silence before it. Sound that is due too early is never dropped.

    The length is counted as it is decoded, since a header can claim any.
    """
    seconds = 0.0
    for (time, frame), (following, _) in pairwise(chain(frames, [(math.inf, None)])):
        assert frame is not None
        # One stray timestamp is no gap: the next frame must agree.
        gap = min(time, following or time) - seconds
        gap = gap if gap >= LEAST_GAP else 0.0
        seconds += gap + frame.samples / frame.sample_rate
        if round(seconds, 6) > max_seconds:
            raise RequestError(
                f"The audio is longer than the limit of {max_seconds:g} seconds "
                "(--max-audio-seconds)."
            )
        yield gap, frame


def _form(frame: av.AudioFrame) -> tuple[int, str, str]:
    return frame.sample_rate, frame.layout.name, frame.format.name


def _check_form(frame: av.AudioFrame) -> None:
    rate, channels = frame.sample_rate, frame.layout.nb_channels
    if not _LEAST_RATE <= rate <= _MOST_RATE or channels > _MOST_CHANNELS:
        raise RequestError(
            f"The audio has {channels} channels at {rate:,} Hz. It may have up to "
            f"{_MOST_CHANNELS}, at {_LEAST_RATE:,} to {_MOST_RATE:,} Hz."
        )
