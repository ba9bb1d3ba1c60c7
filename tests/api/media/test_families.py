"""Every family gives transformers' tokens and logprobs, however a request is computed."""

from functools import cache, partial
from typing import NamedTuple

import pytest

from tests.api.media.chat import Answer, ask, clip, counted, image, sound, together
from tests.api.media.reference import expected, expected_after_pruning
from tests.support.local import TOPOLOGIES, local_deployment
from tests.support.tiny_models import AUDIO_FAMILIES, FAMILIES, IMAGE_FAMILIES, VIDEO_FAMILIES
from tests.support.tiny_others import SERVED_IMAGES

TOKENS = 40
BLOCK = 16
CHUNK = 27
FALLBACKS = ("gemma2", "vipllava", "glm4v")
# All their layers have windows, which their prompts outgrow.
WINDOWED = ("mistral", "ministral3", "pixtral")
SEEING = (*IMAGE_FAMILIES, *SERVED_IMAGES)


class Case(NamedTuple):
    parts: tuple
    answer: Answer
    rate: float = 0.0


@pytest.fixture(scope="module")
def cases(oracle):
    @cache
    def build(family):
        chats = [("Name the capital of France, and the river that runs through it.",)]
        if family in SEEING:
            chats.append(("Compare", image(90, 50, 1), "with", image(31, 70, 2)))
        if family in VIDEO_FAMILIES:
            # SmolVLM's processor keeps the pixels of only one kind of media.
            chats.append((clip(),) if family == "smolvlm" else (image(40, 70), "then", clip()))
        if family in AUDIO_FAMILIES:
            chats.append(("Compare", sound(1.3, 1), "with", sound(0.51, 2)))
        found = [Case(chat, expected(oracle(family), *chat, max_tokens=TOKENS)) for chat in chats]
        if family in VIDEO_FAMILIES:
            chat = (clip(), "and", image()) if "qwen" in family else ("What moves?", clip())
            answer = expected_after_pruning(oracle(family), *chat, rate=0.6, max_tokens=TOKENS)
            found.append(Case(chat, answer, 0.6))
        return found

    return build


def check(deployment, case, salt, *, stream=False):
    fields = {"max_tokens": TOKENS, "cache_salt": salt, "video_pruning_rate": case.rate}
    answer = ask(deployment, *case.parts, stream=stream, **fields)
    assert answer == case.answer
    return answer


def preempt(deployment, case):
    """Whether requests overlap depends on timing, so this goes on until one was preempted."""
    before = counted(deployment, "preemptions")
    for attempt in range(20):
        together(partial(check, deployment, case, stream=True), [f"{attempt}{n}" for n in "abc"])
        if counted(deployment, "preemptions") > before:
            return
    pytest.fail("no request was preempted")


@pytest.mark.parametrize("topology", TOPOLOGIES)
@pytest.mark.parametrize("family", dict.fromkeys(FAMILIES + AUDIO_FAMILIES + FALLBACKS))
def test_chunked_cached_and_preempted_answers_are_transformers(family, topology, checkpoint, cases):
    longest = max(cases(family), key=lambda case: case.answer.prompt_tokens)
    # Two copies of the longest prompt fit, but not with their answers.
    blocks = 2 * (longest.answer.prompt_tokens // BLOCK + 1) + 1
    engine = {"max_num_tokens": CHUNK, "tokens_per_block": BLOCK, "kv_max_tokens": blocks * BLOCK}
    with local_deployment(checkpoint(family), topology, engine=engine) as deployment:
        for number, case in enumerate(cases(family)):
            assert case.answer.prompt_tokens > CHUNK
            assert check(deployment, case, f"case {number}").cached_tokens == 0
            cached = check(deployment, case, f"case {number}").cached_tokens
            assert case.answer.prompt_tokens - BLOCK <= cached <= case.answer.prompt_tokens
        if family in WINDOWED:
            together(partial(check, deployment, longest, stream=True), "abc")
            assert counted(deployment, "preemptions") == 0
        else:
            preempt(deployment, longest)
        if topology != "aggregated":
            assert counted(deployment, "prompt_tokens_received", "decode") > 0
        if family in SEEING + AUDIO_FAMILIES:
            encoder = {"aggregated": "aggregated", "split": "prefill", "epd": "encode"}[topology]
            everywhere = counted(deployment, "tiles_encoded")
            assert counted(deployment, "tiles_encoded", encoder) == everywhere > 0
