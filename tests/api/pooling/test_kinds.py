"""A checkpoint is scored as it says, or refused."""

import shutil

import pytest
import sentence_transformers as st
import torch
from safetensors.torch import load_file, save_file

from dynamo_mm import Client
from dynamo_mm.errors import StartupError
from dynamo_mm.models.registry import open_model
from tests.api.pooling.test_models import TEXTS, close
from tests.models.driver import edit_json
from tests.support.local import local_deployment

SHARED = "config_sentence_transformers.json"


@pytest.fixture
def copy(pooling, checkpoint, tmp_path):
    def copy(name):
        source = checkpoint("qwen2_vl") if name == "generator" else pooling(name)
        return shutil.copytree(source, tmp_path / name)

    return copy


@pytest.mark.parametrize("similarity", ["dot", "euclidean", "manhattan"])
def test_an_embedder_scores_by_its_own_similarity(similarity, copy):
    edit_json(
        (folder := copy("roberta")) / SHARED, lambda c: c | {"similarity_fn_name": similarity}
    )
    oracle = st.SentenceTransformer(str(folder), device="cpu")
    expected = oracle.similarity(oracle.encode_query("Where?"), oracle.encode_document(TEXTS))
    with local_deployment(folder) as served, Client(served.url) as client:
        close(client.score("Where?", TEXTS), expected[0], 2e-3)


@pytest.mark.parametrize(
    ("kind", "cause"), [(st.MultiVectorEncoder, "late-interaction"), (st.SparseEncoder, "sparse")]
)
def test_sentence_transformers_other_encoders_are_refused(kind, cause, pooling, tmp_path):
    kind(str(pooling("bare_bert")), device="cpu").save(str(tmp_path), create_model_card=False)
    for _ in ("by its type", "by its modules"):
        with pytest.raises(StartupError, match=cause):
            open_model(tmp_path, settings_only=True)
        (tmp_path / SHARED).unlink(missing_ok=True)


def as_pylate(modules):
    return [modules[0], {"path": "2_Dense", "type": "pylate.models.Dense.Dense"}]


@pytest.mark.parametrize(
    ("name", "file", "change", "cause"),
    [
        ("bert", "modules.json", as_pylate, "ColBERT.*pylate"),
        ("qwen3", "modules.json", as_pylate, "ColBERT.*pylate"),
        ("bert", "modules.json", lambda m: [m[0], m[2]], "no Pooling"),
        ("bert", "modules.json", lambda m: [*m[:2], m[3], m[2]], "Normalize Dense"),
        ("bert", "modules.json", lambda m: [m[0] | {"type": "own.Transformer"}, m[1]], "own"),
        ("bert", "modules.json", lambda m: [m[0], m[1] | {"path": "gone"}], "gone.* is missing"),
        ("bert", SHARED, lambda c: c | {"model_type": "ColBERT"}, "ColBERT"),
        ("bert", SHARED, lambda c: c | {"similarity_fn_name": "MaxSim"}, "MaxSim"),
        ("bare_bert", "config.json", lambda c: c | {"architectures": ["HF_ColBERT"]}, "late-"),
        ("generator", "config.json", lambda c: c | {"architectures": ["ColQwen2"]}, "late-"),
    ],
)
def test_settings_that_would_be_ignored_are_refused(name, file, change, cause, copy):
    edit_json((folder := copy(name)) / file, change)
    with pytest.raises(StartupError, match=cause):
        open_model(folder, settings_only=True)


@pytest.mark.parametrize(
    ("name", "head", "cause"),
    [
        ("bare_bert", "linear", "ColBERT"),
        ("roberta", "linear", "ColBERT"),
        ("generator", "custom_text_proj", "ColPali"),
        ("bare_bert", "projector.0", "projector"),
        ("bare_bert", "cls.predictions.transform.dense", None),
        ("roberta", "projector.0", None),
        ("generator", "v_head.summary", None),
    ],
)
def test_a_head_is_refused_unless_it_is_left_from_training(name, head, cause, copy):
    weights = (folder := copy(name)) / "model.safetensors"
    save_file(load_file(weights) | {f"{head}.weight": torch.ones(16, 64)}, weights)
    if cause:
        with pytest.raises(StartupError, match=cause):
            open_model(folder)
    else:
        assert (open_model(folder).pooling is None) == (name == "generator")


def test_early_settings_are_named_after_the_family(copy):
    (folder := copy("roberta")).joinpath("sentence_bert_config.json").unlink()
    (folder / "sentence_roberta_config.json").write_text('{"max_seq_length": 7}')
    assert open_model(folder).pooling.max_tokens == 7
