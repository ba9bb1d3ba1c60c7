import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.engine.trtllm.conftest import answer, create, text

FAMILY = "qwen2_5_vl"  # even its text needs positions of our making


@pytest.fixture
def deployment(trtllm, topology):
    return trtllm(FAMILY, topology)


@pytest.fixture(scope="module")
def greedy_ids(oracle):
    messages = [{"role": "user", "content": "Hello"}]
    return oracle(FAMILY).generate(messages, 6, ignore_eos=True)[1]


def test_options_of_concurrent_requests_stay_their_own(deployment, ours, greedy_ids):
    cases = [
        {},
        {"max_tokens": 1},
        {"max_tokens": 40, "n": 2},
        {"max_tokens": 30, "presence_penalty": 2, "frequency_penalty": 1},
        {"max_tokens": 30, "extra": {"repetition_penalty": 1.8}},
        {"temperature": 1, "extra": {"top_k": 1}},
        {"temperature": 1, "top_p": 0.001},
        {"temperature": 1, "seed": -5, "extra": {"min_p": 1.0}},
        {"extra": {"stop_token_ids": [greedy_ids[0]]}},
        {"extra": {"stop_token_ids": [7, greedy_ids[3]], "include_stop_str_in_output": True}},
        {"extra": {"stop_token_ids": [greedy_ids[0]], "min_tokens": 3}},
        {"extra": {"stop_token_ids": [greedy_ids[4]], "min_tokens": 2}},
    ]
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda case: answer(deployment, **case), cases))
    assert answers == [answer(ours(FAMILY), **case) for case in cases]


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_text_models_answer_as_on_our_own_engine(family, trtllm, ours):
    assert answer(trtllm(family, "split")) == answer(ours(family))


def test_a_seed_repeats_its_answer(deployment):
    first, again, other = (answer(deployment, temperature=1, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_a_stream_adds_up_to_the_whole_answer(deployment):
    (whole,), prompt_tokens, _ = answer(deployment)
    *chunks, last = create(deployment, stream=True, stream_options={"include_usage": True})
    content = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert (content, chunks[-1].choices[0].finish_reason) == whole
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (prompt_tokens, 12)


def test_every_token_has_its_logprob(deployment, ours):
    got, wanted = (
        [entry.logprob for entry in create(on, logprobs=True).choices[0].logprobs.content]
        for on in (deployment, ours(FAMILY))
    )
    assert got == pytest.approx(wanted, abs=2e-3)


def test_a_schema_is_enforced(trtllm, topology):
    deployment = trtllm("llama", topology)
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    reply = create(deployment, response_format=wanted, max_tokens=200, extra={"ignore_eos": False})
    assert json.loads(reply.choices[0].message.content).keys() == {"ok"}
    assert reply.choices[0].finish_reason == "stop"


def assert_refused(deployment, name, *parts, **options):
    with pytest.raises(openai.BadRequestError, match=name):
        create(deployment, *parts, stream=True, **options)


def test_what_it_would_ignore_is_refused_by_name(deployment):
    structured = {"response_format": {"type": "json_object"}, "extra": {"ignore_eos": False}}
    assert_refused(deployment, "only for models of text", **structured)
    assert_refused(deployment, "logit_bias", logit_bias={"5": 10})
    for name, value in {"allowed_token_ids": [5], "bad_words": ["a"], "prompt_logprobs": 0}.items():
        assert_refused(deployment, name, extra={name: value})
    assert_refused(deployment, "top_logprobs unless sampler_type", logprobs=True, top_logprobs=2)


def test_other_settings_change_what_is_refused(serving, ours):
    settings = {"guided_decoding_backend": "xgrammar", "max_num_tokens": 64}
    with serving("llama", sampler_type="TorchSampler", **settings) as deployment:
        got, wanted = (
            create(on, logprobs=True, top_logprobs=3).choices[0].logprobs.content[-1].top_logprobs
            for on in (deployment, ours("llama"))
        )
        assert [entry.bytes for entry in got] == [entry.bytes for entry in wanted]
        assert_refused(deployment, "presence_penalty", presence_penalty=1)
        assert_refused(deployment, "frequency_penalty", frequency_penalty=1)
        assert_refused(deployment, "repetition_penalty", extra={"repetition_penalty": 1.1})
        assert_refused(deployment, "min_p", temperature=1, extra={"min_p": 0.1})
        assert_refused(deployment, "seed", temperature=1, seed=1)
        assert_refused(deployment, "max_num_tokens", text("long " * 50))
        constrained = {"response_format": {"type": "json_object"}, "extra": {"ignore_eos": False}}
        assert_refused(deployment, "guided_decoding_backend", **constrained)
        assert answer(deployment, temperature=1)[2] == 12
