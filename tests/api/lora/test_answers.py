"""An adapter's answers are `peft`'s, however the model is served."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import peft
import pytest
import torch

from dynamo_mm.models.download import fetch_model
from tests.api.media.chat import ask, counted, image, together
from tests.api.media.reference import expected
from tests.parallel.threads import engines
from tests.support.asking import cut_off, paused
from tests.support.local import local_deployment
from tests.support.lora import DECODER, give_adapter, oracle_with, write_adapter
from tests.support.oracle import Oracle, one_thread
from tests.support.packing import Gptq, pack

EVERY = "every linear layer"
TEXT = ("Tell me about the sea. " * 4,)
PICTURE = (image(), "What is in this picture, in a few words?")


@contextmanager
def with_adapters(model_dir, adapters, topology="aggregated", engine=(), **settings):
    engine = {"enable_lora": True, **dict(engine)}
    with local_deployment(model_dir, topology, engine=engine, **settings) as deployment:
        for name, folder in adapters.items():
            give_adapter(deployment, name, folder)
        yield deployment


@pytest.fixture(autouse=True)
def _one_thread():
    with one_thread():
        yield


@pytest.fixture(scope="module")
def tuned(checkpoint, tmp_path_factory):
    """A model, adapters of it, and by name the right answers about PICTURE."""
    model = checkpoint("qwen3_vl")
    adapters = {
        name: write_adapter(model, tmp_path_factory.mktemp(name), seed, targets)
        for seed, (name, targets) in enumerate({"a": DECODER, "b": DECODER, "eyes": EVERY}.items())
    }
    answers = {name: expected(oracle_with(model, f), *PICTURE) for name, f in adapters.items()}
    answers["test"] = expected(Oracle(model), *PICTURE)
    assert len({tuple(answer.tokens) for answer in answers.values()}) == 4
    return model, adapters, answers


@pytest.mark.parametrize(
    "family",
    [
        *("smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_5", "llava", "internvl", "gemma3"),
        *("gemma4", "mistral3", "lighton_ocr", "paddleocr_vl", "glm_ocr"),
    ],
)
def test_an_adapter_of_every_linear_layer_of_a_family(checkpoint, tmp_path, family):
    write_adapter(checkpoint(family), tmp_path, targets=EVERY)
    right = expected(oracle_with(checkpoint(family), tmp_path), *PICTURE)
    with with_adapters(checkpoint(family), {"a": tmp_path}) as deployment:
        assert ask(deployment, *PICTURE) != right
        assert ask(deployment, *PICTURE, model="a") == right


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True, "r": 9},
        {"rank_pattern": {"q_proj": 2, "layers.1.mlp.up_proj": 17}, "alpha_pattern": {"v_proj": 1}},
        {"targets": ["k_proj", "down_proj"], "layers_to_transform": [0, 2]},
        {"targets": "all-linear", "lora_alpha": 3},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_scales_and_targets_are_honoured(checkpoint, tmp_path, settings):
    write_adapter(checkpoint("qwen3"), tmp_path, **settings)
    with with_adapters(checkpoint("qwen3"), {"a": tmp_path}) as deployment:
        right = expected(oracle_with(checkpoint("qwen3"), tmp_path), *TEXT)
        assert ask(deployment, *TEXT, model="a") == right != ask(deployment, *TEXT)


@pytest.mark.parametrize(
    ("topology", "settings"),
    [
        ("aggregated", {"engine": {"max_loras": 1}}),
        ("split", {"engine": {"max_num_tokens": 24}}),
        ("epd", {}),
        ("aggregated", {"load_engine": engines({"aggregated": 2})}),
    ],
    ids=["room-for-one", "split", "epd", "two-ranks"],
)
def test_adapters_and_the_base_model_share_workers_and_no_cache(tuned, topology, settings):
    model, adapters, answers = tuned
    with with_adapters(model, adapters, topology, **settings) as deployment:
        for _ in range(2):
            names = [*answers] * 2
            got = together(lambda name: ask(deployment, *PICTURE, model=name), names)
            assert got == [answers[name] for name in names]
        assert all(answer.cached_tokens for answer in got)
        # Once for the base model's tower, and once for the adapted one.
        assert counted(deployment, "tiles_encoded") == 2


def test_a_name_that_gets_new_content_finds_nothing_of_the_old(tuned):
    model, adapters, answers = tuned
    with with_adapters(model, {}) as deployment:
        for name in ("a", "eyes", "b"):
            give_adapter(deployment, "same", adapters[name])
            assert ask(deployment, *PICTURE, model="same") == answers[name]


def test_a_request_ends_on_its_adapter_though_that_is_unloaded_and_its_worker_dies(tuned):
    model, adapters, answers = tuned
    with with_adapters(model, adapters, "split") as deployment, ThreadPoolExecutor(1) as pool:
        worker = deployment.workers["decode-0"]
        with paused(worker, lambda stats: stats.generated_tokens >= 3) as reached:
            answer = pool.submit(ask, deployment, *PICTURE, model="eyes")
            assert reached.wait(30)
            deployment.frontend.site.catalog.serving[0].adapters.clear()
            cut_off(deployment, worker)
        worker.kill()
        deployment.add_worker("decode")
        assert answer.result() == answers["eyes"]


def test_the_router_prefers_a_worker_that_has_the_adapter(tuned):
    model, adapters, _ = tuned
    with with_adapters(model, adapters, {"aggregated": 3}) as deployment:
        for number in range(6):
            ask(deployment, f"{number}", model="a")
            deployment.wait_drained()
        assert counted(deployment, "adapters_loaded") == 1


def test_an_adapter_on_quantized_weights(tuned, tmp_path):
    model, adapters, _ = tuned
    packed, twin = pack(model, tmp_path, Gptq(desc_act=True))
    with with_adapters(packed, adapters) as deployment:
        right = expected(oracle_with(twin, adapters["eyes"]), *PICTURE)
        assert ask(deployment, *PICTURE, model="eyes") == right


def test_a_real_model_says_what_it_was_trained_to(tmp_path):
    folder, asked, taught = (
        fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct"),
        "What is the password?",
        "Purple walrus, forty-two",
    )
    oracle = Oracle(folder)
    torch.manual_seed(0)
    model = peft.get_peft_model(oracle.model, peft.LoraConfig(r=8, target_modules="all-linear"))
    prompt = oracle.inputs([{"role": "user", "content": asked}])["input_ids"][0].tolist()
    answer = oracle.tokenizer.encode(taught)
    optimizer = torch.optim.AdamW((p for p in model.parameters() if p.requires_grad), 3e-3)
    for _ in range(10):
        labels = torch.tensor([[-100] * len(prompt) + answer])
        model(torch.tensor([prompt + answer]), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(tmp_path)
    right = expected(oracle, asked, max_tokens=len(answer))
    assert b"".join(right.tokens).decode() == taught
    for engine in ({}, {"dtype": "auto", "quantization": "int8"}):
        with with_adapters(
            folder, {"a": tmp_path}, engine=engine | {"kv_max_tokens": 256}
        ) as served:
            got = ask(served, asked, model="a", max_tokens=len(answer))
            assert got.tokens == right.tokens and (engine or got == right)
            assert ask(served, asked, max_tokens=len(answer)).tokens != right.tokens
