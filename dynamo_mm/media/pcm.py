"""Sound without a container, as one channel of int16: its rates and its encodings."""

import io
import wave
from functools import cache

import av
import numpy as np


def as_frame(samples: np.ndarray, rate: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
    frame.sample_rate = rate
    return frame


def as_wav(samples: np.ndarray, rate: int) -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, rate, 0, "NONE", ""))
        sound.writeframes(samples.tobytes())
    return file.getvalue()


class Resampler:
    """For one stream, which may come in parts of any length."""

    def __init__(self, source_rate: int, rate: int) -> None:
        self._source_rate = source_rate
        self._resampler = av.AudioResampler("s16", "mono", rate)

    def convert(self, samples: np.ndarray, *, last: bool = False) -> np.ndarray:
        given = [as_frame(samples, self._source_rate)] if len(samples) else []
        frames = (out for each in given + [None] * last for out in self._resampler.resample(each))
        return np.concatenate([samples[:0], *(frame.to_ndarray()[0] for frame in frames)])


@cache
def _levels(law: str) -> np.ndarray:
    codec = av.CodecContext.create(f"pcm_{law}", "r")
    assert isinstance(codec, av.AudioCodecContext)
    codec.sample_rate, codec.layout = 8000, "mono"
    return codec.decode(av.Packet(bytes(range(256))))[0].to_ndarray()[0]


def from_g711(data: bytes, law: str) -> np.ndarray:
    """`law` is mulaw or alaw."""
    return _levels(law)[np.frombuffer(data, np.uint8)]


def to_g711(samples: np.ndarray, law: str) -> bytes:
    codes = _levels(law).argsort()
    levels = _levels(law)[codes].astype(np.int32)
    return (
        codes[np.searchsorted((levels[1:] + levels[:-1]) / 2, samples)].astype(np.uint8).tobytes()
    )
