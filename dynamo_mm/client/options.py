"""The keywords of a call, and the request that they make."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

from dynamo_mm.client.media import request_part
from dynamo_mm.errors import RequestError

if TYPE_CHECKING:
    from dynamo_mm.client.media import Part


class Options(TypedDict, total=False):
    """Fields of a chat completion request. The server checks them, and takes its others too."""

    messages: Sequence[Mapping[str, Any]]  # the turns before the prompt
    max_tokens: int
    min_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int
    n: int
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: Mapping[int, float]
    allowed_token_ids: Sequence[int]
    bad_words: Sequence[str]
    prompt_logprobs: int
    return_token_ids: bool
    logprobs: bool
    top_logprobs: int
    response_format: Mapping[str, Any]
    guided_json: Mapping[str, Any]
    guided_regex: str
    guided_choice: Sequence[str]
    tools: Sequence[Mapping[str, Any]]
    tool_choice: str | Mapping[str, Any]
    chat_template_kwargs: Mapping[str, Any]
    mm_processor_kwargs: Mapping[str, Any]
    media_io_kwargs: Mapping[str, Any]
    video_pruning_rate: float
    prediction: Mapping[str, Any]
    model: str  # an adapter, or another of the server's models
    cache_salt: str
    nvext: Mapping[str, Any]


def request_body(prompt: Sequence[Part], options: Options, *, stream: bool = False) -> bytes:
    if "stream" in options:
        raise TypeError("stream is not an option: call stream() or astream()")
    if stream and (options.get("n", 1) != 1 or options.get("tools") or options.get("logprobs")):
        raise TypeError("a stream is one answer's text: use generate() for n, tools or logprobs")
    messages = [*options.get("messages", ())]
    if prompt:
        messages.append({"role": "user", "content": prompt})
    body = {**options, "messages": [_message(message) for message in messages], "stream": stream}
    return json.dumps(body).encode()


def pooled_input(given: Any) -> str | dict[str, Any]:
    if isinstance(given, str):
        return given
    parts = given if isinstance(given, (list, tuple)) else [given]
    return {"content": [request_part(part) for part in parts]}


def renumbered(error: RequestError, first: int) -> RequestError:
    """For a request whose inputs start at that index of the caller's."""
    if not (found := re.fullmatch(r"input\[(\d+)\]", error.param or "")):
        return error
    param = f"input[{first + int(found[1])}]"
    return RequestError(str(error).replace(found[0], param, 1), error.status, param=param)


def _message(message: Mapping[str, Any]) -> Mapping[str, Any]:
    if not isinstance(message, Mapping):
        raise TypeError('each of messages must be a dict, as in {"role": "user", "content": "Hi"}')
    content = message.get("content")
    if content is None or isinstance(content, str):
        return message
    parts = content if isinstance(content, (list, tuple)) else [content]
    return {**message, "content": [request_part(part) for part in parts]}
