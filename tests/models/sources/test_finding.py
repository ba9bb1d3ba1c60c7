"""From a model's name to its GGUF files, and from those to a folder."""

import hashlib
import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dynamo_mm.config.deployment import DeploymentConfig, RoleConfig
from dynamo_mm.config.trtllm import TrtllmConfig
from dynamo_mm.control.pinning import with_models_pinned
from dynamo_mm.errors import StartupError
from dynamo_mm.models.download import fetch_model, pin_model
from dynamo_mm.models.registry import open_model
from dynamo_mm.models.sources import contents, ollama
from dynamo_mm.models.sources.folder import files_of_weights, read_manifest
from dynamo_mm.models.sources.hub import list_models
from tests.models.hub import NAME
from tests.models.test_download import hub  # noqa: F401
from tests.support.gguf_files import write_file

HELLO = [{"role": "user", "content": "Hi"}]


def opened(name, *more):
    return open_model(fetch_model(str(name), *more))


def refusal(name, *more):
    with pytest.raises(StartupError) as caught:
        opened(name, *more)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def file_names(folder):
    return [path.rpartition("/")[2] for path in read_manifest(folder)["files"]]


def test_a_second_start_parses_nothing_and_a_damaged_folder_is_remade(tiny_gguf, monkeypatch):
    path, calls, translate = str(tiny_gguf()), [], contents.translate
    monkeypatch.setattr(contents, "translate", lambda model: calls.append(1) or translate(model))
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(fetch_model, [path] * 4))
    assert fetch_model(path) == folder and len(calls) == 1
    whole = {file: file.read_bytes() for file in folder.iterdir()}
    for file, content in whole.items():
        file.write_bytes(content.replace(b"1", b"2") + b" ")
        assert fetch_model(path) == folder and file.read_bytes() == content
        file.unlink()
        assert fetch_model(path) == folder and file.read_bytes() == content


def test_a_replaced_file_is_another_model_and_a_copy_is_the_same(tiny_gguf, tmp_path):
    first = opened(path := tiny_gguf())
    identity = first.identity
    assert opened(shutil.copy(path, tmp_path / "copy")).identity == identity
    tiny_gguf(tensors={"output_norm.weight": np.ones(64, np.float32)})
    assert opened(path).identity != identity
    assert "has changed since" in refusal(first.directory)


def test_a_file_of_the_same_size_and_date_is_not_mistaken(tiny_gguf):
    def with_template(text):
        path = tiny_gguf(keys={"tokenizer.chat_template": text})
        os.utime(path, (1, 1))  # as in Nix's store, or an image
        return opened(path)

    assert with_template("one").load_tokenizer().chat_template.endswith("one")
    model = with_template("two")
    assert model.load_tokenizer().chat_template.endswith("two")
    files_of_weights(model.directory)[0].chmod(0o400)
    assert open_model(model.directory).identity == model.identity


def test_split_files(tiny_gguf, tmp_path):
    whole = opened(tiny_gguf())
    tiny_gguf(name="split/m.gguf", split_max_tensors=12)
    parts = sorted((tmp_path / "split").iterdir())
    assert len(parts) == 3
    assert opened(parts[0]).identity == opened(parts[2]).identity == whole.identity
    assert "keep all parts" in refusal(shutil.copy(parts[0], tmp_path / "renamed.gguf"))
    parts[1].unlink()
    assert f"{parts[1]} is not a file" in refusal(parts[0])


def test_a_file_cut_anywhere_is_named_as_cut(tiny_gguf):
    path = tiny_gguf(kind="Q8_0")
    whole = path.read_bytes()
    for length in (4, 20, *random.Random(0).sample(range(7000), 25), 50_000, len(whole) - 40):
        path.write_bytes(whole[: max(length, 4)])
        assert "is cut short" in refusal(path)


def test_a_damaged_header_is_served_or_refused_in_one_line(tiny_gguf, tmp_path):
    whole, generator = tiny_gguf().read_bytes(), random.Random(0)
    refused = 0
    for number in range(40):
        damaged = bytearray(whole)
        damaged[generator.randrange(700 if number % 2 else 7000)] = generator.randrange(256)
        (path := tmp_path / f"{number}.gguf").write_bytes(damaged)
        try:
            opened(path)
        except StartupError as error:
            refused += "\n" not in str(error)
    assert 10 < refused < 40


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"keys": {"llama.block_count": None}}, "lacks the key llama.block_count"),
        ({"keys": {"llama.block_count": "three"}}, "is malformed"),
        ({"keys": {"llama.feed_forward_length": 64}}, "but its keys need (64, 64)"),
        ({"keys": {"llama.expert_count": 8}}, "Mixtral"),
        ({"keys": {"llama.rope.scaling.type": "longrope"}}, "rope.scaling.type is 'longrope'"),
        ({"keys": {"tokenizer.ggml.pre": "viking"}}, "tokenizer.ggml.pre is 'viking'"),
        ({"keys": {"tokenizer.ggml.model": "rwkv"}}, "tokenizer is 'rwkv'"),
        ({"keys": {"general.type": "adapter"}}, "is an adapter"),
        ({"tensors": {"blk.1.attn_v.weight": None}}, "no tensor for layers.1.self_attn.v_proj"),
        ({"tensors": {"blk.0.attn_v.scale": np.float32([2])}}, "the tensor blk.0.attn_v.scale"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(tiny_gguf, changes, cause):
    assert cause in refusal(tiny_gguf(**changes))


def test_other_files_are_refused_by_name(tiny_gguf, checkpoint, tmp_path):
    assert "architecture 'rwkv7'" in refusal(write_file(tmp_path / "a.gguf", "rwkv7", {}, {}))
    assert "give it as --mmproj" in refusal(write_file(tmp_path / "b.gguf", "clip", {}, {}))
    assert "is not a GGUF file" in refusal(checkpoint("llama") / "config.json")
    assert "absent.gguf is not a file" in refusal("models/absent.gguf")
    assert "--revision is for" in refusal(tiny_gguf(), "main")
    assert "--mmproj is for" in refusal(checkpoint("llama"), None, "mmproj.gguf")
    roles = {"aggregated": RoleConfig(1, TrtllmConfig())}
    with pytest.raises(StartupError, match="trtllm does not read GGUF"):
        with_models_pinned(DeploymentConfig(str(tiny_gguf()), roles=roles))


def test_an_mmproj_that_does_not_fit_is_skipped_unless_it_was_named(tiny_gguf, tmp_path):
    path, keys = tiny_gguf(), {"clip.projector_type": "unheard-of"}
    stranger = write_file(tmp_path / "mmproj-other.gguf", "clip", keys, {})
    assert "no vision, since" in opened(path).note and not opened(path).modalities
    assert "no vision" not in opened(path, None, "none").note
    assert "unheard-of" in refusal(path, None, str(stranger))
    assert "is not an mmproj file" in refusal(path, None, str(path))


@pytest.fixture
def repo(hub, tiny_gguf, tmp_path):  # noqa: F811
    for tag in ("BF16", "F16", "Q4_K_M", "UD-Q4_K_XL"):
        tiny_gguf(name=f"repo/m-{tag}.gguf")
    tiny_gguf(name="repo/Q8_0/m-Q8_0.gguf", split_max_tensors=20)
    for tag in ("BF16", "F16", "F32"):
        write_file(tmp_path / f"repo/mmproj-{tag}.gguf", "clip", {}, {})
    hub.lists = True
    hub.publish(tmp_path / "repo")
    return hub


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("f16", ["m-F16.gguf"]),
        ("latest", ["m-Q4_K_M.gguf"]),
        ("Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("m-BF16.gguf", ["m-BF16.gguf"]),
        ("Q8_0", [f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)]),
    ],
)
def test_a_tag_downloads_its_files_and_then_needs_no_network(repo, tag, files):
    folder = fetch_model(f"{NAME}:{tag}")
    assert {name for name in repo.asked if name.endswith("gguf")} == {*files, "mmproj-F16.gguf"}
    assert "mmproj-F16.gguf" in open_model(folder).note
    repo.asked.clear()
    ((listed, _, _),) = list_models()
    assert fetch_model(f"hf.co/{NAME}:{tag}") == fetch_model(*pin_model(listed)) == folder
    assert not repo.asked


def test_a_pin_holds_when_the_branch_moves(repo, tiny_gguf, tmp_path):
    pinned = pin_model(f"{NAME}:F16")
    assert not list_models()
    identity = opened(tmp_path / "repo/m-F16.gguf").identity
    tiny_gguf(kind="F16", name="repo/m-F16.gguf")
    repo.publish(tmp_path / "repo")
    assert opened(*pinned).identity == identity != opened(f"{NAME}:F16").identity


def test_the_hubs_failures(repo):
    assert "it has " in (text := refusal(f"{NAME}:Q5_K_M")) and "UD-Q4_K_XL" in text
    repo.forbidden.add("Q8_0/m-Q8_0-00002-of-00002.gguf")
    assert "could not be downloaded" in refusal(f"{NAME}:Q8_0")
    assert not list_models()
    repo.forbidden.clear()
    assert len(file_names(fetch_model(f"{NAME}:Q8_0"))) == 2
    repo.lists = False
    assert "could not be downloaded" in refusal(f"{NAME}:F16")
    assert file_names(fetch_model(f"{NAME}:m-F16.gguf")) == ["m-F16.gguf"]


@pytest.fixture
def pulled(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(home := tmp_path / "ollama"))
    (home / "blobs").mkdir(parents=True)

    def add(place, **layers):
        listed = []
        for kind, content in layers.items():
            digest = hashlib.sha256(content).hexdigest()
            (home / "blobs" / f"sha256-{digest}").write_bytes(content)
            kind = f"application/vnd.ollama.image.{kind}"
            listed.append({"mediaType": kind, "digest": f"sha256:{digest}"})
        (home / "manifests" / place).parent.mkdir(parents=True, exist_ok=True)
        (home / "manifests" / place).write_text(json.dumps({"layers": listed}))

    return add


def test_ollamas_models(pulled, tiny_gguf):
    model = tiny_gguf(keys={"general.sampling.temp": 0.6, "general.sampling.top_k": 20})
    system, weights = "Say {{ 1 + 1 }} 'é' \"🙂\"\n{% raw %}", model.read_bytes()
    params = b'{"temperature": 0.1, "repeat_penalty": 1.2, "num_ctx": 9}'
    pulled("registry.ollama.ai/library/tiny/latest", model=weights)
    pulled("registry.ollama.ai/me/own/1b", model=weights, params=params, system=system.encode())
    pulled("hf.co/some/model/Q8_0", model=weights, adapter=b"?")
    pulled("registry.ollama.ai/library/big/cloud")
    names = {each.name for each in ollama.list_models()}
    assert names == {"tiny:latest", "me/own:1b", "hf.co/some/model:Q8_0"}
    assert opened("ollama:Tiny").generation_defaults == {"temperature": 0.6, "top_k": 20}
    own = opened("ollama:me/own:1b")
    assert own.generation_defaults == {"temperature": 0.1, "top_k": 20, "repetition_penalty": 1.2}
    render = own.load_tokenizer().apply_chat_template
    assert system in render(HELLO, tokenize=False)
    assert system not in render([{"role": "system", "content": "No."}, *HELLO], tokenize=False)
    assert "has an adapter" in refusal("ollama:hf.co/some/model:Q8_0")
    assert "no GGUF file on this machine" in refusal("ollama:big:cloud")
    assert "no model 'tiny:7b'" in (text := refusal("ollama:tiny:7b")) and "tiny:latest" in text
