"""Real client packages against `make serve`: an image, a stream, a tool call and a second turn."""

import base64

import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from PIL import Image

from dynamo_mm.cli.check import says
from tests.api.test_messages import client_of
from tests.support.media import data_url, image_bytes

QUESTION = "What colour is this picture?"
COLOURS = {"type": "string", "enum": ["red", "blue"]}
SCHEMA = {"type": "object", "properties": {"colour": COLOURS}, "required": ["colour"]}


@pytest.fixture(scope="module")
def picture():
    """Wide, so that it has few tiles."""
    return image_bytes(Image.new("RGB", (384, 96), "red"))


def test_anthropic(default_server, picture):
    source = {
        "type": "base64",
        "media_type": "image/png",
        "data": base64.b64encode(picture).decode(),
    }
    parts = [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]
    history = [{"role": "user", "content": parts}]
    options = {"model": "", "max_tokens": 48, "extra_body": {"temperature": 0}}
    with client_of(default_server.url) as client:
        with client.messages.stream(messages=history, **options) as stream:
            assert says("red", "".join(stream.text_stream))
        options["tools"] = [{"name": "paint", "input_schema": SCHEMA}]
        choice = {"type": "any", "disable_parallel_tool_use": True}
        (use,) = client.messages.create(messages=history, tool_choice=choice, **options).content
        assert use.input["colour"] in COLOURS["enum"]
        result = {"type": "tool_result", "tool_use_id": use.id, "content": "Done."}
        history += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        assert client.messages.create(messages=history, **options).usage.cache_read_input_tokens


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain_and_through_it_openai(default_server, picture, use_responses_api):
    model = ChatOpenAI(
        base_url=f"{default_server.url}/v1",
        api_key="none",
        model=default_server.client.models.list().data[0].id,
        temperature=0,
        max_tokens=48,
        max_retries=0,
        use_responses_api=use_responses_api,
    )
    image = {"type": "image_url", "image_url": {"url": data_url(picture)}}
    history = [HumanMessage([image, {"type": "text", "text": QUESTION, "id": "lc_1"}])]
    assert says("red", "".join(chunk.text for chunk in model.stream(history)))
    tools = [{"name": "paint", "parameters": SCHEMA}]
    called = model.bind_tools(tools, tool_choice="paint", parallel_tool_calls=False).invoke(history)
    (call,) = called.tool_calls
    assert call["args"]["colour"] in COLOURS["enum"]
    history += [called, ToolMessage("Done.", tool_call_id=call["id"])]
    assert (
        model.bind_tools(tools).invoke(history).usage_metadata["input_token_details"]["cache_read"]
    )
