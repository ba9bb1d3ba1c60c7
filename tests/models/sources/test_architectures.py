"""A GGUF file gives the logits that transformers gives for the checkpoint that it was made from."""

import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from dynamo_mm.cli.main import main
from dynamo_mm.models.download import fetch_model
from dynamo_mm.models.registry import open_model
from dynamo_mm.models.sources.gguf_tensors import GgufTensors
from tests.api.media.chat import ask
from tests.api.media.reference import expected
from tests.models.driver import Driver, assert_matches, edit_json
from tests.parallel.test_shards import logits_of
from tests.parallel.threads import on_every_rank
from tests.support.gguf_files import KEYS, write_gguf
from tests.support.local import local_deployment
from tests.support.lora import give_adapter, oracle_with, write_adapter
from tests.support.oracle import Oracle

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
# By family, the settings that no file holds, as llama.cpp assumes them.
ASSUMED = {
    **{family: {} for family in ("llama", "qwen2", "qwen3", "qwen3_5_text", "qwen3_5_moe_text")},
    **{family: {} for family in ("gemma4_text", "gemma4", "nemotron_h")},
    **{family: {} for family in ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "paddleocr_vl")},
    **{family: {"sliding_window": None} for family in ("mistral", "ministral3")},
    "qwen3_moe": {"norm_topk_prob": True},
    "gemma3_text": {"query_pre_attn_scalar": 32, "layer_types": ["sliding_attention"] * 3},
    "llama4_text": {"attention_chunk_size": 8192, "floor_scale": 8192},
}
KEYS_OF = {"llama4_text": "llama4", "nemotron_h": "nemotron_h_omni"}


@pytest.fixture
def pair(checkpoint, tmp_path):
    """The original's folder, and the one that stands for its GGUF file."""

    def make(family, kind="F32", config=(), **options):
        original = shutil.copytree(checkpoint(family), tmp_path / "original")
        edit_json(original / "config.json", lambda c: c | ASSUMED[family] | dict(config))
        path = tmp_path / "model.gguf"
        write_gguf(KEYS_OF.get(family, family), original, path, kind, **options)
        return original, fetch_model(str(path))

    return make


@pytest.mark.parametrize("family", ASSUMED)
def test_logits_are_the_originals(family, pair):
    original, folder = pair(family)
    assert_matches(Driver(folder), Oracle(original), QUESTION, chunks=(13,))


@pytest.mark.parametrize(
    "family",
    ["llama", "qwen3_moe", "qwen3_5_moe_text", "gemma4", "llama4_text", "nemotron_h"],
)
def test_verify_holds_packed_blocks_to_transformers(family, pair, tmp_path, capsys):
    _, folder = pair(family, "Q5_1")
    flags = ["--model", str(tmp_path / "model.gguf"), "--dtype", "float32", "--text-tokens", "40"]
    assert main(["verify", *flags]) == 0, capsys.readouterr()
    packed, wide = open_model(folder), open_model(tmp_path / "original")
    size = "decoder", torch.float32
    assert packed.weight_bytes(*size) < wide.weight_bytes(*size) / 2


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "qwen3_5_moe_text", "gemma4_text"])
@pytest.mark.parametrize("kind", ["F16", "Q4_0"])
def test_two_ranks_give_the_whole_models_logits(family, kind, pair):
    model = open_model(pair(family, kind)[1])
    for logits in on_every_rank(2, lambda ranks: logits_of(model.shard(ranks))):
        torch.testing.assert_close(logits, logits_of(model), atol=2e-3, rtol=0)


def test_llama_3s_rope_comes_from_its_tensor(pair):
    rope = {"rope_type": "llama3", "rope_theta": 1e4, "original_max_position_embeddings": 64}
    rope |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    divisors = np.float32([1, 1.2939758, 7.6673851, 8, 8, 8, 8, 8])  # as the converter wrote them
    original, folder = pair(
        "llama", config={"rope_parameters": rope}, tensors={"rope_freqs.weight": divisors}
    )
    assert_matches(Driver(folder), Oracle(original), QUESTION)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        (
            "gemma3_text",
            dict.fromkeys(("rope.scaling.type", "rope.scaling.factor", "rope.freq_base"))
            | {"attention.layer_norm_rms_epsilon": None, "context_length": 131072},
        ),
        (
            "ministral3",
            dict.fromkeys(("attention.temperature_scale", "rope.scaling.yarn_log_multiplier"))
            | {"rope.scaling_beta": 0.1},
        ),
        ("qwen3_5_text", {"attention.head_count_kv": [0, 0, 2, 0]}),
    ],
)
def test_the_spellings_of_ollamas_converter(family, keys, tiny_gguf):
    architecture = KEYS[family][0]
    pattern = {"gemma3.attention.sliding_window_pattern": [True, False, True]}
    plain = tiny_gguf(family, name="plain.gguf", keys=pattern)
    keys = {f"{architecture}.{key}": value for key, value in keys.items()} | pattern
    tensors = dict.fromkeys(("v.blk.0.attn_q.weight", "mtp.fc.weight"), np.ones(4, np.float32))
    for each in gguf.GGUFReader(plain).tensors:
        if each.name.endswith("ssm_dt.bias"):
            tensors |= {each.name: None, each.name.removesuffix(".bias"): each.data}
    theirs = open_model(fetch_model(str(tiny_gguf(family, keys=keys, tensors=tensors))))
    torch.testing.assert_close(logits_of(theirs), logits_of(open_model(fetch_model(str(plain)))))
    assert "no vision" in theirs.note


def test_gemma_3_gets_the_template_that_ollamas_file_lacks(tiny_gguf):
    keys = {"gemma3.rope.local.freq_base": 1e4, "tokenizer.chat_template": None}
    tokenizer = open_model(fetch_model(str(tiny_gguf("gemma3_text", keys=keys)))).load_tokenizer()
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) == (
        "<start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\nYes<end_of_turn>\n"
        "<start_of_turn>model\n"
    )


@pytest.mark.parametrize(("number", "method"), [(1, "mean"), (2, "cls"), (3, "lasttoken")])
def test_pooling_comes_from_the_file(number, method, tiny_gguf):
    keys = {"qwen3.pooling_type": number, "tokenizer.ggml.add_eos_token": True}
    model = open_model(fetch_model(str(tiny_gguf("qwen3", keys=keys))))
    assert (model.pooling.task, model.pooling.method) == ("embed", method)
    assert model.load_tokenizer().encode("the")[-1] == model.config.top["eos_token_id"]


def test_a_last_block_is_the_mtp_layer(checkpoint, tiny_gguf):
    plain = gguf.GGUFReader(tiny_gguf("qwen3_5_text", name="plain.gguf")).tensors
    extra = {t.name.replace("blk.2", "blk.4"): t.data for t in plain if "blk.2." in t.name}
    for number, name in enumerate(("enorm", "hnorm", "shared_head_norm")):
        extra[f"blk.4.nextn.{name}.weight"] = np.full(64, number + 1, np.float32)
    extra["blk.4.nextn.eh_proj.weight"] = np.ones((64, 128), np.float32)
    keys = {"qwen35.block_count": 5, "qwen35.nextn_predict_layers": 1}
    folder = fetch_model(str(tiny_gguf("qwen3_5_text", keys=keys, tensors=extra)))
    model, original = open_model(folder), open_model(checkpoint("qwen3_5_text"))
    torch.testing.assert_close(logits_of(model), logits_of(original), atol=1e-4, rtol=0)
    assert model.predictor().weight_bytes("decoder", torch.float32)
    for number, name in enumerate(("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")):
        GgufTensors(folder).read(f"mtp.{name}.weight", out := torch.empty(64))
        assert out.unique() == number


@pytest.mark.parametrize("family", ["llama", "nemotron_h", "qwen3_5_text"])
def test_rows_are_in_the_order_that_adapters_expect(family, pair):
    original, folder = pair(family)
    source = GgufTensors(folder)
    for name, tensor in load_file(original / "model.safetensors").items():
        source.read(name.removeprefix("model."), out := torch.empty_like(tensor))
        torch.testing.assert_close(out, tensor, atol=1e-6, rtol=0)


def test_an_adapter_and_a_gguf_draft_across_workers(pair, tiny_gguf, tmp_path, cheap_drafts):
    original, folder = pair("llama")
    adapter = write_adapter(original, tmp_path / "adapter")
    draft = tiny_gguf("llama", "Q8_0", "draft.gguf")
    engine = {"enable_lora": True, "draft_model": str(draft), "max_draft_tokens": 3}
    with local_deployment(folder, "split", engine=engine) as deployment:
        give_adapter(deployment, "tuned", adapter)
        for name, oracle in (("test", Oracle(original)), ("tuned", oracle_with(original, adapter))):
            assert ask(deployment, "Tell me.", model=name) == expected(oracle, "Tell me.")


def test_a_type_without_a_kernel_is_widened_and_never_rounded_again(tiny_gguf, tmp_path):
    values = np.random.default_rng(0).normal(size=(64, 256)).astype(np.float32)
    wide = {
        "blk.0.ssm_out.weight": (gguf.quantize(values, gguf.GGMLQuantizationType.TQ2_0), "TQ2_0")
    }
    model = open_model(fetch_model(str(tiny_gguf("qwen3_5_text", "Q8_0", tensors=wide))))
    assert "TQ2_0 widened to floats" in model.note and "Q8_0 widened" not in model.note
    assert torch.equal(logits_of(model, quantization="int4"), logits_of(model))


def test_quantization_rounds_only_floats(tiny_gguf):
    packed, floats = (
        open_model(fetch_model(str(tiny_gguf("llama", k, k)))) for k in ("Q8_0", "F16")
    )
    assert torch.equal(logits_of(packed, quantization="int4"), logits_of(packed))
    assert not torch.equal(logits_of(floats, quantization="int4"), logits_of(floats))
