"""What stands in for torchvision gives its results, bit for bit."""

import subprocess
import sys

import pytest
import torch
from PIL import Image
from torchvision.transforms.v2 import functional as theirs

from dynamo_mm.models.stand_in import pictures as ours
from tests.models.prompts_and_pixels import describe
from tests.support.tiny_models import IMAGE_FAMILIES


def images():
    generator = torch.Generator().manual_seed(0)
    stored = torch.randint(256, (2, 37, 53, 3), dtype=torch.uint8, generator=generator)
    channels_last = stored.permute(0, 3, 1, 2)
    for each in (channels_last, channels_last.contiguous(), channels_last.float()):
        yield from (each, each[0], each[None], each[0, :, 3:30:2, 5:])


@pytest.mark.parametrize("mode", ["NEAREST_EXACT", "BILINEAR", "BICUBIC", "LANCZOS"])
@pytest.mark.parametrize("size", [(16, 21), (37, 53), (37, 9), (90, 64)])
def test_resizing(mode, size):
    for image in images():
        expected = theirs.resize(image, size, theirs.InterpolationMode[mode])
        got = ours.resize(image, size, ours.InterpolationMode[mode])
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *(("resize", ([20, 70], number)) for number in range(4)),
        ("pad", ([1, 2, 3, 4],)),
        ("pad", ([1, 2], 7)),
        ("pad", ([0, 2, 3, 0], [1, 2, 3])),
        ("pad", ([1, 2, 3, 4], 0, "edge")),
        ("pad", ([1, 2, 3, 4], 0, "reflect")),
        ("crop", (1, 2, 8, 9)),
        ("crop", (-2, 2, 50, 70)),
        ("normalize", ([0.4, 0.5, 0.6], [0.2, 0.3, 0.7])),
        ("grayscale_to_rgb", ()),
    ],
)
def test_other_functions(name, arguments):
    for image in images():
        image = image.float() if name == "normalize" else image
        image = image[..., :1, :, :] if name == "grayscale_to_rgb" else image
        got, expected = (getattr(each, name)(image, *arguments) for each in (ours, theirs))
        torch.testing.assert_close(got, expected, rtol=0, atol=0)


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_from_pillow(mode):
    image = Image.radial_gradient("L").resize((9, 5)).convert(mode)
    assert torch.equal(ours.pil_to_tensor(image), theirs.pil_to_tensor(image))


def test_every_family_has_the_same_prompts_and_pixels_without_torchvision(checkpoint):
    folders = [checkpoint(family) for family in IMAGE_FAMILIES]
    command = [sys.executable, "-m", "tests.models.prompts_and_pixels", *folders]
    lines = subprocess.check_output(command, text=True, timeout=240).splitlines()
    assert lines == [*map(describe, folders), "False"]
