import argparse
import io
import json
import zipfile
from fractions import Fraction

import numpy as np
import pytest
import safetensors.torch
import torch

from dynamo_mm.cli import encode
from dynamo_mm.errors import RequestError, StartupError
from dynamo_mm.kernels import select_kernels
from dynamo_mm.media.embeddings import OFFSETS, TOKENS
from tests.media.harness import embeds, part, video
from tests.models.driver import finish
from tests.support.media import clip_bytes, clip_frames, image_bytes, picture, torch_bytes
from tests.support.tiny_models import IMAGE_FAMILIES

ROWS = torch.randn(16, 64, generator=torch.Generator().manual_seed(0))  # one SmolVLM tile


@pytest.fixture
def client(start):
    return start(enable_mm_embeds=True)


def rows_of(item):
    return torch.tensor(np.concatenate([tile.embedding for tile in item.data]))


def run_encode(*arguments):
    parser = argparse.ArgumentParser()
    encode.add_arguments(parser)
    return encode.run(parser.parse_args(map(str, arguments)))


def test_embeddings_are_off_by_default(start):
    for source in (torch_bytes(ROWS), embeds(torch_bytes(ROWS))):
        start().refusal(source, match="--enable-mm-embeds")


def test_every_form_gives_the_same_item_beside_images(client):
    extras = {"image_sizes": torch.tensor([32, 32])}
    *items, image = client.items(
        torch_bytes(ROWS),
        torch_bytes(torch.nn.Parameter(ROWS[None].double())),
        torch_bytes(ROWS.T.contiguous().T),
        torch_bytes({"mm_embeddings": ROWS, "names": ["a.png"]} | extras),
        safetensors.torch.save({"anything": ROWS[None]}),
        safetensors.torch.save({"mm_embeddings": ROWS} | extras),
        embeds(torch_bytes(ROWS)),
        embeds(image_embeds=torch_bytes(ROWS)),
        image_bytes(),
    )
    assert len({item.identifier for item in items}) == 1
    assert torch.equal(rows_of(items[0]), ROWS)
    assert image.data[0].pixels is not None
    assert torch.equal(rows_of(client.item(torch_bytes(ROWS.bfloat16()))), ROWS.bfloat16().float())


def test_values_and_grid_are_part_of_the_identifier(start):
    client = start("qwen2_vl", enable_mm_embeds=True)
    cases = [(ROWS, [1, 4, 16]), (ROWS, [[1, 16, 4]]), (ROWS + 1, [1, 4, 16])]
    parts = [
        embeds(image_embeds=torch_bytes(rows), image_grid_thw=torch_bytes(torch.tensor(grid)))
        for rows, grid in cases
    ]
    items = client.items(*parts)
    assert [item.layout.grid for item in items] == [(1, 4, 16), (1, 16, 4), (1, 4, 16)]
    assert len({item.identifier for item in items}) == 3


def test_one_part_can_hold_several_images(start):
    file = {"image_embeds": ROWS, "image_grid_thw": torch.tensor([[1, 4, 4], [1, 6, 8]])}
    first, second = start("qwen2_vl", enable_mm_embeds=True).items(torch_bytes(file))
    assert torch.equal(rows_of(first), ROWS[:4])
    assert torch.equal(rows_of(second), ROWS[4:])


def deflated(content):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(file, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name), zipfile.ZIP_DEFLATED)
    return file.getvalue()


BAD = {
    "sparse": (torch_bytes(ROWS.to_sparse()), "dense tensor"),
    "object": (torch_bytes({"mm_embeddings": ROWS, "x": Fraction(1)}), "dense tensor"),
    "bytearray": (torch_bytes({"mm_embeddings": ROWS, "x": bytearray(9)}), "dense tensor"),
    "meta": (torch_bytes(ROWS.to("meta")), "dense tensor"),
    "list": (torch_bytes([ROWS]), "dense tensor"),
    "no name": (torch_bytes({"a": ROWS, "b": ROWS}), "mm_embeddings"),
    "tokens": (torch_bytes({"mm_embeddings": ROWS, TOKENS: [1], OFFSETS: [0]}), f"no {TOKENS}"),
    "no offsets": (torch_bytes({"mm_embeddings": ROWS, TOKENS: [1]}), f"{OFFSETS} must hold"),
    "one offset": (torch_bytes({"mm_embeddings": ROWS, TOKENS: [1, 2], OFFSETS: [0, 0]}), "place"),
    "rank 1": (torch_bytes(ROWS[0]), r"shape \[64\]"),
    "rank 4": (torch_bytes(ROWS[None, None]), "shape"),
    "width": (torch_bytes(ROWS[:, :63]), r"takes \[rows, 64\]"),
    "no rows": (torch_bytes(ROWS[:0]), "at least one row"),
    "rows": (torch_bytes(ROWS[:15]), "16 rows"),
    "integers": (torch_bytes(ROWS.long()), "floats"),
    "nan": (torch_bytes(ROWS.index_fill(1, torch.tensor(3), torch.nan)), "NaN"),
    "infinite": (torch_bytes(ROWS / 0), "infinity"),
    "huge": (torch_bytes(ROWS * 1e30), "beyond"),
    "repeated": (torch_bytes(ROWS[:1].expand(10**9, 64)), "--max-decoded-media-mb"),
    "deflated": (deflated(torch_bytes(torch.zeros(4096, 64))), "compressed"),
    "cut torch": (torch_bytes(ROWS)[:-30], "cut short"),
    "cut safetensors": (safetensors.torch.save({"a": ROWS})[:-1], "cut short"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_embeddings_are_refused(client, name):
    content, cause = BAD[name]
    client.refusal(content, match=cause)
    client.refusal(embeds(content), match=cause)


@pytest.mark.parametrize(
    "grid",
    [[1, 4, 4], [1, 1, 64], [1, -8, -8], [1.0, 8, 8], [8], [2**40] * 3, [[1, 2, 2], [1, 4, 2]], []],
    ids=str,
)
def test_a_wrong_grid_is_refused(start, grid):
    tensors = {"image_embeds": torch_bytes(ROWS), "image_grid_thw": torch_bytes(torch.tensor(grid))}
    start("qwen2_vl", enable_mm_embeds=True).refusal(embeds(**tensors), match="grid|layout")


def test_malformed_parts_are_refused(client):
    client.refusal(embeds(image_bytes()), match="not a safetensors file")
    client.refusal(embeds(image_sizes=torch_bytes(ROWS)), match="no field 'image_sizes'")
    client.refusal(embeds(image_grid_thw=torch_bytes(ROWS)), match="image_embeds is missing")
    client.refusal(part({"image_embeds": 3}, "image_embeds"), match="base64")
    client.refusal(video(torch_bytes(ROWS)), match="dynamo-mm encode")


def layouts(**changes):
    entry = {"modality": "video", "grid": [0, 0], "times": [0.0], "duration": 1.0}
    return {"layouts": json.dumps([entry | changes])}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"version": "2"}, "format version 1"),
        ({"model": "other"}, "another model"),
        ({"layouts": "[3]"}, "damaged"),
        (layouts(modality="smell"), "damaged"),
        (layouts(times=["0"]), "damaged"),
        (layouts(duration=float("nan")), "damaged"),
        (layouts(grid=[10**9, 10**9]), "too few"),
        (layouts(times=[0, 1]), "layout takes 32"),
    ],
)
def test_our_own_file_is_checked(client, tiny, changes, cause):
    identity = tiny("smolvlm")[0].identity
    metadata = {"format": "dynamo-mm-embeddings", "version": "1", "model": identity} | layouts()
    good, bad = (
        safetensors.torch.save({"item.0": ROWS}, m) for m in (metadata, metadata | changes)
    )
    assert client.item(good).layout.modality == "video"
    client.refusal(bad, match=cause)


@pytest.mark.parametrize("family", IMAGE_FAMILIES)
def test_an_encoded_file_equals_its_media(start, tiny, tmp_path, family):
    model, adapter = tiny(family)
    files = {"a.jpg": image_bytes(format="JPEG"), "b": image_bytes(picture(40, 90, 1), "HEIF")}
    parts = list(files.values())
    if "video" in adapter.markers:
        files["c.bin"] = clip_bytes(clip_frames(37))
        parts.append(video(files["c.bin"]))
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    output, sampling = tmp_path / "out.safetensors", {"video": {"fps": 1.5}}
    flags = ["--dtype", "float32", "--media-io-kwargs", json.dumps(sampling), "-o", output]
    assert run_encode(*(tmp_path / name for name in files), "--model", model.directory, *flags) == 0

    client = start(family, enable_mm_embeds=True, video_pruning_rate=0.5)
    direct = client.items(*parts, media_io_kwargs=sampling)
    tower = model.load_tower(select_kernels(torch.device("cpu"), torch.float32))
    for ready, item in zip(client.items(output.read_bytes()), direct, strict=True):
        assert ready.layout == item.layout
        assert adapter.expand(ready.layout) == adapter.expand(item.layout)
        assert [tile.rows for tile in ready.tiles] == [tile.rows for tile in item.tiles]
        assert ready.dropped_rows == item.dropped_rows
        assert (ready.dropped_rows > 0) == (item.layout.modality == "video")
        wanted = torch.cat(finish(tower([tile.pixels for tile in item.data])))
        torch.testing.assert_close(rows_of(ready), wanted)


def test_encode_takes_a_gif_either_way(client, tiny, tmp_path):
    gif, output = tmp_path / "a.gif", tmp_path / "out.safetensors"
    picture().save(gif, save_all=True, append_images=[picture(seed=1)], duration=1000)
    found = []
    for flags in ([], ["--detail", "low"], ["--video"]):
        run_encode(gif, "-o", output, "--model", tiny("smolvlm")[0].directory, *flags)
        item = client.item(output.read_bytes())
        found.append((item.layout.modality, len(item.tiles)))
    assert found == [("image", 5), ("image", 1), ("video", 2)]


def test_encode_names_what_is_wrong_and_writes_nothing(tiny, tmp_path):
    flags = ["-o", tmp_path / "out.safetensors", "--model", tiny("smolvlm")[0].directory]
    with pytest.raises(RequestError, match=r"a\.png: .*No such file"):
        run_encode(tmp_path / "a.png", *flags)
    with pytest.raises(StartupError, match="takes no media"):
        run_encode("a.png", *flags, "--model", tiny("llama")[0].directory)
    with pytest.raises(StartupError, match=r"end in \.safetensors"):
        run_encode("a.png", "-o", tmp_path / "photo.jpg")
    assert not list(tmp_path.iterdir())
    (tmp_path / "a.pt").write_bytes(torch_bytes(ROWS))
    with pytest.raises(RequestError, match=r"a\.pt: The file is not an image"):
        run_encode(tmp_path / "a.pt", *flags)
