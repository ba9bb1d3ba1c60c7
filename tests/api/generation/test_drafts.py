"""Drafts change no token and no logprob, on real engines."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
import transformers as tf

from dynamo_mm.engine.scheduler import Scheduler
from dynamo_mm.errors import StartupError
from tests.api.client import user
from tests.api.generation.harness import (
    FAMILY,
    QUESTION,
    TRACE,
    cold,
    receipt_schema,
    schema_format,
    serving,
)
from tests.support.asking import cut_off, paused
from tests.support.local import TOPOLOGIES

pytestmark = pytest.mark.usefixtures("cheap_drafts")

# Only the C++ kernels give the same bits in any batch.
DRAFTING = {"dtype": "bfloat16", "token_gap_target_ms": 0}
PLAIN = {"dtype": "bfloat16", "drafts": False}
# A prediction is text, and a random model's bytes seldom are.
LETTERS = {"guided_regex": "[A-Z0-9]{80}", "max_tokens": 80}
SAMPLED = {"temperature": 0.9, "top_p": 0.9, "seed": 3}
OPTIONS = [
    LETTERS,
    LETTERS | SAMPLED,
    LETTERS | SAMPLED | {"n": 3, "top_logprobs": 3},
    LETTERS | {"frequency_penalty": 0.4, "presence_penalty": 0.3, "repetition_penalty": 1.3},
    SAMPLED | {"response_format": schema_format(receipt_schema(3)), "max_tokens": 400},
]


def ask(api, options, messages=QUESTION):
    return api.chat(messages, logprobs=True, nvext=TRACE, **cold(), **options)


def said(reply):
    return [(c.message.content, c.finish_reason, c.logprobs.content) for c in reply.choices]


def prediction_of(reply):
    text = reply.choices[0].message.content
    return {"prediction": {"type": "content", "content": f"{text[:30]}??{text[31:55]}{text[58:]}"}}


def check_predictions(plain, drafting, cases, messages=QUESTION):
    rejected = 0
    for options in cases:
        expected = ask(plain, options, messages)
        reply = ask(drafting, options | prediction_of(expected), messages)
        assert said(reply) == said(expected)
        assert not expected.nvext["timing"]["drafted_tokens"]
        counts = reply.usage.completion_tokens_details
        assert counts.accepted_prediction_tokens > 10
        timing = reply.nvext["timing"]
        rejected += timing["drafted_tokens"] - timing["accepted_tokens"]
    assert rejected


@pytest.fixture(scope="module")
def plain(checkpoint):
    with serving(checkpoint(FAMILY), "aggregated", engine=PLAIN) as api:
        yield api


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_a_prediction_changes_nothing_in_any_topology(checkpoint, plain, topology):
    text = ask(plain, LETTERS).choices[0].message.content
    with serving(checkpoint(FAMILY), topology, engine=DRAFTING) as api:
        check_predictions(plain, api, [*OPTIONS, LETTERS | {"stop": text[66:72]}])


@pytest.mark.parametrize(
    "family", ["mistral", "gemma3", "qwen3_5_text", "nemotron_h_omni", "qwen3_moe"]
)
def test_windows_states_and_experts_roll_back(checkpoint, family):
    asked, small_steps = user("Spell something. " * 9), {"max_num_tokens": 37}
    with (
        serving(checkpoint(family), "aggregated", engine=PLAIN) as plain,
        serving(checkpoint(family), "split", engine=DRAFTING | small_steps) as api,
    ):
        check_predictions(plain, api, OPTIONS[:2], asked)
        first, again = (api.chat(asked, logprobs=True, **LETTERS) for _ in range(2))
        assert again.usage.prompt_tokens_details.cached_tokens and said(again) == said(first)


def test_a_grammar_drafts_what_it_forces(checkpoint, plain):
    with serving(checkpoint(FAMILY), "aggregated", engine=DRAFTING) as api:
        reply = ask(api, OPTIONS[-1])
        assert said(reply) == said(ask(plain, OPTIONS[-1]))
        accepted = reply.nvext["timing"]["accepted_tokens"]
        assert accepted > reply.usage.completion_tokens / 3
        api.wait_until_idle()
        assert api.metric("dynamo_worker_accepted_tokens_total") == accepted


def test_drafts_go_on_after_a_workers_death(checkpoint, plain):
    expected = ask(plain, OPTIONS[1])
    with serving(checkpoint(FAMILY), "split", engine=DRAFTING) as api:
        worker = api.deployment.workers["decode-0"]
        with ThreadPoolExecutor(1) as pool:
            with paused(worker, lambda stats: stats.accepted_tokens > 5) as reached:
                reply = pool.submit(ask, api, OPTIONS[1] | prediction_of(expected))
                assert reached.wait(30)
                cut_off(api.deployment, worker)
            worker.kill()
            spare = api.deployment.add_worker("decode")
            reply = reply.result()
        assert said(reply) == said(expected)
        assert reply.nvext["timing"]["migrations"] == 1 and spare.engine.stats().accepted_tokens


def test_a_bad_word_is_barred_among_drafts_and_across_a_move(checkpoint, plain):
    a, b = plain.raw("/tokenize", {"prompt": "a b"}).json()["tokens"][::2]
    options = {"logit_bias": {a: 100, b: 50}, "bad_words": ["a" * 40], "max_tokens": 100}
    options["prediction"] = {"type": "content", "content": "a" * 100}
    with serving(checkpoint(FAMILY), "split", engine=DRAFTING) as api, ThreadPoolExecutor() as pool:
        worker = api.deployment.workers["decode-0"]
        with paused(worker, lambda stats: stats.accepted_tokens > 2) as reached:
            reply = pool.submit(ask, api, options)
            assert reached.wait(30)
            cut_off(api.deployment, worker)
        assert worker.engine.stats().generated_tokens < 39
        worker.kill()
        api.deployment.add_worker("decode")
        reply = reply.result()
    assert reply.choices[0].message.content == (("a" * 39 + "b") * 3)[:100]
    assert reply.nvext["timing"]["migrations"] == 1


@pytest.mark.parametrize("topology", ["aggregated", "split"])
def test_a_model_drafts_for_another(checkpoint, topology):
    asked = user("Tell me more.")
    cases = [{"max_tokens": 60, "ignore_eos": True} | more for more in ({}, SAMPLED)]
    with serving(checkpoint("llama"), "aggregated", engine=PLAIN) as plain:
        expected = [said(ask(plain, options, asked)) for options in cases]
    accepted = {}
    for drafter in ("llama", "qwen2"):
        engine = DRAFTING | PLAIN | {"draft_model": str(checkpoint(drafter))}
        with serving(checkpoint("llama"), topology, engine=engine) as api:
            replies = [ask(api, options, asked) for options in cases]
        assert list(map(said, replies)) == expected
        timings = [reply.nvext["timing"] for reply in replies]
        accepted[drafter] = sum(t["accepted_tokens"] for t in timings)
    assert accepted["llama"] > 40 > accepted["qwen2"]


def test_a_model_that_cannot_draft_is_refused_by_name(checkpoint):
    for name, cause in [(checkpoint("qwen3_5_text"), "plain attention"), ("mtp", "MTP layer")]:
        with (
            pytest.raises(StartupError, match=cause),
            serving(checkpoint("llama"), "aggregated", engine={"draft_model": str(name)}),
        ):
            pass


def with_own_layer(source, folder):
    """`transformers` does not run the MTP layer, so the oracle is made of its parts."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    model = tf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    inner, width = model.model, model.config.hidden_size
    layer, norms = inner.layers[2], [each.input_layernorm for each in inner.layers]
    join = torch.randn(width, 2 * width, generator=torch.Generator().manual_seed(0)) / width**0.5
    names = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    added = {f"mtp.layers.0.{name}": value for name, value in layer.state_dict().items()}
    added |= {f"mtp.{name}.weight": norm.weight for name, norm in zip(names, norms, strict=False)}
    file = folder / "model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes()) | added | {"mtp.fc.weight": join}
    safetensors.torch.save_file({k: v.detach().clone() for k, v in tensors.items()}, file)

    @torch.inference_mode()
    def guess(ids, first):
        """From the states of `ids[first:-1]`, each with the token behind it."""
        states = inner(torch.tensor([ids[:-1]])).last_hidden_state[:, first:]
        tokens = inner.embed_tokens(torch.tensor([ids[first + 1 :]]))
        hidden = torch.cat([norms[0](tokens), norms[1](states)], -1) @ join.T
        rotary = inner.rotary_emb(hidden, torch.arange(first, len(ids) - 1).expand(3, 1, -1))
        hidden = layer(hidden, position_embeddings=rotary)
        return model.lm_head(norms[2](hidden))[0, -1].argmax().item()

    return guess


def test_a_checkpoints_own_layer_drafts(checkpoint, tmp_path, monkeypatch):
    guess = with_own_layer(checkpoint("qwen3_5_text"), tmp_path)
    options, drafts = {"max_tokens": 40, "ignore_eos": True, "return_token_ids": True}, {}
    with_draft = Scheduler.with_draft

    def noting(scheduler, chunk, tokens):
        drafts[chunk.end] = tokens[0]
        return with_draft(scheduler, chunk, tokens)

    monkeypatch.setattr(Scheduler, "with_draft", noting)
    replies = []
    for engine in (PLAIN, DRAFTING | PLAIN | {"draft_model": "mtp"}):
        with serving(tmp_path, "aggregated", engine=engine | {"dtype": "float32"}) as api:
            replies.append(ask(api, options, user("Tell me more.")))
    assert replies[0].choices[0].token_ids == replies[1].choices[0].token_ids
    prompt = replies[0].prompt_token_ids
    ids = prompt + replies[0].choices[0].token_ids
    assert len(drafts) > 3
    assert drafts == {end: guess(ids[:end], len(prompt) - 1) for end in drafts}
