"""The logprobs of prompts, token ids, and limits on which tokens are written."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.api.client import picture, text_part
from tests.api.generation.harness import FAMILY, QUESTION, serving
from tests.parallel.threads import engines
from tests.router.test_faults import cut_off
from tests.support.asking import paused
from tests.support.oracle import Oracle

TEXT = "Über 東京 regnet es. " * 24  # more tokens than the head takes at once
SMALL_STEPS = {"max_num_tokens": 80, "tokens_per_block": 16}


def expected_logprobs(oracle, **inputs):
    with torch.inference_mode():
        return oracle.model(**inputs).logits[0, :-1].log_softmax(-1)


def echo(api, prompt, **options):
    body = {"prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": 1, "temperature": 0}
    return api.raw("/v1/completions", body | {"return_token_ids": True, **options}).json()


def assert_scores(choice, oracle):
    ids = choice["prompt_token_ids"]
    expected = expected_logprobs(oracle, input_ids=torch.tensor([ids]))
    first, *own = choice["logprobs"]["token_logprobs"][: len(ids)]
    assert first is None
    assert own == pytest.approx(expected[range(len(own)), ids[1:]].tolist(), abs=2e-4)
    best = [max(top.values()) for top in choice["logprobs"]["top_logprobs"][1 : len(ids)]]
    assert best == pytest.approx(expected.amax(1).tolist(), abs=2e-4)


@pytest.fixture(scope="module")
def oracle(checkpoint):
    return Oracle(checkpoint(FAMILY))


def test_an_echo_has_the_logprobs_of_transformers_even_when_it_is_cached(api, oracle):
    for _ in range(2):
        choices = echo(api, [TEXT, "a", "Hello"], n=2)["choices"]
        for choice in choices:
            assert_scores(choice, oracle)
            assert len(choice["logprobs"]["tokens"]) == len(choice["prompt_token_ids"]) + 1
    logprobs = choices[0]["logprobs"]
    pairs = zip(logprobs["tokens"][:-1], logprobs["text_offset"], strict=False)
    assert all(TEXT.startswith(token, at) for token, at in pairs if "bytes:" not in token)
    assert logprobs["text_offset"][-1] == len(TEXT)


def test_an_echo_can_stream_or_have_no_answer(api):
    (whole,) = echo(api, "Hello", max_tokens=3, ignore_eos=True)["choices"]
    options = {"echo": True, "logprobs": 2, "max_tokens": 3, "temperature": 0, "stream": True}
    chunks = list(
        api.openai.completions.create(
            model="", prompt="Hello", **options, extra_body={"ignore_eos": True}
        )
    )
    streamed = [value for chunk in chunks for value in chunk.choices[0].logprobs.token_logprobs]
    assert streamed == pytest.approx(whole["logprobs"]["token_logprobs"], abs=1e-4)
    alone = echo(api, "Hello", max_tokens=0)
    (choice,) = alone["choices"]
    assert (choice["text"], choice["token_ids"], alone["usage"]["completion_tokens"]) == (
        "Hello",
        [],
        0,
    )
    assert choice["logprobs"]["tokens"] == whole["logprobs"]["tokens"][:-3]


def test_a_chat_scores_the_text_around_its_picture(api, oracle, stream):
    options = {"prompt_logprobs": 1, "return_token_ids": True, "max_tokens": 4}
    answer = api.chat(QUESTION, stream=stream, **options)
    chunks = list(answer) if stream else [answer]
    written = [id_ for chunk in chunks for id_ in getattr(chunk.choices[0], "token_ids", ())]
    assert written == api.tokens(max_tokens=4)

    content = [{"type": "image", "image": picture(0)}, text_part("What is in the picture?")]
    inputs = oracle.inputs([{"role": "user", "content": content}])
    ids, expected = inputs["input_ids"][0].tolist(), expected_logprobs(oracle, **inputs)
    assert chunks[0].prompt_token_ids == ids
    for place, (token, entries) in enumerate(zip(ids, chunks[0].prompt_logprobs, strict=True)):
        if place == 0 or token == oracle.model.config.image_token_id:
            assert entries is None
            continue
        row, own = expected[place - 1], entries[str(token)]
        assert own["logprob"] == pytest.approx(float(row[token]), abs=2e-4)
        assert own["rank"] == pytest.approx(int((row > row[token]).sum()) + 1, abs=1)
        assert entries[str(int(row.argmax()))]["rank"] == 1


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5", "llama4"])
def test_every_kind_of_cache_scores_in_chunks(checkpoint, family):
    with serving(checkpoint(family), "split", engine=SMALL_STEPS) as api:
        replies = [echo(api, TEXT[:150]) for _ in range(2)]
    for reply in replies:
        assert_scores(reply["choices"][0], Oracle(checkpoint(family)))


def test_ranks_score_alike(checkpoint, oracle):
    with serving(checkpoint(FAMILY), "aggregated", load_engine=engines({"aggregated": 2})) as api:
        assert_scores(echo(api, TEXT)["choices"][0], oracle)


@pytest.mark.parametrize(
    ("topology", "role", "counter"),
    [
        ("aggregated", "aggregated", "steps"),
        ("split", "prefill", "steps"),
        ("split", "decode", "generated_tokens"),
    ],
)
def test_scores_are_whole_after_a_worker_dies(checkpoint, oracle, topology, role, counter):
    with (
        serving(checkpoint(FAMILY), topology, engine=SMALL_STEPS) as api,
        ThreadPoolExecutor() as pool,
    ):
        deployment = api.deployment
        worker = deployment.workers[f"{role}-0"]
        with paused(worker, lambda stats: getattr(stats, counter) >= 3) as reached:
            options = {"max_tokens": 9, "ignore_eos": True, "nvext": {"extra_fields": ["timing"]}}
            reply = pool.submit(echo, api, TEXT, n=2, **options)
            assert reached.wait(30)
            deployment.add_worker(role)
            cut_off(deployment, worker)
        worker.kill()
        assert reply.result()["nvext"]["timing"]["migrations"]
        for choice in reply.result()["choices"]:
            assert_scores(choice, oracle)


@pytest.mark.parametrize("temperature", [0, 1])
def test_only_allowed_tokens_are_written_and_no_bad_word(api, temperature):
    a, b, c = (api.raw("/tokenize", {"prompt": letter}).json()["tokens"][0] for letter in "abc")
    options = {"allowed_token_ids": [a, b, c], "max_tokens": 12, "temperature": temperature}
    assert set(api.text(QUESTION, **options)) <= set("abc")
    biased = {"logit_bias": {a: 100, b: 50}, **options}
    assert api.text(QUESTION, bad_words=["a"], **biased) == "b" * 12
    assert api.text(QUESTION, bad_words=["aaa"], **biased) == "aab" * 4


def test_a_bad_word_is_barred_in_tokens_that_the_tokenizer_would_not_choose(api):
    (_,), (i,), (n,) = (
        api.raw("/tokenize", {"prompt": text}).json()["tokens"] for text in ("in", "i", "n")
    )
    # The penalty makes the two letters take turns.
    options = {"logit_bias": {i: 100, n: 100}, "frequency_penalty": 2, "max_tokens": 24}
    assert "in" in api.text(QUESTION, **options)
    assert "in" not in api.text(QUESTION, bad_words=["in"], **options)


@pytest.mark.parametrize("more", [{}, {"min_tokens": 6}, {"ignore_eos": True}])
def test_an_answer_that_bad_words_leave_no_token_stops(api, more):
    options = {"allowed_token_ids": api.raw("/tokenize", {"prompt": "a"}).json()["tokens"], **more}
    (choice,) = api.chat(QUESTION, bad_words=["aaaa"], max_tokens=9, **options).choices
    assert (choice.message.content, choice.finish_reason) == ("aaa", "stop")
