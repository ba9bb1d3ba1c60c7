"""Weights from the cache are those that a plain load gives, whatever has happened to the disk."""

import gc
import os
import shutil
import weakref
from types import SimpleNamespace

import psutil
import pytest
import torch

from dynamo_mm.kernels import Weight, select_kernels
from dynamo_mm.models.download import fetch_model
from dynamo_mm.models.loading import cache, weights
from dynamo_mm.models.loading.rounding import Rounding
from dynamo_mm.models.registry import Model, open_model
from tests.models.driver import Driver, image_part, user
from tests.models.test_formats import edit_tensors
from tests.parallel.test_shards import logits_of
from tests.parallel.threads import CPU, on_every_rank
from tests.support.gguf_files import write_gguf
from tests.support.packing import Gptq, pack
from tests.support.tiny_models import FAMILIES

BF16 = torch.bfloat16
FULL = "/dev/full"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("DYNAMO_MM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/weights"


def entries(folder):
    return sorted(folder.glob("*-*"))


def uncached(function):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Model, "_cached_weights", Model._weights)
        return function()


def logits(directory, quantization="int4"):
    return logits_of(open_model(directory), BF16, quantization)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_loads_the_same_weights_without_rounding_again(
    family, checkpoint, monkeypatch
):
    monkeypatch.setattr(weights, "_SMALL_TABLE", 0)
    quantization = (None, "int8", "int4")[FAMILIES.index(family) % 3]
    driver = uncached(lambda: Driver(checkpoint(family), BF16, quantization))
    prompt = driver.prompt([user(*[image_part(40, 30)] * bool(driver.adapter), "What is it?")])
    expected = driver.logits(prompt)
    model, how = driver.model, (driver.kernels, quantization)
    for _ in range(2):
        driver.decoder = model.load_decoder(*how)
        driver.tower = driver.tower and model.load_tower(*how)
        assert torch.equal(driver.logits(prompt), expected)
        monkeypatch.setattr(Rounding, "__call__", None)


def test_a_first_load_keeps_only_the_mapped_copy(checkpoint, monkeypatch):
    """A worker freezes the collector once it has loaded, so no later pass would free the other."""
    made, write = [], cache._write

    def noting(folder, key, matrices):
        made.extend(weakref.ref(each.data) for each in matrices)
        return write(folder, key, matrices)

    monkeypatch.setattr(cache, "_write", noting)
    gc.disable()
    try:
        open_model(checkpoint("llama")).load_decoder(select_kernels(CPU, BF16))
        assert made and not any(data() is not None for data in made)
    finally:
        gc.enable()


def test_each_rank_has_its_own_share(checkpoint, tmp_path, folder):
    model = open_model(pack(checkpoint("qwen2"), tmp_path, Gptq(desc_act=True))[0])

    def on_ranks():
        return on_every_rank(2, lambda ranks: logits_of(model.shard(ranks), BF16))[0]

    expected = uncached(on_ranks)
    assert torch.equal(on_ranks(), expected) and torch.equal(on_ranks(), expected)
    assert len(entries(folder)) == 2


@pytest.mark.parametrize(("family", "kind"), [("llama", "Q8_0"), ("qwen3_moe", "Q5_1")])
def test_a_gguf_file_is_cached_too(family, kind, checkpoint, tmp_path, folder):
    path = write_gguf(family, checkpoint(family), tmp_path / "model.gguf", kind)
    directory = fetch_model(str(path))
    expected = uncached(lambda: logits(directory, None))
    assert all(torch.equal(logits(directory, None), expected) for _ in range(2))
    assert len(entries(folder)) == 1


def test_even_the_first_load_maps_the_file(checkpoint, folder):
    decoder = open_model(checkpoint("llama")).load_decoder(select_kernels(CPU, BF16))
    (path,) = entries(folder)
    assert decoder and str(path) in {each.path for each in psutil.Process().memory_maps()}
    assert cache.mapped_files[path.name] == path.stat().st_size


def test_another_quantization_release_or_checkpoint_is_not_mistaken(
    checkpoint, tmp_path, folder, monkeypatch
):
    directory = shutil.copytree(checkpoint("llama"), tmp_path / "model")
    edit_tensors(directory, dict)
    before, identity = logits(directory), open_model(directory).identity
    assert not torch.equal(logits(directory, "int8"), before)
    monkeypatch.setattr(cache, "code_digest", lambda: "the next release")
    logits(directory)
    assert len(entries(folder)) == 3

    def with_another_first_row(tensors):
        tensors["model.embed_tokens.weight"][0].neg_()
        return tensors

    earlier = (file := directory / "model.safetensors").stat()
    edit_tensors(directory, with_another_first_row)
    os.utime(file, ns=(earlier.st_atime_ns, earlier.st_mtime_ns))  # as an archive would
    assert file.stat().st_size == earlier.st_size
    assert open_model(directory).identity == identity  # it takes no sample there
    assert not torch.equal(logits(directory), before)


def flipped(content):
    middle = len(content) // 2
    return content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :]


@pytest.mark.parametrize("damage", [flipped, lambda content: content[:-100], lambda _: b""])
def test_a_damaged_file_is_made_again(damage, checkpoint, folder):
    expected = logits(checkpoint("llama"))
    (path,) = entries(folder)
    path.write_bytes(damaged := damage(path.read_bytes()))
    assert torch.equal(logits(checkpoint("llama")), expected)
    (path,) = entries(folder)
    assert path.read_bytes() != damaged


@pytest.mark.parametrize("fault", ["no folder", "no room", "fills up"])
def test_a_bad_disk_costs_only_the_cache(fault, checkpoint, folder, monkeypatch, caplog):
    if fault == "no folder":
        folder.parent.touch()
    elif fault == "no room":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    else:
        monkeypatch.setattr(cache, "_make_room", lambda *_: (folder / "partial").symlink_to(FULL))
    directory = checkpoint("llama")
    assert torch.equal(logits(directory), uncached(lambda: logits(directory)))
    assert "not cached" in caplog.text
    assert {path.name for path in folder.glob("*")} <= {"lock"}


def test_what_was_used_longest_ago_makes_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BYTES", 1 << 20)
    made = []

    def load(name):
        cache.cached_matrices(name, lambda: made.append(name) or [Weight.of(torch.ones(400, 256))])
        for path in entries(folder):  # the clock may be coarser than a load
            os.utime(path, (0, path.stat().st_mtime - 10))

    for name in "abacab":
        load(name)
        assert sum(path.stat().st_size for path in entries(folder)) <= 1 << 20
    assert made == list("abcb")
