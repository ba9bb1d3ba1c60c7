"""Packed weights in every family, across ranks and workers, and in the memory plan."""

import re
import shutil
import subprocess
import sys
from collections import defaultdict
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import transformers as tf

from dynamo_mm.config.engine import EngineConfig
from dynamo_mm.engine.cache import memory
from dynamo_mm.engine.loading import Needs, load
from dynamo_mm.errors import StartupError
from dynamo_mm.kernels import Kernels
from dynamo_mm.models.download import fetch_model
from dynamo_mm.models.loading import weights
from dynamo_mm.models.registry import open_model
from tests.api.media.chat import ask, image, sound
from tests.api.media.reference import expected
from tests.api.speech.test_whisper import MODEL, STORY, WORDS, likeness, transcribe
from tests.models.driver import Driver, assert_matches, image_part, user
from tests.models.test_formats import edit_tensors
from tests.parallel.test_shards import logits_of
from tests.parallel.threads import CPU, on_every_rank
from tests.support.local import local_deployment
from tests.support.nemotron_oracle import ORACLES
from tests.support.oracle import Oracle
from tests.support.packing import LINEARS, Awq, Compressed, Fp8, Gptq, pack
from tests.support.sounds import RATE
from tests.support.tiny_models import IMAGE_FAMILIES

SHUFFLED = Gptq(desc_act=True)
W4A16 = Compressed("pack-quantized", {"num_bits": 4, "strategy": "group", "group_size": 16})


@pytest.fixture(scope="module")
def twins(checkpoint, tmp_path_factory):
    return cache(lambda family, s: pack(checkpoint(family), tmp_path_factory.mktemp("twins"), s))


class Recorder(Kernels):
    def __init__(self):
        super().__init__(CPU, torch.float32, "")
        self.weights = []

    def _linear(self, weight, *rest):
        self.weights.append(weight)
        return super()._linear(weight, *rest)


@pytest.mark.parametrize("family", IMAGE_FAMILIES)
def test_a_family_with_its_tower_and_head_packed(family, twins):
    packed, twin = twins(family, SHUFFLED)
    driver, messages = Driver(packed), [user(image_part(40, 30), "What is it?")]
    if family == "NemotronH_Nano_VL_V2":  # transformers cannot open its layout
        prompt = driver.prompt(messages)
        torch.testing.assert_close(
            driver.logits(prompt), Driver(twin).logits(prompt), atol=2e-4, rtol=0
        )
    else:
        assert_matches(driver, ORACLES.get(family, Oracle)(twin), messages, chunks=(10**6,))


@pytest.mark.parametrize(
    ("family", "topology", "media"), [("smolvlm", "split", image), ("qwen2_audio", "epd", sound)]
)
def test_split_workers_serve_a_packed_model(family, topology, media, twins):
    packed, twin = twins(family, Awq())
    with local_deployment(packed, topology) as served:
        assert ask(served, media(), "What is it?") == expected(Oracle(twin), media(), "What is it?")
        assert served.stats()["decode"]["prompt_tokens_received"]


def test_whisper_with_a_packed_head_of_its_own(tmp_path):
    source = shutil.copytree(fetch_model(MODEL), tmp_path / "source")
    table = "model.decoder.embed_tokens.weight"
    edit_tensors(source, lambda stored: stored | {"proj_out.weight": stored[table].clone()})
    packed, twin = pack(source, tmp_path, Compressed("int-quantized", {"strategy": "channel"}))
    open_model(packed).load_decoder(kernels := Recorder())
    assert {weight.format for weight in kernels.weights} == {"int8"}
    answers = []
    for folder in (packed, twin):
        with local_deployment(folder, engine={"kv_max_tokens": 4096}) as served:
            options = {"language": "en", "response_format": "verbose_json"}
            answer = transcribe(served, STORY[:RATE], **options)
            answers.append((answer.text, answer.segments[0].avg_logprob))
    assert answers[0] == (answers[1][0], pytest.approx(answers[1][1], abs=1e-3))
    assert likeness(answers[0][0], WORDS[: len(answers[0][0])]) > 0.6


@pytest.mark.parametrize(
    "scheme", [SHUFFLED, Gptq(8, 40), Awq(), W4A16, Fp8()], ids=lambda s: type(s).__name__
)
@pytest.mark.parametrize("family", ["qwen2", "llama4"])
def test_two_ranks_divide_packed_layers(family, scheme, twins):
    model, twin = map(open_model, twins(family, scheme))
    for logits in on_every_rank(2, lambda ranks: logits_of(model.shard(ranks))):
        torch.testing.assert_close(logits, logits_of(twin), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "inputs_first"), [("qwen3_moe", False), ("qwen3_moe", True), ("llama4", True)]
)
def test_fp8_experts_can_be_stacked(family, inputs_first, twins, tmp_path):
    def stacked(stored):
        stacks = defaultdict(lambda: defaultdict(list))
        for name in sorted(stored):  # so a gate comes before its up
            if found := re.fullmatch(r"(.+\.experts)\.(\d+)\.(\w+)\.weight(\w*)", name):
                part = "down_proj" if found[3] == "down_proj" else "gate_up_proj"
                stacks[f"{found[1]}.{part}{found[4]}"][int(found[2])].append(stored.pop(name))
        assert any(name.endswith("gate_up_proj_scale_inv") for name in stacks)
        for name, experts in stacks.items():
            stack = torch.stack([torch.cat(experts[number]) for number in sorted(experts)])
            stored[name] = stack.mT.contiguous() if inputs_first else stack
        return stored

    packed, twin = twins(family, Fp8((8, 8)))
    edit_tensors(folder := shutil.copytree(packed, tmp_path / "stacked"), stacked)
    model, expected = open_model(folder), logits_of(open_model(twin))
    for logits in (logits_of(model), *on_every_rank(2, lambda r: logits_of(model.shard(r)))):
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "scheme", [Gptq(group=8, desc_act=True), Awq(8)], ids=lambda s: type(s).__name__
)
def test_three_ranks_cut_inside_groups_and_bytes(scheme, tmp_path):
    sizes = {"vocab_size": 101, "hidden_size": 48, "intermediate_size": 50, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 3}
    torch.manual_seed(0)
    whole = tf.LlamaForCausalLM(tf.LlamaConfig(**sizes, **heads, mlp_bias=True))
    for parameter in whole.parameters():
        parameter.data.normal_(std=0.3)
    whole.save_pretrained(tmp_path / "whole")
    model, twin = map(open_model, pack(tmp_path / "whole", tmp_path, scheme))
    for logits in on_every_rank(3, lambda ranks: logits_of(model.shard(ranks))):
        torch.testing.assert_close(logits, logits_of(twin), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "scheme", [SHUFFLED, Gptq(sym=True), W4A16], ids=lambda s: type(s).__name__
)
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_plan_counts_the_bytes_that_a_rank_holds(scheme, ranks, twins):
    model = open_model(twins("qwen2", scheme)[0])
    if ranks > 1:
        model = model.shard(SimpleNamespace(rank=1, size=ranks, sum=None))
    model.load_decoder(kernels := Recorder())
    parts = [p for w in kernels.weights for p in (w.data, w.scales, w.zeros, w.order)]
    held = sum(part.untyped_storage().nbytes() for part in parts if part is not None)
    table = model.shape.vocab_size // ranks * 64 * 4
    rest = model.weight_bytes("decoder", torch.float32) - held - table
    assert {weight.format for weight in kernels.weights} == {"int4"}
    assert 0 < rest < 6000  # norms, biases and the columns that a rank picks


@pytest.mark.parametrize(("family", "floats"), [("llama4", 3), ("qwen2_audio", 2)])
def test_rounding_reaches_all_but_routers_and_convolutions(family, floats, checkpoint):
    model, kernels = open_model(checkpoint(family)), Recorder()
    model.load_decoder(kernels, "int8")
    model.load_tower(kernels, "int8")
    assert sum(weight.format == "float" for weight in kernels.weights) == floats


def test_only_a_large_table_of_tokens_is_rounded(checkpoint, monkeypatch):
    model = open_model(checkpoint("qwen2"))
    small, expected = model.weight_bytes("decoder", torch.float32, "int8"), logits_of(model)
    monkeypatch.setattr(weights, "_SMALL_TABLE", 0)
    saved = small - open_model(checkpoint("qwen2")).weight_bytes("decoder", torch.float32, "int8")
    assert saved == model.shape.vocab_size * (64 * 4 - 64 - 4 - 1)
    assert (logits_of(model, torch.float32, "int8") - expected).norm() < 0.05 * expected.norm()


def test_rounding_a_packed_checkpoint_changes_only_its_floats(checkpoint, tmp_path):
    packed, _ = pack(checkpoint("qwen2"), tmp_path, {"lm_head": None, LINEARS: Fp8()})
    open_model(packed).load_decoder(kernels := Recorder(), "int8")
    assert [weight.format for weight in kernels.weights] == ["int8"] + ["fp8"] * 12


def test_a_model_that_fits_only_in_integers_is_served(checkpoint, twins):
    model, packed = open_model(checkpoint("qwen2")), open_model(twins("qwen2", W4A16)[0])
    needs = Needs(
        host_bytes=memory.WORKING_BYTES + model.weight_bytes("decoder", torch.float32) - 1
    )
    with pytest.raises(StartupError, match="too little memory"):
        load(model, EngineConfig(dtype="float32"), needs, CPU)
    assert len(load(model, EngineConfig(dtype="float32", quantization="int8"), needs, CPU).pools[0])
    assert len(load(packed, EngineConfig(dtype="float32"), needs, CPU).pools[0])


def test_a_dry_run_imports_no_compiler(twins):
    script = """
import pathlib, sys, types, torch
from dynamo_mm.models.registry import open_model
for name in sys.argv[1:]:
    model = open_model(pathlib.Path(name))
    shard = model.shard(types.SimpleNamespace(rank=1, size=2, sum=None))
    for part in ("decoder", "tower"):
        shard.weight_bytes(part, torch.bfloat16, "int8")
    assert not {"transformers", "torch._dynamo"} & set(sys.modules), name
"""
    cases = [("llama4", s) for s in (SHUFFLED, Awq(), W4A16, Fp8())] + [("internvl", SHUFFLED)]
    folders = [twins(*case)[0] for case in cases] + [twins("llama4", SHUFFLED)[1]]
    subprocess.run([sys.executable, "-c", script, *folders], check=True)
