"""Text, stop strings, reasoning and tool calls, however the tokens are cut and batched."""

import json

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dynamo_mm.errors import RequestError
from dynamo_mm.serving.output.markup import CALL_FORMATS, HERMES_CALLS
from dynamo_mm.serving.output.scanner import Scanner
from dynamo_mm.serving.output.vocabulary import Vocabulary
from tests.api.client import CLOCK, WEATHER

ANSWER = 'In the "東京" rain 🌧\u2028 there\n\nthe end'
both_ways = pytest.mark.parametrize("stream", [False, True])
seeded = settings(max_examples=300, derandomize=True, deadline=None)


@both_ways
@pytest.mark.parametrize("batch", [1, 5])
def test_stop_strings_cut_at_every_offset(scripted, stream, batch):
    scripted.backend.say(ANSWER, batch=batch)
    assert scripted.client.text(stream=stream) == ANSWER
    for offset in range(len(ANSWER)):
        stops = [ANSWER[offset : offset + 4], "end"]
        expected = ANSWER[: min(ANSWER.index(stop) for stop in stops if len(stop) > 2)]
        if len(stops[0]) > 2:
            stops = stops[:: 1 if offset % 2 else -1]
            assert scripted.client.text(stream=stream, stop=stops) == expected


def test_a_stop_string_ends_the_generation_and_the_count(scripted):
    scripted.backend.say("abcdefgh", batch=8)
    reply = scripted.client.chat(stop="cd", logprobs=True)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("ab", "stop")
    assert reply.usage.completion_tokens == len(reply.choices[0].logprobs.content) == 4
    assert scripted.backend.generations[0].stopped == [0]
    assert scripted.client.text(stop="cd", include_stop_str_in_output=True) == "abcd"
    assert scripted.client.text(stop=["b", "g"], min_tokens=3) == "abcdef"
    assert scripted.client.text(stop="cx", max_tokens=3) == "abc"


@seeded
@given(
    st.lists(st.text("ab", min_size=1, max_size=4), max_size=3),
    st.lists(st.text("abc", max_size=3)),
)
def test_the_scanner_holds_back_only_what_could_be_a_marker(markers, pieces):
    scanner, seen, given_out = Scanner(markers), "", ""
    for piece in pieces:
        before, marker, after = scanner.feed(piece)
        seen, given_out = seen + piece, given_out + before
        if found := [seen.index(m) for m in markers if m in seen]:
            assert (given_out, given_out + marker + after) == (seen[: min(found)], seen)
            return
        tails = (seen[i:] for i in range(len(seen)))
        held = next((tail for tail in tails if any(m.startswith(tail) for m in markers)), "")
        assert given_out + held == seen
    assert given_out + scanner.feed("", final=True)[0] == seen


def test_every_token_with_text_gives_a_chunk(scripted):
    scripted.backend.say("a東 the", batch=10)
    deltas = [chunk.choices[0].delta.content for chunk in scripted.client.chat(stream=True)]
    assert deltas == ["", "a", "東", " the", None]


@both_ways
def test_logprobs_have_the_true_bytes_of_every_token(scripted, stream):
    scripted.backend.say(ANSWER)
    reply = scripted.client.answer(stream=stream, logprobs=True)
    entries = reply.choices[0].logprobs.content
    assert len(entries) == reply.usage.completion_tokens
    assert b"".join(bytes(e.bytes) for e in entries) == f"{ANSWER}<end_of_utterance>".encode()


@both_ways
def test_broken_characters_and_special_tokens_read_as_in_transformers(scripted, stream):
    tokenizer = scripted.backend.tokenizer
    lead, middle, last = tokenizer.encode("東")
    image = tokenizer.convert_tokens_to_ids("<image>")
    ids = [lead, *tokenizer.encode("a"), last, lead, image, middle, last, lead, middle]
    scripted.backend.say(*ids)
    for skip in (True, False):
        expected = tokenizer.decode(ids, skip_special_tokens=skip)
        assert scripted.client.text(stream=stream, skip_special_tokens=skip) == expected


@both_ways
def test_reasoning_comes_apart_from_the_content(scripted_for, stream):
    server = scripted_for("thinker")

    def split(text, **options):
        server.backend.say(text)
        reply = server.client.answer(stream=stream, **options)
        message = reply.choices[0].message
        count = reply.usage.completion_tokens_details.reasoning_tokens
        return getattr(message, "reasoning_content", None), message.content, count

    assert split("<think>\nab\n</think>\n\nYes\n") == ("ab", "Yes\n", 6)
    assert split("ab</think>Yes", reasoning_effort="high") == ("ab", "Yes", 3)
    assert split("<think>abc", max_tokens=3) == ("ab", "", 3)
    assert split("\n<b>Yes <think>") == (None, "\n<b>Yes <think>", 0)
    assert split("<think>a", reasoning_effort="none") == (None, "<think>a", 0)


@both_ways
@pytest.mark.parametrize("name", ["smolvlm", "thinker", "llama_json"])
def test_calls_in_auto_mode_become_tool_calls(scripted_for, name, stream):
    server = scripted_for(name)
    form = CALL_FORMATS.get(name, HERMES_CALLS)
    arguments = {"city": 'a "}" \\', "more": {"of": ["</tool_call>"]}}
    text = form.write(("weather", arguments)) + "\n" + form.write(("clock", {}))
    for content in ("", "Let me look."):
        server.backend.say(content + "\n" + text)
        choice = server.client.answer(stream=stream, tools=[WEATHER, CLOCK]).choices[0]
        calls = choice.message.tool_calls
        assert (choice.message.content or "", choice.finish_reason) == (content, "tool_calls")
        assert [call.function.name for call in calls] == ["weather", "clock"]
        assert [json.loads(call.function.arguments) for call in calls] == [arguments, {}]
        assert calls[0].id != calls[1].id
    history = [{"role": "user", "content": "?"}, choice.message.model_dump()]
    assert "Let me look." in server.prompt_text(history)

    server.backend.say(other := form.write(("unknown", {})))
    choice = server.client.answer(stream=stream, tools=[WEATHER]).choices[0]
    assert (choice.message.content, choice.finish_reason) == (other, "stop")


def test_a_call_that_is_cut_off_says_so(scripted):
    scripted.backend.say(HERMES_CALLS.write(("weather", {"city": "x" * 50})))
    assert scripted.client.chat(tools=[WEATHER], max_tokens=60).choices[0].finish_reason == "length"
    scripted.backend.say("Wait.\n" + HERMES_CALLS.write(("weather", {})))
    choice = scripted.client.chat(tools=[WEATHER], max_tokens=24).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("Wait.", "length")


def test_a_failure_is_a_status_before_the_first_token_and_an_event_after(scripted):
    failure = RequestError("No worker is left.", 503)
    scripted.backend.say(failure)
    with pytest.raises(openai.InternalServerError, match="No worker") as caught:
        scripted.client.chat(stream=True)
    assert caught.value.response.headers["Retry-After"] == "1"

    scripted.backend.say("ab", failure)
    chunks = iter(scripted.client.chat(stream=True))
    assert [next(chunks).choices[0].delta.content for _ in range(3)] == ["", "a", "b"]
    with pytest.raises(openai.APIError, match="No worker"):
        next(chunks)
    assert scripted.backend.generations[0].closed.wait(5)


def test_our_own_faults_show_no_detail(scripted):
    scripted.backend.say(KeyError("/secret/path"))
    with pytest.raises(openai.InternalServerError) as caught:
        scripted.client.chat()
    assert "secret" not in str(caught.value)


def test_every_byte_has_its_token_and_spare_ids_have_no_text(scripted):
    tokenizer = scripted.backend.tokenizer
    vocabulary = Vocabulary(tokenizer, len(tokenizer) + 2)
    assert sorted(vocabulary.bytes[:256]) == [bytes([byte]) for byte in range(256)]
    assert vocabulary.texts[len(tokenizer) :] == ["", ""]
