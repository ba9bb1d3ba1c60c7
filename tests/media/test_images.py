import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from dynamo_mm.errors import RequestError
from dynamo_mm.media import images
from tests.support.media import data_url, image_bytes, picture
from tests.support.tiny_models import IMAGE_FAMILIES

LOSSLESS = {"PNG": {}, "BMP": {}, "TIFF": {}, "WEBP": {"lossless": True}}
LOSSY = {"JPEG": {"quality": 95}, "GIF": {}, "AVIF": {"quality": 95}, "HEIF": {"quality": 95}}
# What a camera stores for each orientation tag, from the upright pixels.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a, 1),
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def distance(client, content, image):
    got, wanted = client.items(content, image_bytes(image))
    assert got.layout == wanted.layout
    pairs = zip(got.data, wanted.data, strict=True)
    return max(np.abs(a.pixels.astype(int) - b.pixels).mean() for a, b in pairs)


@pytest.mark.parametrize("format", [*LOSSLESS, *LOSSY])
def test_every_format_is_recognised_by_content(client, format):
    content = image_bytes(picture(), format, **(LOSSLESS | LOSSY)[format])
    mislabelled = data_url(content, "image/png" if format != "PNG" else "image/jpeg")
    assert distance(client, mislabelled, picture()) <= (0 if format in LOSSLESS else 5)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "WEBP", "JPEG", "AVIF", "HEIF"])
def test_every_orientation_is_shown_upright(client, format):
    for tag, store in STORED.items():
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = tag
        stored = Image.fromarray(store(np.array(picture())))
        content = image_bytes(stored, format, exif=exif.tobytes(), **(LOSSLESS | LOSSY)[format])
        assert distance(client, content, picture()) <= (0 if format in LOSSLESS else 5), tag


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("exif", [b"junk" * 9, b"MM\0*\0\0\0\x08\xff\xff\x01\x12", b"II*\0\xff"])
@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_damaged_exif_is_ignored(client, format, exif):
    damaged = image_bytes(picture(), format, exif=b"Exif\0\0" + exif)
    assert client.identifier(damaged) == client.identifier(image_bytes(picture(), format))


def test_transparency_shows_white(client):
    colour, grey = np.array(picture()), np.array(picture().convert("L"))
    alpha = np.tile(np.array([0, 51, 255, 255], np.uint8).repeat(16), (48, 1))

    def flattened(pixels, alpha):
        share = alpha[..., None] / 255
        return Image.fromarray((pixels * share + 255 * (1 - share)).round().astype(np.uint8))

    rgba = image_bytes(Image.fromarray(np.dstack([colour, alpha])))
    assert distance(client, rgba, flattened(colour, alpha)) == 0
    grey_alpha = image_bytes(Image.fromarray(np.dstack([grey, alpha])))
    assert distance(client, grey_alpha, flattened(np.dstack([grey] * 3), alpha)) == 0

    palette = picture().quantize(4)
    visible = flattened(np.array(palette.convert("RGB")), (np.array(palette) != 1) * 255)
    for format in ("PNG", "GIF"):
        assert distance(client, image_bytes(palette, format, transparency=1), visible) == 0


def test_other_colour_modes_equal_their_rgb_copies(client):
    grey = picture().convert("L")
    values = np.array(grey)
    deep = values.astype(np.uint16) * 257
    grey_files = [
        image_bytes(grey),
        image_bytes(Image.fromarray(deep)),
        image_bytes(Image.fromarray(deep), "TIFF"),
        image_bytes(Image.fromarray(deep.astype(">u2")), "TIFF"),
        image_bytes(Image.fromarray(values / np.float32(255)), "TIFF"),
    ]
    *greys, cmyk = client.items(*grey_files, image_bytes(picture().convert("CMYK"), "TIFF"))
    wanted = client.identifier(image_bytes(grey.convert("RGB")))
    assert [item.identifier for item in greys] == [wanted] * len(greys)
    assert cmyk.identifier == client.identifier(image_bytes())
    assert distance(client, image_bytes(picture().convert("CMYK"), "JPEG"), picture()) < 5


def test_values_with_no_agreed_white_are_refused(client):
    depths = Image.fromarray(np.full((8, 8), 70000, np.int32))
    client.refusal(image_bytes(depths, "TIFF"), match="no agreed white")


def test_an_animation_gives_its_first_frame(client):
    first = picture().quantize(16)
    content = image_bytes(first, "GIF", save_all=True, append_images=[picture(seed=1)])
    assert distance(client, content, first) == 0


@pytest.mark.parametrize("family", IMAGE_FAMILIES)
def test_tiny_images_are_served_and_slivers_served_or_refused(start, family):
    client, colour = start(family), (9, 80, 200)
    small = [image_bytes(Image.new("RGB", size, colour)) for size in [(1, 1), (3, 3), (26, 28)]]
    slivers = [image_bytes(Image.new("RGB", size, colour)) for size in [(5000, 1), (1, 5000)]]
    if family in ("smolvlm", "idefics3"):
        small += slivers
    else:
        for sliver in slivers:
            client.refusal(sliver, match="too narrow")
    for item in client.items(*small):
        assert tuple(item.data[0].pixels[0, :, 0, 0]) == colour


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<!DOCTYPE html><html>Sign in</html>", "web page"),
        (b'<svg xmlns="http://www.w3.org/2000/svg"/>', "SVG"),
        (image_bytes(format="JPEG2000"), "not a readable JPEG, PNG"),
        (image_bytes(format="EPS"), "not a readable JPEG, PNG"),
        (image_bytes(picture(256, 256), "JPEG")[:-900], "cut short"),
    ],
    ids=["html", "svg", "jpeg2000", "postscript", "truncated"],
)
def test_other_content_is_refused_with_its_cause(client, content, cause):
    assert client.refusal(content, match=cause).param == "content[0]"


def test_the_pixel_limit_is_applied_from_the_header(start):
    client = start(max_image_pixels=64 * 48)
    client.item(image_bytes())
    for format in [*LOSSLESS, *LOSSY]:
        client.refusal(image_bytes(picture(64, 50), format), match="--max-image-pixels")
    header = b"IHDR" + struct.pack(">II", 10**5, 10**5) + image_bytes()[24:29]
    bomb = image_bytes()[:12] + header + struct.pack(">I", zlib.crc32(header)) + image_bytes()[33:]
    client.refusal(bomb, match="--max-image-pixels")


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_huge_image_is_shrunk_as_it_is_read(client, tiny, monkeypatch, format):
    monkeypatch.setattr(images, "FULL_SIZE_PIXELS", 200 * 100)
    adapter, sizes = tiny("smolvlm")[1], []
    process = adapter.process_image

    def noting(image, *args, **kwargs):
        sizes.append(image.size)
        return process(image, *args, **kwargs)

    monkeypatch.setattr(adapter, "process_image", noting)
    assert distance(client, image_bytes(picture(800, 400), format), picture(200, 100)) < 3
    assert sizes == [(200, 100)] * 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", [*LOSSLESS, *LOSSY])
def test_a_corrupted_file_is_served_or_refused(start, format):
    client, rng = start(max_image_pixels=10**6), random.Random(0)
    clean, statuses = image_bytes(picture(16, 12), format), set()
    for _ in range(40):
        file = io.BytesIO(clean[: rng.choice([len(clean), rng.randrange(1, len(clean))])])
        file.seek(rng.randrange(min(200, len(clean))))
        file.write(rng.randbytes(2))
        try:
            client.item(file.getvalue())
        except RequestError as error:
            statuses.add(error.status)
    assert statuses == {400}
