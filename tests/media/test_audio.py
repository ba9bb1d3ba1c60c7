import numpy as np
import pytest

from dynamo_mm.errors import RequestError
from dynamo_mm.media.audio import decode_audio
from dynamo_mm.media.blob import BlobWriter
from tests.support.media import clip_bytes, clip_frames
from tests.support.sounds import RATE, encoded, tones, wav_bytes

SOUND = tones(2)


def decode(content, max_seconds=60, progress=lambda count: None):
    writer = BlobWriter(100)
    writer.write(content)
    return decode_audio(writer.finish(), RATE, max_seconds, progress)


def likeness(samples):
    """The correlation with `SOUND` at the best delay, since codecs pad the start."""
    ours, theirs = samples.astype(float), SOUND.astype(float)
    size = len(ours) + len(theirs)
    products = np.fft.irfft(np.fft.rfft(ours, size) * np.fft.rfft(theirs, size).conj())
    return products.max() / np.linalg.norm(ours) / np.linalg.norm(theirs)


@pytest.mark.parametrize(("rate", "layout"), [(8000, "mono"), (48000, "stereo")])
@pytest.mark.parametrize(
    ("container", "codec"),
    [
        ("wav", "pcm_s24le"),
        ("flac", "flac"),
        ("mp3", "libmp3lame"),
        ("ogg", "libopus"),
        ("ipod", "aac"),
        ("webm", "libopus"),
    ],
)
def test_every_format_rate_and_layout_gives_the_same_sound(container, codec, rate, layout):
    samples = decode(encoded(SOUND, container, codec, rate, layout))
    assert len(samples) == pytest.approx(len(SOUND), abs=0.15 * RATE)
    assert likeness(samples) > 0.9


@pytest.mark.parametrize(
    ("container", "codec", "rate"),
    [
        ("wav", "adpcm_ms", 8000),
        ("wav", "adpcm_ima_wav", 8000),
        ("wav", "g722", 16000),
        ("wav", "g726", 8000),
        ("au", "pcm_mulaw", 8000),
        ("caf", "pcm_alaw", 8000),
        ("mpegts", "ac3", 48000),
        ("mpeg", "mp2", 48000),
    ],
)
def test_the_codecs_of_telephones_and_cameras(container, codec, rate):
    assert likeness(decode(encoded(SOUND, container, codec, rate))) > 0.9


def test_an_amr_recording_is_read():
    frame = bytes([7 << 3 | 4]) + bytes(range(31))  # 20 ms at 12.2 kbit/s; FFmpeg cannot write one
    assert len(decode(b"#!AMR\n" + frame * 50)) == pytest.approx(RATE, abs=100)


def test_opposed_channels_do_not_cancel_and_unrelated_ones_are_averaged():
    assert np.array_equal(decode(wav_bytes(np.stack([SOUND, -SOUND], 1))), SOUND)
    weaker = decode(wav_bytes(np.stack([-SOUND // 2, SOUND], 1)))
    assert np.abs(weaker - 0.75 * SOUND).max() <= 1
    other = tones(2, seed=1)
    assert np.abs(decode(wav_bytes(np.stack([SOUND, other], 1))) - (SOUND + other) / 2).max() <= 1


def test_a_lossless_file_at_the_models_rate_is_unchanged_and_channels_are_averaged():
    assert np.array_equal(decode(wav_bytes(SOUND)), SOUND)
    assert np.array_equal(decode(encoded(SOUND, "flac", "flac")), SOUND)
    one_of_six = np.pad(SOUND[:, None], ((0, 0), (3, 2)))
    assert np.abs(decode(wav_bytes(one_of_six)) - SOUND / 6).max() <= 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: wav_bytes(SOUND[:0]), "no samples|not readable"),
        (lambda: b"words, not sound", "not readable WAV"),
        (lambda: clip_bytes(clip_frames(2, 32, 32), 10), "no audio track"),
        (lambda: encoded(SOUND, "wav", "adpcm_yamaha"), "adpcm_yamaha.* not accepted"),
        (lambda: wav_bytes(SOUND, rate=1), "at 1 Hz"),
    ],
)
def test_what_is_not_usable_audio_is_refused_by_cause(content, cause):
    with pytest.raises(RequestError, match=cause):
        decode(content())


def test_a_small_file_of_long_silence_is_refused_as_it_passes_the_limit():
    content, counts = encoded(np.zeros(120 * RATE, np.int16), "flac", "flac"), []
    assert len(decode(content, 120)) == 120 * RATE
    with pytest.raises(RequestError, match="--max-audio-seconds"):
        decode(content, 5, counts.append)
    assert max(counts) <= 5 * RATE
