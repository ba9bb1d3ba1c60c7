"""What the API sends, read back with the server's own decoders."""

import base64
import io

import av
import numpy as np
import PIL.Image
import pytest
import safetensors.torch
import torch

from dynamo_mm import Embeddings, Image, RequestError, Video
from dynamo_mm.client.media import request_part
from dynamo_mm.media.data_url import read_data_url
from dynamo_mm.media.images import decode_image
from tests.support.media import data_url, image_bytes

PIXELS = np.random.default_rng(0).integers(0, 256, (21, 35, 3), dtype=np.uint8)
TENSOR = torch.from_numpy(PIXELS).permute(2, 0, 1)


def url_of(part):
    sent = request_part(part)
    return sent[sent["type"]]["url"]


def content_of(part):
    return base64.b64decode(url_of(part).partition(",")[2])


def seen(part):
    return np.asarray(decode_image(read_data_url(url_of(part), 10), 10**6))


@pytest.mark.parametrize(
    "picture",
    [
        PIL.Image.fromarray(PIXELS),
        PIXELS,
        PIXELS.transpose(2, 0, 1),
        PIXELS / 255,
        (PIXELS / 255).astype(np.float16),
        np.dstack([PIXELS, np.full(PIXELS.shape[:2], 255, np.uint8)]),
        TENSOR,
        (TENSOR / 255).requires_grad_(),
        torch.from_numpy(PIXELS),
    ],
)
def test_pixels_arrive_unchanged(picture):
    assert np.array_equal(seen(picture), PIXELS)


def test_ambiguous_channels_follow_each_librarys_custom():
    square = PIXELS[:3, :3].copy()
    assert np.array_equal(seen(square), square)
    assert np.array_equal(seen(torch.from_numpy(square)), square.transpose(1, 2, 0))


def turned():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    return {"exif": exif}


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        ("RGB", "JPEG", turned()),
        ("CMYK", "JPEG", {}),
        ("RGB", "TIFF", {"compression": "jpeg"}),
        ("P", "GIF", {"transparency": 100}),
        ("LA", "PNG", {}),
        ("1", "PNG", {}),
        ("I;16", "PNG", {}),
    ],
)
def test_an_opened_image_equals_its_file_and_is_left_alone(mode, kind, options):
    source = PIL.Image.fromarray(PIXELS[..., 0] * np.uint16(257) if mode == "I;16" else PIXELS)
    content = image_bytes(source.convert(mode), kind, **options)
    image = PIL.Image.open(io.BytesIO(content))
    image.load()
    before = image.size, dict(image.info)
    assert np.array_equal(seen(image), seen(content))
    assert (image.size, image.info) == before


def test_frames_arrive_unchanged_at_their_times():
    frames = np.stack([np.roll(PIXELS, shift, 1) for shift in range(5)])
    with av.open(io.BytesIO(content_of(Video(frames, fps=2.5)))) as container:
        decoded = list(container.decode(video=0))
    assert np.array_equal([frame.to_ndarray(format="rgb24") for frame in decoded], frames)
    assert [frame.time for frame in decoded] == pytest.approx([0, 0.4, 0.8, 1.2, 1.6])


def test_embeddings_arrive_unchanged():
    values = torch.randn(8, 4, generator=torch.Generator().manual_seed(0)).bfloat16().T
    tensors = safetensors.torch.load(content_of(Embeddings(values, grid=(1, 4, 4))))
    assert torch.equal(tensors["image_embeds"], values.float())
    assert tensors["image_grid_thw"].tolist() == [1, 4, 4]


def test_a_string_is_text_unless_it_is_wrapped(tmp_path):
    path = tmp_path / "clip.MP4"
    path.write_bytes(b"content")
    assert request_part(str(path)) == {"type": "text", "text": str(path)}
    assert request_part(path)["type"] == "video_url"
    assert content_of(Image(str(path))) == b"content"
    assert url_of(Image(data_url(b"content"))) == data_url(b"content")


@pytest.mark.parametrize(
    ("part", "message"),
    [
        (TENSOR / 127.5 - 1, "before any normalising"),
        (PIXELS.astype(np.int64), "must be uint8"),
        (np.full((4, 4), np.nan), "must be uint8"),
        (PIXELS[None], "Video"),
        (PIXELS[:0], r"\[0, 35, 3\]"),
        (PIL.Image.open(io.BytesIO(image_bytes()[:200])), "cannot be decoded"),
        (Image("missing.png"), "Cannot read missing.png"),
        (Video([PIXELS]), "fps"),
        (Video(PIXELS, fps=1), "four axes"),
        (Video([], fps=1), "no frames"),
        (Video([PIXELS, PIXELS[1:]], fps=1), "differ in size"),
        (Video(b"file", fps=1), "its own fps"),
        (Embeddings(b"file", grid=(1, 2, 2)), "goes with a tensor"),
    ],
)
def test_media_with_no_clear_meaning_is_refused(part, message):
    with pytest.raises(RequestError, match=message):
        request_part(part)
