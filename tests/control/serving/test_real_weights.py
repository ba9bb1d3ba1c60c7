"""The default model in float32 gives transformers' greedy answer, however it is served."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest

from dynamo_mm.config.deployment import DEFAULT_MODEL
from dynamo_mm.models.download import fetch_model
from dynamo_mm.models.families.smolvlm import SmolVlmTower
from tests.support.asking import ask, paused
from tests.support.local import local_deployment
from tests.support.media import data_url, image_bytes, picture
from tests.support.oracle import Oracle
from tests.support.waiting import wait_until

TOKENS = 20
# A wide picture is then two tiles and an overview.
TILED = {"size": {"longest_edge": 1024}}
ONE_TILE = {"do_image_splitting": False, "size": {"longest_edge": 512}}
KV_BYTES_PER_TOKEN = 30 * 2 * 3 * 64 * 4


def said(text):
    return {"type": "text", "text": text}


def shown(image):
    return {"type": "image", "image": image}


def turn(role, *content):
    return {"role": role, "content": list(content)}


FIRST, SECOND = picture(512, 512, seed=1), picture(512, 512, seed=2)
CHATS = [
    ([turn("user", said("Write a short story about a lighthouse keeper and a whale."))], {}),
    ([turn("user", shown(picture(900, 400)), said("Describe the colours."))], TILED),
    (
        [
            turn("user", said("Here is one:"), shown(FIRST), said("Remember it.")),
            turn("assistant", said("I will.")),
            turn("user", said("And another:"), shown(SECOND), said("How do they differ?")),
        ],
        ONE_TILE,
    ),
]


def as_sent(part):
    if part["type"] == "text":
        return part
    return {"type": "image_url", "image_url": {"url": data_url(image_bytes(part["image"]))}}


@pytest.fixture(scope="module")
def check():
    """Asks one of the chats, and compares the answer with transformers'."""
    oracle = Oracle(fetch_model(DEFAULT_MODEL))
    expected = [oracle.generate(m, TOKENS, ignore_eos=True, **options) for m, options in CHATS]
    tokenizer = oracle.tokenizer
    del oracle

    def check(client, number, **settings):
        messages, options = CHATS[number]
        sent = [turn(m["role"], *map(as_sent, m["content"])) for m in messages]
        answer = ask(client, sent, TOKENS, extra_body={"mm_processor_kwargs": options}, **settings)
        prompt_ids, token_ids, logprobs = expected[number]
        assert answer.usage.prompt_tokens == len(prompt_ids)
        assert b"".join(map(bytes, answer.tokens)).decode() == tokenizer.decode(token_ids)
        assert answer.logprobs == pytest.approx(logprobs, abs=2e-3)
        return answer

    return check


def test_split_on_ray_the_prompt_crosses_nixl_and_is_not_computed_again(default_server, check):
    asking = partial(check, default_server.client, model=DEFAULT_MODEL, salt="split")
    default_server.wait_drained()
    (before,) = default_server.workers("decode")
    answers = [asking(number) for number in range(len(CHATS))]
    default_server.wait_drained()
    (after,) = default_server.workers("decode")

    def rise(figure):
        return after[figure] - before[figure]

    assert after["transport"] == "nixl"
    assert rise("prompt_tokens_computed") == 0
    received = sum(answer.usage.prompt_tokens for answer in answers)
    assert rise("prompt_tokens_received") == received
    assert rise("kv_bytes_received") >= received * KV_BYTES_PER_TOKEN
    assert rise("embedding_bytes_received") > 0
    assert rise("tiles_encoded") == rise("failed_reads") == 0
    assert not any(answer.usage.prompt_tokens_details.cached_tokens for answer in answers)
    assert asking(1).usage.prompt_tokens_details.cached_tokens >= 192


@pytest.fixture(scope="module")
def each_tile_encoded_once():
    """The tower takes most of these tests' time, and none of their settings reaches it."""
    encode, known = SmolVlmTower._encode, {}

    def remembering(tower, tiles):
        if (key := b"".join(tile.tobytes() for tile in tiles)) not in known:
            known[key] = yield from encode(tower, tiles)
        return known[key]

    with mock.patch.object(SmolVlmTower, "_encode", remembering):
        yield


@pytest.mark.usefixtures("each_tile_encoded_once")
@pytest.mark.parametrize(
    ("topology", "role", "chunk"),
    [("aggregated", "aggregated", 100), ("aggregated", "aggregated", 23), ("split", "decode", 45)],
)
def test_chunked_batched_preempted_and_cached(check, topology, role, chunk):
    # The prompts fit together, and their answers then do not.
    engine = {"max_num_tokens": chunk, "tokens_per_block": 8, "kv_max_tokens": 440}
    with (
        local_deployment(fetch_model(DEFAULT_MODEL), topology, engine=engine, threads=2) as served,
        ThreadPoolExecutor(len(CHATS)) as pool,
    ):
        for number in (1, 2):
            check(served.client, number)
        worker = served.workers[f"{role}-0"]
        with paused(worker):
            together = pool.map(partial(check, served.client), range(len(CHATS)))
            wait_until(lambda: len(served.router._requests) == len(CHATS))
            if topology == "split":
                wait_until(lambda: served.stats()["prefill"]["leases"] == len(CHATS))
        answers = list(together)
        assert answers[1].usage.prompt_tokens_details.cached_tokens > 0
        assert served.stats()[role]["preemptions"] > 0
