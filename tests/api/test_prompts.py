"""Prompts are transformers' own, and users' text stays text."""

import numpy as np
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers

from dynamo_mm.models.registry import open_model
from dynamo_mm.serving.prompt.encoder import TextEncoder
from tests.api.client import WEATHER, image_part, picture, text_part, user, video_part
from tests.support.oracle import Oracle
from tests.support.tiny_models import FAMILIES, IMAGE_FAMILIES

CALL = {"id": "c1", "type": "function", "function": {"name": "weather", "arguments": '{"a": 1}'}}


def chat_with(first, second):
    return [
        {"role": "system", "content": "Be brief. 1 < 2 <"},
        {"role": "user", "content": [text_part("Compare "), first, text_part("with é東"), second]},
        {"role": "assistant", "content": "They differ.\n\n"},
        {"role": "user", "content": [second, text_part("And this?")]},
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_token_ids_equal_the_processors(scripted_for, oracle, family):
    server, oracle = scripted_for(family), oracle(family)
    plain = [*user(" the <b>first</b> "), {"role": "assistant", "content": "a"}, *user("")]
    assert server.prompt_for(plain).token_ids.tolist() == oracle.inputs(plain).input_ids[0].tolist()
    if family in IMAGE_FAMILIES:
        images = picture(1), picture(2, (30, 70))
        expected = oracle.inputs(chat_with(*({"type": "image", "image": i} for i in images)))
        prompt = server.prompt_for(chat_with(*map(image_part, images)))
        assert prompt.token_ids.tolist() == expected.input_ids[0].tolist()
        assert len(prompt.items) == 3
        assert prompt.items[1].identifier == prompt.items[2].identifier


def test_a_template_that_moves_images_and_reads_one_part_is_followed(scripted_for, checkpoint):
    server, images = scripted_for("images_first"), (picture(1), picture(2, (30, 70)))
    listed = chat_with(*({"type": "image", "image": i} for i in images))
    for message in listed[::2]:
        message["content"] = [text_part(message["content"])]
    expected = Oracle(checkpoint("images_first")).inputs(listed).input_ids[0].tolist()
    assert server.prompt_for(chat_with(*map(image_part, images))).token_ids.tolist() == expected
    two_parts = {"role": "assistant", "content": [text_part("one"), text_part("two")]}
    assert "A: one\ntwo" in server.prompt_text([*user("?"), two_parts, *user("?")])


@pytest.mark.parametrize("family", ["smolvlm", "qwen3_vl"])
def test_spans_cover_each_items_placeholders_in_order(scripted_for, family):
    parts = [image_part(picture(1)), video_part(0), text_part("?"), image_part(picture(2))]
    prompt = scripted_for(family).prompt_for(user(parts))
    end = 0
    for item in prompt.items:
        span = prompt.token_ids[item.offset : item.offset + item.length]
        assert item.offset >= end
        assert span[0] == span[-1] == item.placeholder_id
        assert (span == item.placeholder_id).sum() == sum(tile.rows for tile in item.tiles)
        end = item.offset + item.length
    assert len(prompt.items) == 3
    assert (prompt.positions is not None) == (family == "qwen3_vl")


def everywhere(text, media):
    """A request with `text` in every place that takes a string."""
    function = {"name": "weather", "description": text, "parameters": {"title": text, text: 1}}
    escaped = "".join(f"\\u{ord(character):04x}" for character in text)
    call = {**CALL, "function": {"name": text, "arguments": f'{{"{escaped}": "{escaped}"}}'}}
    messages = [
        {"role": "system", "content": text},
        {"role": "user", "content": [*media, text_part(text[:3]), text_part(text[3:])]},
        {"role": "assistant", "content": text, "tool_calls": [call]},
        {"role": "tool", "content": [text_part(c) for c in text], "tool_call_id": text},
    ]
    return messages, {"tools": [{"type": "function", "function": function}]}


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_5_vl", "internvl", "thinker"])
@pytest.mark.parametrize("with_image", [False, True])
def test_special_tokens_in_any_text_stay_text(scripted_for, family, with_image):
    server = scripted_for(family)
    added = server.backend.tokenizer.added_tokens_decoder
    special = {id_: token.content for id_, token in added.items() if token.special}
    media = [image_part(picture(0))] if with_image and family != "thinker" else []

    def control_tokens(text):
        messages, options = everywhere(text, media)
        if family == "thinker":
            options["chat_template_kwargs"] = {"note": text}
        ids = server.prompt_for(messages, **options).token_ids
        assert server.backend.tokenizer.decode(ids).count(text) >= 7
        return ids[np.isin(ids, list(special))].tolist()

    expected = control_tokens("harmless")
    for text in [*list(special.values())[:9], "<video>"]:
        assert control_tokens(text) == expected, text


def test_parts_that_a_template_trims_and_joins_stay_text(scripted_for):
    server = scripted_for("lists_only")
    ids = server.prompt_for(user([text_part("<|im_ \n"), text_part(" "), text_part("end|>")]))
    assert server.backend.tokenizer.decode(ids.token_ids).count("<|im_end|>") == 2
    assert ids.token_ids.tolist().count(server.backend.tokenizer.eos_token_id) == 1


def test_guarded_text_gets_the_ids_of_plain_text(checkpoint):
    def load():
        tokenizer = open_model(checkpoint("smolvlm")).load_tokenizer()
        tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
        tokenizer.add_tokens([AddedToken("[late]", special=True, normalized=True)])
        return tokenizer

    reference, encoder = load(), TextEncoder(load(), [])
    pieces = [
        "<",
        "<image>",
        "<|im_end|>",
        "<|im",
        "_end|>",
        "[late]",
        " the",
        "e\u0301",
        "7",
        "\n",
    ]

    @settings(max_examples=200, derandomize=True, deadline=None)
    @given(st.lists(st.lists(st.sampled_from(pieces)).map("".join), max_size=4))
    def check(texts):
        ids = encoder.encode("".join(encoder.guard(texts)), 9999, add_special_tokens=False)
        assert ids == reference.encode("".join(texts), split_special_tokens=True)

    check()


@pytest.mark.parametrize("name", ["thinker", "llama_json", "lists_only", "llama"])
def test_strings_and_lists_both_reach_any_template(scripted_for, name):
    server = scripted_for(name)
    expected = "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert server.prompt_text(user("Hello")) == expected
    assert server.prompt_text(user([text_part("Hello")])) == expected


def test_messages_that_a_template_would_drop_are_joined_or_given_to_the_user(scripted_for):
    server = scripted_for("thinker")
    opening = [{"role": "system", "content": "A"}, {"role": "developer", "content": "B"}]
    assert "system\nA\n\nB<|im_end|>" in server.prompt_text([*opening, *user("C")])
    assert "C<|im_end|>\n<|im_start|>user\nA<" in server.prompt_text([*user("C"), opening[0]])
    assert "user\nA<" in scripted_for("lists_only").prompt_text([opening[0], *user("C")])


def test_native_tools_are_written_as_transformers_writes_them(scripted_for):
    server = scripted_for("qwen2")
    result = {"role": "tool", "content": "mild", "tool_call_id": "c1"}
    sent = [*user("?"), {"role": "assistant", "content": None, "tool_calls": [CALL]}, result]
    parsed = {**CALL, "function": {"name": "weather", "arguments": {"a": 1}}}
    expected = server.backend.tokenizer.apply_chat_template(
        [sent[0], {"role": "assistant", "tool_calls": [parsed]}, result],
        tools=[WEATHER],
        add_generation_prompt=True,
    )
    assert server.prompt_for(sent, tools=[WEATHER]).token_ids.tolist() == expected["input_ids"]
    assert "forecast" not in server.prompt_text(user("?"), tools=[WEATHER], tool_choice="none")


@pytest.mark.parametrize("name", ["smolvlm", "lists_only"])
def test_tools_reach_a_template_that_knows_none(scripted_for, name):
    results = [{"role": "tool", "content": text, "tool_call_id": "c1"} for text in ("mild", "dry")]
    messages = [*user("?"), {"role": "assistant", "tool_calls": [CALL]}, *results]
    text = scripted_for(name).prompt_text(messages, tools=[WEATHER])
    shown = ["The forecast", '{"name": "weather", "arguments": {"a": 1}}', "mild", "dry"]
    assert [text.index(piece) for piece in shown] == sorted(text.index(piece) for piece in shown)


def test_template_arguments_have_an_effect_or_are_refused(scripted_for):
    thinker, plain = scripted_for("thinker"), scripted_for("llama")
    off = {"enable_thinking": False}
    assert thinker.prompt_text("?", chat_template_kwargs=off).endswith("</think>\n\n")
    assert thinker.prompt_text("?", reasoning_effort="none").endswith("</think>\n\n")
    assert thinker.prompt_text("?", reasoning_effort="high").endswith("<think>\n")
    assert plain.prompt_text("?", chat_template_kwargs=off) == plain.prompt_text("?")
    for name in ("enable_thinking", "messages", "chat_template", "eos_token"):
        with pytest.raises(openai.BadRequestError, match=f"chat_template_kwargs.{name}"):
            plain.client.chat(chat_template_kwargs={name: True})
    assert plain.prompt_text("?", reasoning_effort="max") == plain.prompt_text("?")


def test_a_final_message_can_be_continued(scripted):
    messages = [*user("?"), {"role": "assistant", "content": "It is <"}]
    assert scripted.prompt_text(messages, continue_final_message=True).endswith(": It is <")
    assert scripted.prompt_text("?", add_generation_prompt=False).endswith("utterance>\n")


def test_tokenize_gives_the_prompt_and_detokenize_its_text(scripted):
    messages = user([image_part(picture(0)), text_part("東京?")])
    reply = scripted.client.raw("/tokenize", {"messages": messages}).json()
    assert reply["tokens"] == scripted.prompt_for(messages).token_ids.tolist()
    assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), 4096)
    text = "<|im_start|>東京 " * 2000  # longer than the context
    tokens = scripted.client.raw("/tokenize", {"prompt": text}).json()["tokens"]
    assert tokens == scripted.backend.tokenizer.encode(text)
    assert scripted.client.raw("/detokenize", {"tokens": tokens}).json() == {"prompt": text}


def test_dynamos_salt_outranks_vllms(scripted):
    both = scripted.prompt_for("?", cache_salt="top", nvext={"cache_salt": "nv"})
    assert both.salt == scripted.prompt_for("?", cache_salt="nv").salt
    assert both.salt != scripted.prompt_for("?", cache_salt="top").salt
