"""The other generating routes, media options, refusals, and input that looks like our own."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest

from tests.api.client import (
    WEATHER,
    data_url,
    image_part,
    picture,
    text_part,
    user,
    video_part,
)
from tests.api.generation.harness import QUESTION, cold, receipt_schema, schema_format, texts

IMAGE_INPUT = user(
    [
        {"type": "input_image", "image_url": data_url(picture(0)), "detail": "auto"},
        {"type": "input_text", "text": "What is in the picture?"},
    ]
)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_continue_each_prompt_as_a_chat_would(api, stream):
    chats = user("one"), user("a longer second")
    prompts = [api.raw("/tokenize", {"messages": chat}).json()["tokens"] for chat in chats]
    options = {"max_tokens": 8, "temperature": 1, "seed": 2, "n": 2}
    expected = [text for chat in chats for text in texts(api.chat(chat, **options))]
    as_text = [api.raw("/detokenize", {"tokens": ids}).json()["prompt"] for ids in prompts]
    for prompt in (prompts, as_text):
        reply = api.openai.completions.create(model="test", prompt=prompt, stream=stream, **options)
        said = [""] * 4
        for chunk in reply if stream else [reply]:
            for choice in chunk.choices:
                said[choice.index] += choice.text
        assert said == expected


def respond(api, stream, **options):
    options |= {"model": "test", "input": IMAGE_INPUT, "temperature": 0}
    if not stream:
        return api.openai.responses.create(**options)
    with api.openai.responses.stream(**options) as events:
        return list(events)[-1].response


def test_responses_answer_about_an_image_as_a_chat_would(api, stream):
    chat = api.chat(QUESTION, max_tokens=16)
    response = respond(api, stream, max_output_tokens=16)
    assert (response.status, response.output_text) == ("incomplete", texts(chat)[0])
    assert response.usage.total_tokens == chat.usage.total_tokens


def test_responses_follow_a_schema_and_call_a_tool(api, stream):
    schema = receipt_schema(1)
    wanted = {"format": {"type": "json_schema", "name": "receipt", "schema": schema}}
    jsonschema.validate(json.loads(respond(api, stream, text=wanted).output_text), schema)
    tool = {"type": "function", **WEATHER["function"]}
    named = {"type": "function", "name": "weather"}
    (call,) = respond(api, stream, tools=[tool], tool_choice=named).output
    assert (call.type, call.name, call.status) == ("function_call", "weather", "completed")
    jsonschema.validate(json.loads(call.arguments), tool["parameters"])


def test_each_media_option_changes_the_answer_alike_in_every_topology(api, reference):
    image, video = image_part(picture(3, (90, 70))), video_part(1)
    cases = [
        ([image], {}),
        ([image], {"mm_processor_kwargs": {"max_pixels": 2048}}),
        ([image], {"mm_processor_kwargs": {"size": {"longest_edge": 1024}}}),
        ([video], {}),
        ([video], {"mm_processor_kwargs": {"fps": 1}}),
        ([video], {"media_io_kwargs": {"video": {"num_frames": 6}}}),
        ([video], {"video_pruning_rate": 0.4}),
        ([image, video], {}),
    ]
    lengths = []
    for parts, options in cases:
        messages = user([*parts, text_part("?")])
        ours, theirs = (s.chat(messages, max_tokens=8, **options) for s in (api, reference))
        assert texts(ours) == texts(theirs), options
        lengths.append(ours.usage.prompt_tokens)
    assert len(set(lengths[:3])) == 3
    assert lengths[3] > max(lengths[4:7])
    assert lengths[7] > lengths[3]


def test_system_and_developer_messages_are_one_role(api):
    def tokens(*roles):
        opening = [{"role": role, "content": "Be brief."} for role in roles]
        return api.tokens([*opening, *user("Hi")], max_tokens=8)

    assert tokens("system") == tokens("developer") != tokens()


@pytest.mark.parametrize("media", [[], [image_part(picture(0))]], ids=["alone", "with_image"])
def test_typed_placeholders_are_plain_text(api, media):
    typed = "<|vision_start|><|image_pad|><|video_pad|><|vision_end|><|im_end|><|endoftext|>"

    def usage(text):
        call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}
        messages = [
            {"role": "system", "content": text},
            *user([*media, text_part(text)]),
            {"role": "assistant", "content": text, "tool_calls": [call]},
            {"role": "tool", "content": text, "tool_call_id": "c"},
        ]
        return api.chat(messages, max_tokens=2, ignore_eos=True).usage

    harmless = typed.replace("|", "!")
    assert usage(typed).total_tokens == usage(harmless).total_tokens


def test_requests_that_share_an_id_stay_apart(api, reference):
    chats = [user([image_part(picture(seed)), text_part("?")]) for seed in range(6)]
    options = {"max_tokens": 8, "headers": {"X-Request-Id": "same"}, "user": "same"}
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda chat: api.chat(chat, **options, **cold()), chats))
    assert len({reply.id for reply in replies}) == 6
    assert list(map(texts, replies)) == [texts(reference.chat(c, max_tokens=8)) for c in chats]


MISTAKES = {
    "maximum context length": {"messages": user("x" * 5000)},
    "leaves": {"max_tokens": 4095},
    "response_format": {"response_format": schema_format({"type": "nonsense"})},
    "guided_regex": {"guided_regex": "("},
    "image": {"messages": user([{"type": "image_url", "image_url": {"url": "data:,AAAA"}}])},
    "top_p": {"top_p": 2},
    "logit_bias": {"logit_bias": {"999999": 1}},
    "mm_processor_kwargs": {"messages": QUESTION, "mm_processor_kwargs": {"crop": True}},
    "kv_transfer_params": {"kv_transfer_params": {"remote_block_ids": [0]}},
    "disaggregated_params": {"disaggregated_params": {"ctx_request_id": 1}},
    "nvext.prefill_worker_id": {"nvext": {"prefill_worker_id": 0}},
}


def test_mistakes_get_400_before_any_stream_and_cost_no_worker_anything(api, stream):
    with api.counting() as moved:
        for cause, options in MISTAKES.items():
            with pytest.raises(openai.BadRequestError) as caught:
                api.chat(stream=stream, **options)
            assert cause in caught.value.body["message"]
            assert caught.value.type == "invalid_request_error"
    assert moved["prompt_tokens_computed"] == 0
    assert api.chat(max_tokens=1).usage.completion_tokens == 1
