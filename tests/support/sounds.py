"""Audio files, made in memory."""

import io
import wave

import av
import numpy as np

RATE = 16000


def tones(seconds, seed=0):
    """int16 at `RATE`. Its pitch changes five times a second, over a little noise."""
    random, count = np.random.default_rng(seed), round(seconds * RATE)
    pitches = random.uniform(200, 3000, count // 3200 + 1).repeat(3200)[:count]
    values = 8000 * np.sin(2 * np.pi * pitches.cumsum() / RATE) + random.normal(0, 50, count)
    return values.astype(np.int16)


def wav_bytes(samples, rate=RATE):
    """`samples` are int16, [count] or [count, channels]."""
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((samples.shape[1] if samples.ndim == 2 else 1, 2, rate, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    return buffer.getvalue()


def encoded(samples, container, codec, rate=RATE, layout="mono", bit_rate=None, **options):
    """`samples`, which are at `RATE`, as a file of another rate and layout."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", format=container, container_options=options) as file:
        stream = file.add_stream(codec, rate=rate, layout=layout, options={"strict": "-2"})
        if bit_rate:
            stream.bit_rate = bit_rate
        frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return buffer.getvalue()


def placed(samples, container, codec, time_of, pictures=None):
    """A file whose packets are due at `time_of(the time that they would have)`, in seconds.

    `pictures` are the times of a video track's frames.
    """
    buffer, packets = io.BytesIO(), []
    with av.open(buffer, "w", format=container) as file:
        stream = file.add_stream(codec, rate=48000, layout="mono")
        if pictures:
            video = file.add_stream("libx264", 10, {"tune": "zerolatency"}, width=32, height=32)
            for index, time in enumerate(pictures):
                picture = av.VideoFrame.from_ndarray(np.full((32, 32, 3), index % 256, np.uint8))
                picture.pts = round(time * 10)
                packets += video.encode(picture)
        frame = av.AudioFrame.from_ndarray(samples[None], "s16", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        for packet in stream.encode(frame) + stream.encode():
            time = time_of(float(packet.pts * packet.time_base))
            packet.pts = packet.dts = round(time / packet.time_base)
            packets.append(packet)
        file.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return buffer.getvalue()
