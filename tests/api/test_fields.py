"""Each field of the SDKs' requests is read or ignored, unless we know that we cannot honour it."""

import logging
import re
import typing
from collections.abc import Iterable
from types import SimpleNamespace

import pytest
import typing_extensions
from anthropic.types.beta import message_create_params
from openai.types import completion_create_params, embedding_create_params
from openai.types.audio import transcription_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params

from dynamo_mm.api.chat.body import ChatRequest
from dynamo_mm.api.completions.body import CompletionRequest
from dynamo_mm.api.messages.body import MessagesRequest
from dynamo_mm.api.pooling.body import EmbeddingsRequest
from dynamo_mm.api.responses.body import ResponsesRequest
from dynamo_mm.api.transcription.body import TranscriptionRequest
from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.errors import RequestError
from dynamo_mm.serving import body
from tests.api.client import user


def samples(kind, depth=0):
    """First the least value of a type, and then one for each other field and choice in it."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if typing_extensions.is_typeddict(kind):
        hints = typing_extensions.get_type_hints(kind, include_extras=True)
        required = [name for name in hints if "Required[" in str(hints[name]).replace("NotR", "")]
        fields = {n: list(samples(hints[n], depth + 1)) for n in (hints if depth < 5 else required)}
        yield (least := {name: fields[name][0] for name in required})
        for name, values in fields.items():
            yield from (least | {name: value} for value in values[name in least :])
    elif origin is typing.Literal:
        yield from arguments[:9]
    elif origin is typing.Annotated:
        yield from samples(arguments[0], depth)
    elif origin in (list, Iterable) or "Sequence" in str(origin):
        yield from ([each] for each in samples(arguments[0], depth))
    elif arguments and origin is not dict:
        yield from (v for each in arguments if each is not type(None) for v in samples(each, depth))
    else:
        yield {str: "1", int: 1, float: 1.0, bool: True}.get(kind, {})


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        (
            ChatRequest,
            chat_create_params.CompletionCreateParamsStreaming,
            "audio function_call functions moderation web_search_options",
        ),
        (CompletionRequest, completion_create_params.CompletionCreateParamsStreaming, "suffix"),
        (
            ResponsesRequest,
            response_create_params.ResponseCreateParamsStreaming,
            "conversation moderation prompt",
        ),
        (
            MessagesRequest,
            message_create_params.MessageCreateParamsStreaming,
            "compaction container mcp_servers thread",
        ),
        (EmbeddingsRequest, embedding_create_params.EmbeddingCreateParams, ""),
        (
            TranscriptionRequest,
            transcription_create_params.TranscriptionCreateParamsStreaming,
            "include known_speaker_names known_speaker_references",
        ),
    ],
)
def test_only_these_are_refused(ours, theirs, expected):
    """A field counts as served if any value of it is. Some kinds of item and tool are not."""
    served, refused = set(), set()
    for sample in samples(theirs):
        try:
            body.validate(ours, sample)
            served |= sample.keys()
        except RequestError as error:
            assert error.param and "Did you mean" not in str(error)
            if re.match(r"\S*\w is not supported", str(error)):
                refused.add(error.param.rpartition(".")[2])
    assert refused - {"definition"} == set(expected.split())  # of a tool of such a kind
    assert served | refused >= theirs.__annotations__.keys()


def test_what_other_servers_honour_is_not_silently_dropped():
    chat = {"messages": user("?")}
    read = body.validate(ChatRequest, chat | {"repeat_penalty": 1.5, "random_seed": 7})
    assert (read.repetition_penalty, read.seed) == (1.5, 7)
    for name in ("n_predict", "regex", "lora_path", "dry_multiplier", "add_special_tokens"):
        with pytest.raises(RequestError, match=f"{name} is not supported"):
            body.validate(ChatRequest, chat | {name: 1})
        body.validate(ChatRequest, chat | {name: 0})
    with pytest.raises(RequestError, match="prefill_worker_id is not supported"):
        body.validate(ChatRequest, chat | {"nvext": {"prefill_worker_id": 0}})


@pytest.mark.parametrize("words", [{"hotwords": "Ray, NIXL"}, {"keywords": ["Ray", "NIXL"]}])
def test_words_to_listen_for_end_the_prompt(words):
    form = {"file": SimpleNamespace(size=1), "prompt": "A talk.", "vad_filter": "true", **words}
    service = SimpleNamespace(config=FrontendConfig("tiny"))
    ask = body.validate(TranscriptionRequest, form | {"languages": ["de"]}).ask(service)
    assert (ask.prompt, ask.language) == ("A talk. Ray, NIXL", "de")


def test_an_ignored_field_is_logged_once_as_text_and_the_log_has_an_end(
    scripted, caplog, monkeypatch
):
    monkeypatch.setattr(body, "_ignored", set())
    monkeypatch.setattr(caplog.handler, "filters", [logging.Filter(body.__name__)])
    with caplog.at_level(logging.INFO, body.__name__):
        for _ in range(2):
            scripted.client.chat(**{"new\nERROR \x1b[0m": "secret", "y" * 5000: 1})
        assert len(caplog.messages) == 2 and r"'new\nERROR \x1b[0m'" in caplog.messages[0]
        assert "secret" not in caplog.text and len(caplog.messages[1]) < 200
        scripted.client.chat(**{f"field_{number}": 1 for number in range(2000)})
    assert len(caplog.messages) == 256


def test_a_slip_is_told_what_it_meant_unless_that_is_given_too(scripted):
    error = scripted.client.raw("/v1/chat/completions", {"mesages": user("?")}).json()["error"]
    assert error["message"] == "mesages is not supported. Did you mean messages?"
    assert scripted.client.text(model="tiny", models=["other"], functions=[]) == "ok"
