import numpy as np
import pytest

from dynamo_mm.errors import RequestError
from dynamo_mm.media.audio import decode_audio
from dynamo_mm.media.blob import BlobWriter
from tests.support.media import clip_bytes, clip_frames
from tests.support.sounds import RATE, encoded, placed, tones, wav_bytes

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


def sounding(content):
    """The times at which the sound starts and stops, in turn."""
    loud = np.flatnonzero(np.abs(decode(content, 200)) > 2000)
    runs = np.split(loud, np.flatnonzero(np.diff(loud) > RATE // 20) + 1)
    return pytest.approx([run[end] / RATE for run in runs for end in (0, -1)], abs=0.08)


@pytest.mark.parametrize(
    ("container", "codec", "start"),
    [
        ("matroska", "aac", 0),
        ("matroska", "libopus", 100),
        ("mp4", "aac", 0),
        ("flv", "aac", 0),
        ("mpegts", "aac", 50_000),
        ("mpeg", "mp2", 0),
    ],
)
def test_sound_that_starts_late_or_pauses_keeps_its_place_in_a_clip(container, codec, start):
    pictures = [start + second for second in range(85)]
    content = placed(SOUND, container, codec, lambda t: start + 12 + t + 70 * (t >= 1), pictures)
    assert sounding(content) == [12, 13, 83, 84]


@pytest.mark.parametrize(
    ("container", "codec", "delay", "start"),
    [
        ("webm", "libopus", 9, 9),
        ("ipod", "aac", 9, 9),
        ("ogg", "libopus", 9, 9),
        ("webm", "libopus", 50_000, 0),
        ("mpegts", "mp2", 9, 0),
    ],
)
def test_a_sound_track_keeps_its_delay_and_a_broadcast_starts_at_0(container, codec, delay, start):
    content = placed(SOUND, container, codec, lambda t: delay + t + 20 * (t >= 1))
    assert sounding(content) == [start + time for time in (0, 1, 21, 22)]


def test_joined_recordings_play_on_with_their_pictures():
    early, late = (
        placed(
            SOUND, "mpegts", "mp2", lambda t, at=at: at + 1 + t, [at + n / 10 for n in range(50)]
        )
        for at in (10, 9000)
    )
    assert sounding(early + early + late + early) == [1, 3, 6, 8, 11, 13, 16, 18]
    assert sounding(encoded(SOUND, "ogg", "libopus", 48000) * 2) == [0, 4]


def test_jitter_and_a_stray_timestamp_add_no_silence():
    steady = decode(placed(SOUND, "matroska", "mp2", lambda t: t))
    for time_of in (lambda t: t + 0.04 * np.sin(20 * t), lambda t: t / 2):
        assert np.array_equal(decode(placed(SOUND, "matroska", "mp2", time_of)), steady)
    content = placed(SOUND, "matroska", "mp2", lambda t: 0.024 * round(t / 0.024 + 0.42))
    # No muxer writes it. A block starts with its track, its milliseconds and its flags.
    stray = content.replace(b"\x81\x01\xe0\x80", b"\x81\x71\xe0\x80")
    assert stray != content and np.array_equal(decode(stray), steady)


def test_a_gap_counts_against_the_limit_before_it_takes_memory():
    content, counts = placed(SOUND, "webm", "libopus", lambda t: t + 10**6 * (t >= 1)), []
    with pytest.raises(RequestError, match="--max-audio-seconds"):
        decode(content, 4 * 3600, counts.append)
    assert max(counts) < 2 * RATE
