"""Files as cameras, scanners and fax machines write them give what a person would see."""

import base64
import io
import struct
import zlib
from unittest import mock

import av
import numpy as np
import pytest
from PIL import Image, ImageCms, TiffImagePlugin

from dynamo_mm.client.encoding import image_file, video_file
from dynamo_mm.errors import RequestError
from dynamo_mm.media.colour import by_code_points
from dynamo_mm.media.data_url import read_data_url
from dynamo_mm.media.frame_list import FrameList
from dynamo_mm.media.images import decode_image
from tests.media.harness import part, video
from tests.media.test_video import opened
from tests.support.media import clip_bytes, clip_frames, data_url, image_bytes, picture
from tests.support.sounds import tones, wav_bytes

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
PATCHES = np.array([[255] * 3, [128] * 3, [30] * 3, [200, 90, 60], [70, 130, 190]], np.uint8)


def pages(content):
    return [np.asarray(decode_image(read_data_url(data_url(content), 9), 10**7))]


def seen(image, format="PNG", **options):
    (page,) = pages(image_bytes(image, format, **options))
    return page


def numbers(*values):
    return b"".join(struct.pack(">i", round(value * 65536)) for value in values)


def profile(kind, space, connection, tags):
    start, table, body = 132 + 12 * len(tags), b"", b""
    for name, data in tags.items():
        table += name + struct.pack(">II", start + len(body), len(data))
        body += data + bytes(-len(data) % 4)
    head = struct.pack(
        ">I4xI4s4s4s12x4s", start + len(body), 2 << 24, kind, space, connection, b"acsp"
    )
    return head.ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + body


SRGB_CURVE = b"para\0\0\0\0\0\3\0\0" + numbers(2.4, 1 / 1.055, 0.055 / 1.055, 1 / 12.92, 0.04045)
LINE = b"para" + bytes(8) + numbers(1)


def rgb_profile(*primaries, curve=SRGB_CURVE, name=b"sRGB built-in"):
    tags = {
        bytes([c]) + b"XYZ": b"XYZ \0\0\0\0" + numbers(*p)
        for c, p in zip(b"rgb", primaries, strict=True)
    }
    tags[b"desc"] = b"desc" + struct.pack(">4xI", len(name) + 1) + name + bytes(79)
    return profile(b"mntr", b"RGB ", b"XYZ ", tags | {bytes([c]) + b"TRC": curve for c in b"rgb"})


P3 = rgb_profile((0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841))
BT709 = (0.4361, 0.2225, 0.0139), (0.3851, 0.7169, 0.0971), (0.1431, 0.0606, 0.7141)
LINEAR = rgb_profile(*BT709, curve=LINE)
LINEAR_GREY = profile(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": LINE})
SRGB_POINTS = (31270, 32900, 64000, 33000, 30000, 60000, 15000, 6000)
P3_POINTS = (31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000)
RAMP = Image.linear_gradient("L")


def from_linear(light):
    return 255 * np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def with_chunks(png, **chunks):
    """Numbers are of four bytes."""
    packed = (
        chunk(name.encode(), x if isinstance(x, bytes) else struct.pack(f">{len(x)}I", *x))
        for name, x in chunks.items()
    )
    return png[:33] + b"".join(packed) + png[33:]


def also_from_python(content):
    return pages(content) + pages(image_file(Image.open(io.BytesIO(content))))


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L", "LA"])
@pytest.mark.parametrize("stated_by", ["profile", "gamma"])
def test_linear_light_is_encoded_though_its_profile_is_named_srgb(mode, stated_by):
    own = {"icc_profile": LINEAR_GREY if "L" in mode else LINEAR}
    content = image_bytes(RAMP.convert(mode), **own if stated_by == "profile" else {})
    if stated_by == "gamma":
        content = with_chunks(content, gAMA=[100_000])
    for page in also_from_python(content):
        assert np.abs(page - from_linear(np.asarray(RAMP)[..., None] / 255)).max() <= 1


def test_frames_from_python_follow_their_profile():
    frame = Image.new("RGB", (32, 32), (55, 55, 55))
    frame.info["icc_profile"] = LINEAR
    assert opened(video_file([frame], 1)).first_frame[0, 0].tolist() == [128] * 3


@pytest.mark.parametrize("kind", ["grey", "rgb48be", "rgba64be", "tiff"])
def test_deep_linear_shadows_keep_their_levels(kind):
    light = (np.linspace(0, 1, 32 * 32).reshape(32, 32, 1) ** 3 * [65535, 30000, 9000]).round()
    light, icc = light.astype(np.uint16), b"linear\0\0" + zlib.compress(LINEAR)
    if kind == "grey":
        light = light[..., :1]
        content = image_bytes(Image.fromarray(light[..., 0]), icc_profile=LINEAR_GREY)
    elif kind == "tiff":
        tags = TiffImagePlugin.ImageFileDirectory_v2()
        tags.update({256: 32, 257: 32, 258: (16,) * 3, 262: 2, 273: 0, 277: 3, 279: light.nbytes})
        tags[34675] = LINEAR
        content = b"II*\0\x08\0\0\0" + tags.tobytes(8) + light.tobytes()
    else:
        encoder = av.CodecContext.create("png", "w")
        encoder.width, encoder.height, encoder.pix_fmt = 32, 32, kind
        packets = encoder.encode(av.VideoFrame.from_ndarray(light, "rgb48le")) + encoder.encode()
        content = with_chunks(bytes(packets[0]), iCCP=icc)
    assert np.abs(pages(content)[0] - from_linear(light / 65535)).max() <= 2


@pytest.mark.parametrize(
    ("chunks", "stored", "shown"),
    [
        ({"cICP": bytes([12, 13, 0, 1])}, (215, 69, 50), (233, 52, 36)),
        ({"cICP": bytes([1, 8, 0, 1])}, (55, 55, 55), (128, 128, 128)),
        ({"cICP": bytes([9, 16, 0, 1])}, (108, 108, 108), (135, 135, 135)),
        ({"cHRM": P3_POINTS, "gAMA": [100_000]}, (173, 15, 8), (233, 52, 36)),
    ],
)
def test_a_png_may_name_its_space_without_a_profile(chunks, stored, shown):
    (page,) = pages(with_chunks(image_bytes(Image.new("RGB", (4, 4), stored)), **chunks))
    assert page[0, 0].tolist() == pytest.approx(shown, abs=3)


def test_an_avif_names_its_space_by_code_points():
    content = image_bytes(Image.new("RGB", (8, 8), (55, 55, 55)), "AVIF", quality=100)
    linear = content.replace(b"nclx\0\1\0\x0d", b"nclx\0\1\0\x08")
    assert [pages(file)[0][0, 0, 0] for file in (content, linear)] == [55, 128]


@pytest.mark.parametrize(
    "chunks",
    [
        {"gAMA": [45455]},
        {"gAMA": [45455], "cHRM": SRGB_POINTS},
        {"gAMA": [100_000], "sRGB": b"\0"},
        {"gAMA": [100_000], "iCCP": b"x\0\0" + zlib.compress(rgb_profile(*BT709, name=b"Mine"))},
        {"cICP": bytes([1, 13, 0, 1]), "iCCP": b"x\0\0" + zlib.compress(LINEAR)},
        {"gAMA": [0]},
        {"gAMA": [45455], "cHRM": [0] * 8},
    ],
    ids="+".join,
)
def test_a_png_in_srgb_or_with_nonsense_keeps_its_pixels(chunks):
    assert np.array_equal(pages(with_chunks(image_bytes(picture()), **chunks))[0], picture())


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "TIFF", "HEIF"])
def test_display_p3_becomes_srgb(format):
    red_of_srgb = Image.new("RGB", (32, 32), (234, 51, 35))
    red, green, blue = seen(red_of_srgb, format, icc_profile=P3)[9, 9]
    assert red > 250 and green < 20 and blue < 20


def test_a_profile_applies_beneath_transparency_and_from_python():
    image = Image.new("RGBA", (8, 8), (234, 51, 35, 255))
    image.putpixel((0, 0), (0, 0, 0, 0))
    content = image_bytes(image, icc_profile=P3)
    for file in (content, image_file(Image.open(io.BytesIO(content)))):
        (page,) = pages(file)
        assert page[0, 0].tolist() == [255] * 3
        assert page[1, 1] == pytest.approx([255, 0, 0], abs=5)


def test_cmyk_follows_its_profile():
    """Its inks are grey: any one of them gives a lightness of 50, and all together black."""
    ramp, corners = bytes(range(256)), bytes([255, 128, 128] + [128] * 3 * 14 + [0, 128, 128])
    table = b"mft1\0\0\0\0" + bytes([4, 3, 2, 0]) + numbers(1, 0, 0, 0, 1, 0, 0, 0, 1)
    inks = profile(b"prtr", b"CMYK", b"Lab ", {b"A2B0": table + ramp * 4 + corners + ramp * 3})
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    assert seen(cyan, "TIFF")[0, 0].tolist() == [0, 255, 255]
    assert seen(cyan, "TIFF", icc_profile=inks)[0, 0] == pytest.approx([119] * 3, abs=3)


@pytest.mark.parametrize(
    "unfit", [SRGB, b"damaged", P3[:200], P3.replace(b"RGB ", b"CMYK")], ids=len
)
def test_srgb_and_damaged_profiles_change_nothing(unfit):
    assert np.array_equal(seen(picture(), icc_profile=unfit), picture())


@pytest.mark.parametrize("format", ["TIFF", "PNG", "JPEG", "BMP"])
def test_unequal_resolutions_give_square_pixels(format):
    assert seen(picture(204, 98), format, dpi=(204, 98)).shape[:2] == (204, 204)
    assert seen(picture(50, 100), format, dpi=(100, 200)).shape[:2] == (100, 100)
    assert seen(picture(64, 48), format, dpi=(300, 1)).shape[:2] == (48, 64)


@pytest.mark.parametrize("format", ["TIFF", "JPEG"])
def test_resolutions_belong_to_the_stored_axes(format):
    exif = Image.Exif()
    exif[274] = 6
    assert seen(picture(80, 20), format, dpi=(200, 100), exif=exif).shape[:2] == (80, 40)


def test_every_page_is_an_item_but_no_thumbnail_is(start):
    first, second, third = picture(64, 48, 1), picture(64, 48, 2), picture(40, 60, 3).convert("1")
    thumbnail = first.reduce(4)
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    content = image_bytes(first, "TIFF", save_all=True, append_images=[thumbnail, second, third])
    client = start()
    singles = [client.pixels(image_bytes(page))[0] for page in (first, second, third)]
    assert client.pixels(content) == singles
    assert client.pixels(content, media_io_kwargs={"document": {"pages": "3,1"}}) == singles[::-2]
    start(limit_mm_per_prompt={"image": 2}).refusal(content, match="limit-mm-per-prompt")
    with pytest.raises(RequestError, match=r"Page 3.*cut short"):  # once a worker asks for it
        client.pixels(content[:-100])


@pytest.mark.parametrize(
    "options", [{}, {"progressive": True}, {"restart_marker_blocks": 2}], ids=str
)
def test_a_jpeg_may_lack_its_end_marker_but_no_rows(options):
    noise = np.random.default_rng(0).integers(0, 256, (48, 64, 3), np.uint8)
    content = image_bytes(Image.fromarray(noise), "JPEG", **options)
    for cut in (1, 2):
        assert np.array_equal(pages(content[:-cut]), pages(content))
    restarts = [content.rfind(bytes([0xFF, 0xD0 + n])) for n in range(8)]
    for end in (len(content) - 40, *(at for at in restarts if at > 0)):
        with pytest.raises(RequestError, match="cut short"):
            pages(content[:end])


@pytest.mark.parametrize(("cut", "expected"), [(0, 1), (2, 2)])
def test_a_jpeg_is_decoded_once_and_only_checked_if_it_lacks_its_end(cut, expected):
    thumbnail = b"Exif\0\0" + image_bytes(picture(8, 8), "JPEG")
    content = image_bytes(picture(64, 48), "JPEG", exif=thumbnail)
    with mock.patch.object(Image, "_getdecoder", wraps=Image._getdecoder) as decodes:
        pages(content[: len(content) - cut])
    assert decodes.call_count == expected


def test_each_picture_of_a_list_of_frames_is_decoded_once():
    frames = [image_bytes(Image.new("RGB", (8, 8), (n, n, n)), "JPEG") for n in (0, 100, 200)]
    blobs = [read_data_url(data_url(frame), 9) for frame in frames]
    with mock.patch.object(Image, "_getdecoder", wraps=Image._getdecoder) as decodes:
        clip = FrameList(blobs, 1.0, 10**7, lambda: None).sample([0, 1, 1.2, 2], np.mean)
    assert (clip.frames, decodes.call_count) == ([0, 100, 100, 200], 3)


def hdr_signal(pixels, transfer):
    """As ITU-R BT.2408 puts SDR into HDR, with its white at 203 nits."""
    wide = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    nits = 203 * (pixels / 255) ** 2.4 @ np.transpose(wide)
    if transfer == 16:
        power = (nits / 10_000) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    scene = nits / 1000 * (nits / 1000 @ [[0.2627], [0.678], [0.0593]]) ** (-1 / 6)
    bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


@pytest.mark.parametrize("transfer", [16, 18], ids=["PQ", "HLG"])
def test_a_brighter_hdr_grey_is_never_shown_darker(transfer):
    ramp = Image.linear_gradient("L").convert("RGB")
    shown = np.asarray(by_code_points(ramp, 9, transfer), int)[:, 0]
    assert np.diff(shown, axis=0).min() >= 0 and shown[-1].min() == 255


@pytest.mark.parametrize("transfer", [16, 18], ids=["PQ", "HLG"])
def test_an_hdr_clip_and_photo_look_like_their_sdr_original(transfer):
    signal = hdr_signal(PATCHES[None].repeat(32, 0).repeat(32, 1), transfer)
    frame = av.VideoFrame.from_ndarray((signal * 65535).astype(np.uint16), "rgb48le")
    frame = frame.reformat(format="yuv420p10le", dst_colorspace=9, dst_color_range=1)
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as output:
        stream = output.add_stream("libx264", rate=10, options={"qp": "1"})
        stream.width, stream.height, stream.pix_fmt = frame.width, frame.height, "yuv420p10le"
        codec = stream.codec_context
        codec.color_primaries, codec.color_trc, codec.colorspace = 9, transfer, 9
        output.mux(stream.encode(frame) + stream.encode())
    photo = Image.fromarray((signal * 255).round().astype(np.uint8))
    codes = {"color_primaries": 9, "transfer_characteristics": transfer, "quality": -1}
    for shown in (opened(file.getvalue()).first_frame, seen(photo, "HEIF", **codes)):
        assert np.abs(shown[16, 16::32] - PATCHES.astype(int)).max() <= 9


@pytest.mark.parametrize(
    ("container", "codec", "more"),
    [
        ("mpegts", "libx264", {}),
        ("mpegts", "libx264", {"mpegts_m2ts_mode": "1"}),
        ("mpegts", "mpeg2video", {}),
        ("vob", "mpeg2video", {}),
        ("mxf", "mpeg2video", {}),
        ("asf", "wmv2", {}),
        ("flv", "libx264", {}),
    ],
)
def test_camera_containers(container, codec, more):
    frames = [np.full((48, 64, 3), 5 * number, np.uint8) for number in range(50)]
    settings = {"container": container, "codec": codec, "container_options": more}
    clip = opened(clip_bytes(frames, 25, pixel_format="yuv420p", **settings))
    assert clip.info.duration == pytest.approx(2, abs=0.1)
    levels = [frame.mean() for frame in clip.sample([0, 1, 1.6], np.copy).frames]
    assert levels == pytest.approx([0, 125, 200], abs=8)


def test_joined_recordings_play_one_after_the_other():
    settings = {"container": "mpegts", "codec": "libx264", "pixel_format": "yuv420p"}
    halves = [[np.full((48, 64, 3), level, np.uint8)] * 20 for level in (50, 200)]
    clip = opened(b"".join(clip_bytes(frames, **settings) for frames in halves))
    assert clip.info.duration == pytest.approx(4, abs=0.1)
    levels = [frame.mean() for frame in clip.sample([0, 1.9, 2.1, 3.8], np.copy).frames]
    assert levels == pytest.approx([50, 50, 200, 200], abs=4)


def test_clips_in_image_parts_share_the_context_like_others(start):
    first, second = (clip_bytes(clip_frames(200, seed=seed), 2) for seed in (1, 2))
    proper = start("internvl").items(video(first), video(second), max_tokens=1024)
    client = start("internvl")
    found = client.items(part(first, uuid="a"), video(second), max_tokens=1024)
    assert [item.identifier for item in found] == [item.identifier for item in proper]
    assert client.identifier(part("", uuid="a")) == proper[0].identifier


def test_a_sound_in_an_image_part_is_heard(start):
    client, sound = start("qwen2_audio"), wav_bytes(tones(1))
    assert client.identifier(sound) == client.identifier(part(sound, "audio_url"))
    start().refusal(sound, match="takes no audio")


@pytest.mark.parametrize("count", [1, 5])
def test_a_list_of_frames_is_the_clip_of_those_frames(start, count):
    frames, client = clip_frames(count), start("internvl", max_video_frames=5)
    files = [base64.b64encode(image_bytes(Image.fromarray(f))).decode() for f in frames]
    listed = video("data:video/jpeg;base64," + ",".join(files))
    for fps, options in ((1, {}), (2, {"media_io_kwargs": {"video": {"fps": 2}}})):
        item, clip = (
            client.item(listed, **options),
            client.item(video(clip_bytes(frames, fps)), **options),
        )
        assert len(item.tiles) == count
        assert item.identifier == clip.identifier
    client.refusal(video(listed.source + f",{files[0]}" * 5), match="max-video-frames")
