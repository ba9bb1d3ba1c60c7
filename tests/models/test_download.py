import json
import re
import shutil
import socket
from contextlib import contextmanager, suppress

import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download
from huggingface_hub.errors import RemoteEntryNotFoundError
from safetensors.torch import load_file, save_file

from dynamo_mm.cli.main import main
from dynamo_mm.config.flags import read_keywords
from dynamo_mm.control.pinning import with_models_pinned
from dynamo_mm.errors import StartupError
from dynamo_mm.models.download import fetch_adapter, fetch_model, pin_model
from dynamo_mm.models.registry import FAMILIES, open_model
from tests.models.driver import edit_json, picture
from tests.models.hub import NAME, contents, running_hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running_hub() as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        yield hub


@pytest.fixture
def source(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("smolvlm"), tmp_path / "source")


def shard(folder):
    whole = folder / "model.safetensors"
    tensors = load_file(whole)
    places = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in places if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    whole.unlink()


def retrain(folder):
    weights = folder / "model.safetensors"
    save_file({name: tensor + 1 for name, tensor in load_file(weights).items()}, weights)


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"whisper"}))
def test_every_file_of_a_family_comes_without_a_listing(family, hub, checkpoint):
    hub.publish(checkpoint(family))
    assert contents(fetch_model(NAME)) == contents(checkpoint(family))
    assert not [name for name in hub.asked if name.startswith(("/api/models", f"/{NAME}"))]


@pytest.mark.parametrize("names_errors", [True, False])
def test_shards_come_by_their_index_and_then_need_no_network(names_errors, hub, source):
    hub.names_errors = names_errors
    shard(source)
    hub.publish(source)
    folder = fetch_model(NAME)
    assert contents(folder) == contents(source)
    hub.asked.clear()
    assert fetch_model(NAME) == fetch_model(*pin_model(NAME)) == folder
    assert fetch_model(str(folder)) == folder.resolve()
    assert not hub.asked


@pytest.mark.parametrize("fetch", [fetch_model, pin_model])
@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        (None, {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        (None, {"quantization_config": {"quant_method": "bitsandbytes"}}, "quantiz|bitsandbytes"),
        ("text_config", {"hidden_act": "relu"}, "hidden_act"),
        ("vision_config", {"hidden_act": "mish"}, "mish"),
    ],
)
def test_an_unsupported_model_is_refused_before_its_weights(
    fetch, part, change, cause, hub, source
):
    edit_json(source / "config.json", lambda c: c | ({part: c[part] | change} if part else change))
    hub.publish(source)
    with pytest.raises(StartupError, match=cause):
        fetch(NAME)
    assert not [name for name in hub.asked if "safetensors" in name]


def test_an_engine_that_reads_the_weights_itself_gets_any_format(hub, source):
    edit_json(source / "config.json", lambda c: c | {"quantization_config": {"quant_method": "x"}})
    hub.publish(source)
    assert contents(fetch_model(NAME, settings_only=True)) == contents(source)


@pytest.mark.parametrize("file", ["part-1.safetensors", "generation_config.json"])
def test_a_failed_download_is_not_taken_for_a_whole_one(file, hub, source):
    shard(source)
    hub.publish(source)
    hub.forbidden = {file}
    with pytest.raises(StartupError, match="could not be downloaded"):
        fetch_model(NAME)
    hub.forbidden = set()
    assert contents(fetch_model(NAME)) == contents(source)


@pytest.mark.parametrize("names_errors", [True, False])
def test_a_wrong_name_is_not_blamed_on_the_connection(names_errors, hub, source):
    hub.names_errors = names_errors
    hub.publish(source)
    hub.forbidden = {"config.json", "adapter_config.json"}
    for name in (NAME + "x", NAME):
        for fetch in (fetch_model, pin_model, lambda n: fetch_adapter(n, ["adapter_config.json"])):
            with pytest.raises(StartupError, match=r"Check the spelling.*HF_TOKEN") as caught:
                fetch(name)
            assert "connection" not in str(caught.value)


@pytest.fixture
def embedder(checkpoint, tmp_path):
    """Without its small files it is a generator, as Qwen3-Embedding is."""
    folder = shutil.copytree(checkpoint("qwen3"), tmp_path / "embedder")
    kinds = {"": "Transformer", "1": "Pooling", "2": "Dense", "3": "Normalize"}
    for file, content in {
        "modules.json": [
            {"path": path, "type": f"sentence_transformers.models.{kind}"}
            for path, kind in kinds.items()
        ],
        "config_sentence_transformers.json": {"prompts": {"query": "Find: "}},
        "sentence_bert_config.json": {
            "processing_kwargs": {"chat_template": {"chat_template": "pairs"}}
        },
        "1/config.json": {"pooling_mode": "cls"},
        "2/config.json": {"in_features": 64, "out_features": 8},
        "2/model.safetensors": "",
        "additional_chat_templates/pairs.jinja": "",
        "additional_chat_templates/tool_use.jinja": "",
    }.items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(json.dumps(content))
    return folder


@contextmanager
def cut_off(how):
    with pytest.MonkeyPatch.context() as patch, socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        patch.setattr(constants, "ENDPOINT", url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/{filename}")
        patch.setattr(constants, "HF_HUB_OFFLINE", how == "offline")
        yield


@pytest.mark.parametrize("how", ["offline", "unreachable"])
@pytest.mark.parametrize("model", ["embedder", "source"])
def test_any_file_that_the_cache_lacks_is_named_and_then_fetched(model, how, hub, request):
    hub.names_errors = how == "offline"
    hub.publish(published := request.getfixturevalue(model))
    folder, whole = fetch_model(NAME), contents(published)
    for file in whole.keys() - {"config.json"}:
        (folder / file).unlink()
        with cut_off(how), pytest.raises(StartupError, match=f"Without .*{file}"):
            fetch_model(NAME)
        assert contents(fetch_model(NAME)) == whole
    with cut_off(how):
        assert fetch_model(*pin_model(NAME)) == folder


def test_a_cache_that_transformers_filled_is_completed_at_its_own_commit(hub, embedder):
    hub.publish(embedder)
    whole = contents(embedder)
    for file in whole:
        if "/" not in file and not re.search("modules|sentence", file):
            hf_hub_download(NAME, file)
    with cut_off("offline"), pytest.raises(StartupError, match=r"Without modules\.json"):
        fetch_model(NAME)
    retrain(embedder)
    hub.publish(embedder)
    assert contents(fetch_model(NAME)) == whole


def test_a_commit_that_a_mirror_has_dropped_is_not_taken_to_lack_its_files(hub, embedder):
    hub.names_errors, first = False, hub.publish(embedder)
    for file in ("config.json", "model.safetensors"):
        hf_hub_download(NAME, file)
    hub.publish(embedder)
    del hub.commits[first]
    assert contents(fetch_model(NAME)) == contents(embedder)


# What release 0.1 asked for.
EARLIER_FILES = (
    "config.json added_tokens.json chat_template.jinja chat_template.json generation_config.json "
    "config_sentence_transformers.json hf_quant_config.json merges.txt modules.json vocab.txt "
    "normalizer.json preprocessor_config.json processor_config.json quant_config.json vocab.json "
    "quantize_config.json sentence_bert_config.json special_tokens_map.json tokenizer_config.json "
    "tekken.json tokenizer.json tokenizer.model video_preprocessor_config.json model.safetensors"
)


@pytest.mark.parametrize("filler", ["the first release", "hf download"])
def test_another_programs_whole_copy_starts_without_the_hub(filler, hub, source):
    hub.lists, commit = True, hub.publish(source)
    if filler == "hf download":
        snapshot_download(NAME, revision=commit)
    else:
        for file in EARLIER_FILES.split():
            with suppress(RemoteEntryNotFoundError):
                hf_hub_download(NAME, file)
    for how in ("offline", "unreachable"):
        with cut_off(how):
            assert contents(fetch_model(NAME, commit)) == contents(source)


def test_an_adapter_without_its_weights_names_them(hub, source):
    hub.publish(source)
    hf_hub_download(NAME, "config.json")
    with cut_off("offline"), pytest.raises(StartupError, match=r"model\.safetensors"):
        fetch_adapter(NAME, ["config.json", "model.safetensors"])


def test_a_template_for_tools_leaves_the_usual_one_as_it_is(source):
    usual = open_model(source).load_tokenizer().get_chat_template()
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tool_use.jinja").write_text("For tools")
    tokenizer = open_model(source).load_tokenizer()
    assert tokenizer.get_chat_template() == usual
    assert "For tools" in tokenizer.get_chat_template(tools=[])


def test_a_branch_that_moves_during_a_download_gives_one_commit(hub, source):
    first, wanted = hub.publish(source), contents(source)
    retrain(source)
    second = hub.publish(source, "next")
    hub.after_request = lambda name: name == "tokenizer.json" and hub.branches.update(main=second)
    assert contents(fetch_model(NAME)) == wanted
    assert contents(fetch_model(NAME, first)) == wanted
    assert contents(fetch_model(NAME, "next")) == contents(source)


def test_a_clusters_hosts_get_the_commit_that_the_revision_had_at_the_start(
    hub, source, tmp_path, monkeypatch
):
    hub.publish(source, "v1")
    wanted = contents(source)
    settings = {"model": NAME, "revision": "v1", "ray_address": "127.0.0.1:1"}
    config = with_models_pinned(read_keywords(settings))
    assert "model.safetensors" not in hub.asked
    retrain(source)
    hub.publish(source, "v1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "another host"))
    assert contents(fetch_model(config.model, config.revision)) == wanted


def test_encode_takes_a_revision(hub, source, tmp_path):
    hub.publish(source)
    retrain(source)
    hub.publish(source, "v2")
    photo, output = tmp_path / "photo.png", tmp_path / "photo.safetensors"
    picture(64, 64).save(photo)
    assert main(["encode", str(photo), "-o", str(output), "--model", NAME, "--revision", "v2"]) == 0
    assert open_model(source).identity.encode() in output.read_bytes()


def test_what_cannot_be_had_is_one_line(hub, source, tmp_path):
    (source / "model.safetensors").rename(source / "pytorch_model.bin")
    hub.publish(source)
    for arguments, message in {
        (
            NAME,
        ): "model 'some/model' has no weights in safetensors files; .* as in some/model:Q4_K_M",
        (NAME, "v9"): "model 'some/model' .* at revision 'v9': .*404.*",
        (str(tmp_path / "absent"),): ".* is not a folder",
        (str(source), "v1"): "--revision is for a model on the Hub, but .* is a folder",
    }.items():
        with pytest.raises(StartupError, match=rf"\A{message}\Z"):
            fetch_model(*arguments)
