import io
import random
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from dynamo_mm.config.frontend import MediaPolicy
from dynamo_mm.errors import RequestError
from dynamo_mm.media import video as sampling
from dynamo_mm.media.data_url import read_data_url
from tests.media.harness import video
from tests.support.media import clip_bytes, clip_frames, data_url, image_bytes
from tests.support.sounds import placed, tones
from tests.support.tiny_models import VIDEO_FAMILIES

FRAMES = clip_frames(60)
CLIP = clip_bytes(FRAMES)
H264 = {"codec": "libx264", "pixel_format": "yuv420p"}
OPEN_GROUPS = "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0:open-gop=1"
ENCODINGS = {
    "h264": H264 | {"options": {"g": "12", "bf": "3"}},
    "h264 open groups": H264 | {"options": {"x264-params": OPEN_GROUPS}},
    "h264 matroska": H264 | {"container": "matroska", "options": {"g": "12"}},
    "h264 fragments": H264 | {"container_options": {"movflags": "frag_keyframe+empty_moov"}},
    "hevc": {"codec": "libx265", "options": {"x265-params": f"{OPEN_GROUPS}:log-level=0"}},
    "vp8": {"codec": "libvpx", "container": "webm", "options": {"g": "12"}},
    "vp9": {"codec": "libvpx-vp9", "container": "webm", "options": {"g": "12"}},
    "av1": {"codec": "libsvtav1", "options": {"g": "16"}},
    "mpeg4 avi": {"codec": "mpeg4", "container": "avi"},
    "mpeg4 b-frames": {"codec": "mpeg4", "options": {"bf": "2"}},
    "mjpeg": {"codec": "mjpeg", "container": "mov", "pixel_format": "yuvj420p"},
    "prores": {"codec": "prores_ks", "container": "mov", "pixel_format": "yuv422p10le"},
}


def opened(content):
    return sampling.Clip(read_data_url(data_url(content), 100), MediaPolicy(), lambda: None)


def frames_at(content, times):
    return opened(content).sample(times, lambda frame: frame).frames


def remuxed(content, edit, container="mp4", **options):
    file = io.BytesIO()
    with (
        av.open(io.BytesIO(content)) as source,
        av.open(file, "w", container, container_options=options) as output,
    ):
        stream = output.add_stream_from_template(source.streams.video[0])
        for index, packet in enumerate(packet for packet in source.demux() if packet.size):
            edit(index, packet)
            packet.stream = stream
            output.mux(packet)
    return file.getvalue()


@pytest.mark.parametrize("name", ENCODINGS)
def test_sampled_frames_equal_those_of_decoding_everything(name):
    encoding = {"pixel_format": "yuv420p"} | ENCODINGS[name]
    content = clip_bytes(clip_frames(60, 96, 64), 30, **encoding)
    with av.open(io.BytesIO(content)) as container:
        everything = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    clip = opened(content)
    assert (clip.info.duration, clip.info.fps) == (2, 30)
    for numbers in (range(60), range(0, 60, 7), [10, 23, 47], [11], [59]):
        frames = clip.sample([number / 30 for number in numbers], lambda frame: frame).frames
        np.testing.assert_array_equal(frames, [everything[number] for number in numbers])


def test_only_the_packets_that_samples_depend_on_are_decoded(monkeypatch):
    clip, decoded = opened(clip_bytes(FRAMES, options={"g": "10"})), []
    decode = sampling.decode_packet
    monkeypatch.setattr(sampling, "decode_packet", lambda s, p: decoded.append(p) or decode(s, p))
    clip.sample([1.2, 5.0], lambda frame: frame)
    assert [packet.pts for packet in decoded if packet] == [10, 11, 12, 50]


def test_keyframes_and_containers_make_no_difference(client):
    copies = [
        clip_bytes(FRAMES, options={"g": "1"}),
        clip_bytes(FRAMES, container="matroska"),
        clip_bytes(FRAMES, container="mov"),
        clip_bytes(FRAMES, container="matroska", container_options={"live": "1"}),  # no duration
        clip_bytes(FRAMES, container="matroska", times=[100 + i / 10 for i in range(60)]),
    ]
    wanted = client.item(video(CLIP))
    assert wanted.layout.times == (0, 1.1, 2.3, 3.5, 4.7, 5.9)
    assert len({tile.key for tile in wanted.tiles}) == 6
    assert [client.identifier(video(copy)) for copy in copies] == [wanted.identifier] * len(copies)


def test_rounded_timestamps_do_not_change_the_rate(client):
    rate = Fraction(30000, 1001)
    mp4, matroska = (video(clip_bytes(FRAMES, rate, container=c)) for c in ("mp4", "matroska"))
    assert client.identifier(mp4) == client.identifier(matroska)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", [1, 2, 3])
def test_rotation_is_applied(client, turns, mirrored):
    stored = [np.rot90(frame[:, ::-1] if mirrored else frame, -turns).copy() for frame in FRAMES]
    tagged = clip_bytes(
        stored, prepare=lambda s: s.set_display_rotation(90 * turns, hflip=mirrored)
    )
    np.testing.assert_array_equal(frames_at(tagged, [0.3]), [FRAMES[3]])
    assert client.identifier(video(tagged)) == client.identifier(video(CLIP))


def tagged(yuv, colour_space):
    """One frame of one colour. `colour_space` is a number from ITU-T H.273."""
    file, frame = io.BytesIO(), av.VideoFrame(32, 32, "yuv420p")
    for plane, value in zip(frame.planes, yuv, strict=True):
        plane.update(bytes([value]) * plane.buffer_size)
    with av.open(file, "w", "mp4") as output:
        stream = output.add_stream("libx264", 10, {"qp": "0"}, width=32, height=32)
        stream.codec_context.colorspace = frame.colorspace = colour_space
        output.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


def test_a_clips_colour_space_is_applied_or_refused(client):
    for green, space in (((173, 42, 26), 1), ((145, 54, 34), 6), ((164, 47, 25), 9)):
        assert opened(tagged(green, space)).first_frame[0, 0] == pytest.approx([0, 255, 0], abs=2)
    client.refusal(video(tagged((128, 128, 128), 8)), match="colour space")


def test_pixels_that_are_not_square_are_stretched():
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    assert frames_at(clip_bytes(FRAMES[:2], prepare=widen), [0])[0].shape == (48, 128, 3)


def test_a_variable_rate_is_sampled_by_timestamp():
    content = clip_bytes(FRAMES[:6], times=[0, 0.1, 0.2, 0.3, 5, 9.9])
    assert opened(content).info.duration == pytest.approx(10, abs=0.11)
    wanted = [FRAMES[index] for index in (0, 2, 3, 3, 4, 4, 5)]
    np.testing.assert_array_equal(frames_at(content, [0, 0.25, 1, 4.9, 5, 9, 9.9]), wanted)


def test_frames_that_an_edit_list_trims_are_not_shown():
    def trim(_, packet):
        packet.pts = packet.dts = packet.pts - round(1.5 / packet.time_base)

    content = remuxed(CLIP, trim)
    assert opened(content).info.duration == 4.5
    np.testing.assert_array_equal(frames_at(content, [0, 1]), [FRAMES[15], FRAMES[25]])


@pytest.mark.parametrize(("container", "start"), [("matroska", 0), ("mp4", 0), ("mpegts", 5000)])
def test_pictures_that_start_after_the_sound_keep_its_clock(container, start):
    pictures = [start + 3 + number / 10 for number in range(40)]
    clip = opened(placed(tones(2), container, "aac", lambda time: start + time, pictures))
    assert clip.info.duration == pytest.approx(7, abs=0.05)
    levels = [frame.mean() for frame in clip.sample([0, 2.9, 4.05, 6.05], np.copy).frames]
    assert levels == pytest.approx([0, 0, 10, 30], abs=2)


def test_an_animated_gif_keeps_its_timing_and_shows_white_behind():
    images = [Image.new("RGBA", (16, 16), (0, 0, 0, 0)) for _ in range(3)]
    for index, image in enumerate(images):
        image.paste((80 * index, 0, 0, 255), (0, 0, 8, 8))
    timing = {"duration": [100, 2000, 900], "loop": 0}
    content = image_bytes(images[0], "GIF", save_all=True, append_images=images[1:], **timing)
    assert opened(content).info.duration == pytest.approx(3)
    frames = frames_at(content, [0, 1, 2, 2.5])
    assert [frame[0, 0, 0] for frame in frames] == [0, 80, 80, 160]
    assert all((frame[8:] == 255).all() for frame in frames)


def test_one_frame_is_a_clip(client):
    assert client.item(video(clip_bytes(FRAMES[:1]))).layout.times == (0,)


@pytest.mark.parametrize("container", ["matroska", "mp4"])
def test_a_truncated_clip_gives_its_readable_frames(client, tmp_path, container):
    options = {"movflags": "frag_keyframe+empty_moov"} if container == "mp4" else {}
    whole = clip_bytes(FRAMES, container=container, container_options=options, options={"g": "5"})
    half = whole[: len(whole) // 2]
    assert 2 < client.item(video(half)).layout.duration < 4
    np.testing.assert_array_equal(frames_at(half, [0, 2]), [FRAMES[0], FRAMES[20]])


def test_a_damaged_frame_does_not_fail_the_clip():
    def damage(index, packet):
        if index in (0, 22):
            packet.update(b"\xff" * packet.size)

    content = remuxed(clip_bytes(FRAMES, options={"g": "5"}), damage)
    sampled = opened(content).sample([0, 1, 2.2, 4], lambda frame: frame)
    assert sampled.times == (1, 2.2, 4)
    np.testing.assert_array_equal(sampled.frames, [FRAMES[10], FRAMES[21], FRAMES[40]])


@pytest.mark.parametrize("container", ["mp4", "matroska", "avi"])
def test_a_corrupted_clip_is_served_or_refused(client, container):
    clean, rng = clip_bytes(clip_frames(6, 16, 16), container=container), random.Random(0)
    statuses = set()
    for _ in range(60):
        content = bytearray(clean[: rng.choice([len(clean)] * 3 + [rng.randrange(1, len(clean))])])
        for _ in range(8):
            content[rng.randrange(len(content))] = rng.randrange(256)
        try:
            client.item(video(bytes(content)))
            statuses.add(200)
        except RequestError as error:
            statuses.add(error.status)
    assert statuses == {200, 400}


def test_other_codecs_and_containers_are_refused(client):
    rare = clip_bytes(FRAMES[:2], container="matroska", codec="ffv1", pixel_format="yuv420p")
    client.refusal(video(rare), match=r"codec \(ffv1\) is not accepted")
    for content in (clip_bytes(FRAMES[:2], container="nut"), CLIP[:1000]):
        client.refusal(video(content), match="not a readable MP4")


def test_a_playlist_opens_nothing(start, server, tmp_path):
    client = start(allowed_media_domains=(server.host,))
    link = server.serve("/clip.mp4", CLIP)
    (tmp_path / "clip.mp4").write_bytes(CLIP)
    for playlist in (
        f"#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\n{link}\n#EXT-X-ENDLIST\n",
        f"ffconcat version 1.0\nfile {tmp_path}/clip.mp4\n",
    ):
        client.refusal(video(playlist.encode()), match="not a readable MP4")
    assert server.connections == 0


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "HEIF", "AVIF"])
def test_a_photo_is_no_clip(client, format):
    client.refusal(video(image_bytes(format=format)), match="image_url part")


def test_sound_alone_is_refused(client):
    file = io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        stream = output.add_stream("aac", rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        output.mux([*stream.encode(frame), *stream.encode()])
    client.refusal(video(file.getvalue()), match="no video track")


@pytest.mark.parametrize(
    ("limit", "enough", "too_low"),
    [
        ("max_video_seconds", 6, 5.95),
        ("max_video_pixels", 64 * 48, 64 * 48 - 1),
        ("max_video_frames", 6, 5),
        ("max_decoded_media_mb", 0.02, 0.015),
    ],
)
def test_a_clip_past_a_limit_is_refused_before_sampling(start, monkeypatch, limit, enough, too_low):
    start(**{limit: enough}).item(video(CLIP))
    monkeypatch.delattr(sampling.Clip, "sample")
    start(**{limit: too_low}).refusal(video(CLIP), match=f"--{limit.replace('_', '-')}")


def test_a_clip_that_cannot_fit_is_refused_before_sampling(client, monkeypatch):
    six = {"mm_processor_kwargs": {"num_frames": 6}}
    assert client.item(video(CLIP), max_tokens=48, video_pruning_rate=0.5, **six).dropped_rows == 48
    monkeypatch.delattr(sampling.Clip, "sample")
    client.refusal(video(CLIP), max_tokens=95, salt="cold", match="at least 96 tokens", **six)


@pytest.mark.parametrize("family", VIDEO_FAMILIES)
def test_clips_share_the_served_context(start, tiny, family):
    client, (model, adapter) = start(family), tiny(family)
    tokenizer, clip = model.load_tokenizer(), video(clip_bytes(FRAMES, 2), uuid="clip")

    def tokens(items):
        return sum(len(tokenizer.encode(adapter.expand(item.layout))) for item in items)

    whole = client.item(clip)
    context = tokens([whole]) * 3 // 4
    for clips in ([clip], [clip, clip]):
        items = client.items(*clips, max_tokens=context)
        assert context / 4 < tokens(items) < context
    assert client.item(video("", uuid="clip"), max_tokens=context).layout == items[0].layout
    assert client.item(clip).identifier == whole.identifier


def test_a_model_without_video_says_so(start):
    start("idefics3").refusal(video(CLIP), match="no video input")


@pytest.mark.parametrize("family", VIDEO_FAMILIES)
def test_every_family_takes_the_shortest_clips(start, family):
    clips = [video(clip_bytes(FRAMES[:count], 30)) for count in (1, 2, 3, 5)]
    items = start(family).items(*clips, video_pruning_rate=0.9)
    for count, item in zip((1, 2, 3, 5), items, strict=True):
        # InternVL samples the middle of each part of a clip, and the others its start.
        assert item.layout.times[0] == pytest.approx(count // 2 / 30 if family == "internvl" else 0)
        assert sum(tile.rows for tile in item.tiles) - item.dropped_rows == item.tiles[0].rows
