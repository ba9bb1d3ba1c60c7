"""Every sampling option has its effect, in every topology."""

import json
import math
import shutil
from collections import Counter

import pytest
import torch

from tests.api.client import picture, text_part, user
from tests.api.generation.harness import FAMILY, QUESTION, cold, serving, texts

TEXT = user("the cat in the hat")
DRAWS = {"temperature": 1, "seed": 7, "ignore_eos": True, "max_tokens": 24}


def adjusted(logits, prompt, output, options):
    """OpenAI's and transformers' formulas."""
    logits = logits.clone()
    factor = options.get("repetition_penalty", 1)
    for token in {*prompt, *output}:
        logits[token] *= 1 / factor if logits[token] > 0 else factor
    for token, count in Counter(output).items():
        logits[token] -= options.get("presence_penalty", 0)
        logits[token] -= options.get("frequency_penalty", 0) * count
    for token, bias in options.get("logit_bias", {}).items():
        logits[int(token)] += bias
    return logits


def test_penalties_and_biases_follow_their_formulas(api, stream, oracle):
    model = oracle(FAMILY)
    prompt = model.inputs(TEXT).input_ids[0].tolist()
    common = {"max_tokens": 20, "ignore_eos": True, "stream": stream}
    plain = api.tokens(TEXT, **common)
    for options in (
        {"presence_penalty": -1.5},
        {"frequency_penalty": -1},
        {"repetition_penalty": 1.8},
        {"logit_bias": {str(plain[0]): -100, "70": 3}},
    ):
        output = api.tokens(TEXT, **common, **options)
        assert output != plain, options
        with torch.inference_mode():
            rows = model.model(torch.tensor([prompt + output])).logits[0, len(prompt) - 1 : -1]
        best = [adjusted(row, prompt, output[:i], options).argmax() for i, row in enumerate(rows)]
        assert output == best, options


def likelier(entry):
    return [math.exp(top.logprob) for top in entry.top_logprobs if top.logprob > entry.logprob]


FILTERS = [
    ({"top_k": 3}, lambda entry: len(likelier(entry)) < 3),
    ({"top_p": 0.3}, lambda entry: sum(likelier(entry)) < 0.3),
    ({"min_p": 0.4}, lambda entry: entry.logprob - entry.top_logprobs[0].logprob >= math.log(0.4)),
]


def test_filters_keep_only_the_likely_tokens(api, stream):
    def draw(**options):
        reply = api.answer(
            QUESTION, stream=stream, logprobs=True, top_logprobs=20, **DRAWS, **options
        )
        return reply.choices[0].logprobs.content

    free = draw()
    for options, allows in FILTERS:
        entries = draw(**options)
        assert all(map(allows, entries)), options
        assert any(map(likelier, entries)), "it must still sample"
        assert not all(map(allows, free)), options


def test_a_seed_gives_one_answer_in_every_topology(api, stream, reference):
    seeded = api.tokens(stream=stream, **DRAWS)
    assert seeded == reference.tokens(**DRAWS)
    assert seeded != api.tokens(stream=stream, **DRAWS | {"seed": 8})
    unseeded = DRAWS | {"seed": None}
    assert api.tokens(stream=stream, **unseeded) != api.tokens(stream=stream, **unseeded)


def test_first_tokens_are_drawn_as_the_temperature_says(reference, oracle):
    model = oracle(FAMILY)
    with torch.inference_mode():
        logits = model.model(**model.inputs(TEXT)).logits[0, -1]
    for temperature in (0.4, 2):
        reply = reference.chat(
            TEXT, n=128, max_tokens=1, temperature=temperature, seed=1, logprobs=True
        )
        drawn = logits[reference.ids(choice.logprobs.content[0] for choice in reply.choices)]
        weights = (logits / temperature).softmax(-1)
        mean = weights @ logits
        standard_error = (weights @ (logits - mean) ** 2 / 128).sqrt()
        assert abs(drawn.mean() - mean) < 4 * standard_error


def test_choices_share_one_prefill_and_one_transfer(api, stream, reference):
    options = DRAWS | {"max_tokens": 8}
    with api.counting() as one:
        single = api.answer(QUESTION, stream=stream, **options, **cold())
    with api.counting() as three:
        reply = api.answer(QUESTION, stream=stream, n=3, **options, **cold())
    assert [(c.index, c.finish_reason) for c in reply.choices] == [(i, "length") for i in range(3)]
    assert len(set(texts(reply))) == 3
    assert texts(reply)[0] == texts(single)[0]
    assert texts(reply) == texts(reference.chat(QUESTION, n=3, **options))
    assert reply.usage.prompt_tokens == single.usage.prompt_tokens
    assert reply.usage.prompt_tokens_details.cached_tokens == 0
    assert reply.usage.completion_tokens == 24
    for counter in ("tiles_encoded", "kv_bytes_received"):
        assert three[counter] == one[counter], counter
    # Decode reads embeddings beside its steps, and gives that up if the answer ends first.
    with api.counting() as long:
        api.answer(QUESTION, stream=stream, max_tokens=300, ignore_eos=True, **cold())
    assert three["embedding_bytes_received"] <= long["embedding_bytes_received"]
    assert (long["embedding_bytes_received"] > 0) == api.is_split
    assert (one["kv_bytes_received"] > 0) == api.is_split
    # A block that a choice will write to cannot be shared, so each computes its own last one.
    last_block = (reply.usage.prompt_tokens - 1) % api.deployment.engine.tokens_per_block + 1
    assert three["prompt_tokens_computed"] <= one["prompt_tokens_computed"] + 2 * last_block


def test_the_checkpoints_generation_config_gives_the_defaults(checkpoint, tmp_path, reference):
    folder = shutil.copytree(checkpoint(FAMILY), tmp_path / "model")
    file = folder / "generation_config.json"
    defaults = {"temperature": 0.7, "top_k": 4, "repetition_penalty": 1.3}
    file.write_text(json.dumps(json.loads(file.read_text()) | defaults | {"do_sample": True}))
    unset = DRAWS | {"temperature": None}
    with serving(folder, "aggregated") as api:
        assert api.tokens(**unset) == reference.tokens(**DRAWS | defaults)
        assert api.tokens(**unset) != reference.tokens(**unset)
        assert api.tokens(**DRAWS, top_k=-1, repetition_penalty=1) == reference.tokens(**DRAWS)


def test_logprobs_are_those_of_transformers(api, stream, oracle):
    parts = [{"type": "image", "image": picture(0)}, text_part("What is in the picture?")]
    prompt, expected, logprobs = oracle(FAMILY).generate(user(parts), 8, ignore_eos=True)
    reply = api.answer(
        QUESTION, stream=stream, max_tokens=8, ignore_eos=True, logprobs=True, top_logprobs=2
    )
    entries = reply.choices[0].logprobs.content
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), 8)
    assert api.ids(entries) == expected
    assert [entry.logprob for entry in entries] == pytest.approx(logprobs, abs=1e-3)
    for entry in entries:
        first, second = entry.top_logprobs
        assert (first.bytes, first.logprob) == (entry.bytes, entry.logprob)
        assert second.logprob < first.logprob
