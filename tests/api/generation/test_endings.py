"""Where an answer ends, and what it reports, above all when that is at the hand-off."""

import pytest

from tests.api.client import text_part, user, video_part
from tests.api.generation.harness import FAMILY, QUESTION, TRACE, cold, serving
from tests.support.local import TOPOLOGIES


def outcome(api, stream, **options):
    reply = api.answer(QUESTION, stream=stream, **options)
    choice = reply.choices[0]
    return choice.message.content, choice.finish_reason, reply.usage.completion_tokens


def test_an_answer_can_end_at_its_first_token(api, stream):
    end = api.deployment.model.load_tokenizer().eos_token_id
    letter = api.raw("/tokenize", {"prompt": "a"}).json()["tokens"][0]
    only_a, only_end = ({"logit_bias": {token: 100}, **cold()} for token in (letter, end))
    for name in ("max_tokens", "max_completion_tokens"):
        assert outcome(api, stream, **only_a, **{name: 1}) == ("a", "length", 1)
        assert outcome(api, stream, **only_a, **{name: 2}) == ("aa", "length", 2)
    assert outcome(api, stream, **only_end) == ("", "stop", 1)
    assert outcome(api, stream, **only_a, stop="a") == ("", "stop", 1)
    assert outcome(api, stream, **only_a, stop_token_ids=[letter]) == ("", "stop", 1)


def test_min_tokens_and_ignore_eos_put_the_end_off(api, stream):
    only_end = {
        "logit_bias": {api.deployment.model.load_tokenizer().eos_token_id: 100},
        "max_tokens": 6,
    }
    assert outcome(api, stream, **only_end, min_tokens=3)[1:] == ("stop", 4)
    assert outcome(api, stream, **only_end, ignore_eos=True) == ("", "length", 6)
    shown = outcome(api, stream, **only_end, ignore_eos=True, skip_special_tokens=False)
    assert shown[0] == "<|im_end|>" * 6


def test_stop_strings_cut_an_answer_at_every_offset(api, stream):
    known = "é東京🌧ab"
    for start in range(len(known) - 1):
        stops = [known[start : start + 2], known[-1]]
        for ordered in (stops, stops[::-1])[: 1 + start % 2]:
            text, reason, _ = outcome(api, stream, guided_choice=[known], stop=ordered)
            assert (text, reason) == (known[:start], "stop")
    assert outcome(api, stream, guided_choice=[known], stop="京🌧x")[0] == known


@pytest.mark.parametrize("topology", TOPOLOGIES)
def test_without_a_limit_an_answer_runs_to_the_end_of_the_context(checkpoint, topology):
    with serving(checkpoint(FAMILY), topology, engine={"max_seq_len": 160}) as api:
        for stream in (False, True):
            reply = api.answer(QUESTION, stream=stream, ignore_eos=True)
            assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 160)


def test_only_true_cache_hits_count_as_cached(api, stream):
    salt = cold()

    def usage(**options):
        return api.answer(QUESTION, stream=stream, max_tokens=2, **options).usage

    first, again, other = usage(**salt), usage(**salt), usage(**cold())
    assert first.prompt_tokens_details.cached_tokens == 0
    assert 0 < again.prompt_tokens_details.cached_tokens < again.prompt_tokens
    assert other.prompt_tokens_details.cached_tokens == 0


def test_usage_comes_in_one_last_chunk_and_only_when_asked(api):
    for messages in (user("Hi"), QUESTION, user([video_part(0), text_part("?")])):
        whole = api.chat(messages, max_tokens=3, **cold())
        asked = {"stream_options": {"include_usage": True}, **cold()}
        *chunks, last = api.chat(messages, stream=True, max_tokens=3, **asked)
        assert (last.choices, last.usage) == ([], whole.usage)
        unasked = list(api.chat(messages, stream=True, max_tokens=3))
        assert all(chunk.choices and chunk.usage is None for chunk in [*chunks, *unasked])


def test_nvext_tells_the_route_and_stages_that_add_up(api, stream):
    reply = api.chat(QUESTION, stream=stream, max_tokens=3, nvext=TRACE, **cold())
    nvext = (list(reply)[-1] if stream else reply).nvext
    first_role = next(iter(api.deployment.counts))
    assert nvext["worker_id"] == {
        "encode_worker_ids": [f"{first_role}-0"],
        "prefill_worker_id": "prefill-0" if api.is_split else "aggregated-0",
        "decode_worker_id": "decode-0" if api.is_split else "aggregated-0",
    }
    timing = nvext["timing"]
    stages = ["fetch", "tokenize", "queue", "encode", "prefill", "transfer"]
    assert min(timing.values()) >= 0
    assert all(timing[f"{stage}_ms"] > 0 for stage in ("fetch", "encode", "prefill"))
    assert (timing["transfer_ms"] > 0) == api.is_split
    assert sum(timing[f"{stage}_ms"] for stage in stages) == pytest.approx(
        timing["ttft_ms"], abs=0.01
    )
