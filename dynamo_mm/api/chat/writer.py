"""The reply of `POST /v1/chat/completions`."""

from json.encoder import encode_basestring_ascii as quote
from typing import Any, Literal

from dynamo_mm.api.chat.body import ChatRequest
from dynamo_mm.api.common.chunks import ChunkWriter
from dynamo_mm.api.common.logprobs import chat_logprob
from dynamo_mm.api.common.messages import ToolCall
from dynamo_mm.api.common.replies import AboutPrompt, Generated, ReplySchema, Usage
from dynamo_mm.api.http.endpoint import Endpoint
from dynamo_mm.api.http.wording import Text
from dynamo_mm.serving.output.calls import CallDelta
from dynamo_mm.serving.output.choice import Delta
from dynamo_mm.serving.run import Run
from dynamo_mm.serving.service import Service


class Logprob(ReplySchema):
    token: str
    logprob: float
    bytes: list[int]


class ChosenLogprob(Logprob):
    top_logprobs: list[Logprob]


class AssistantMessage(ReplySchema):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None


class ChatChoice(ReplySchema):
    index: int
    message: AssistantMessage
    logprobs: dict[Literal["content"], list[ChosenLogprob]] | None
    finish_reason: Literal["stop", "length", "tool_calls"]
    token_ids: list[int] | None = None


class ChatCompletion(Generated, AboutPrompt):
    object: Literal["chat.completion"]
    created: int
    choices: list[ChatChoice]
    usage: Usage


class _ChatWriter(ChunkWriter):
    def __init__(self, service: Service, run: Run, request: ChatRequest) -> None:
        super().__init__(service, run, request, ("chat.completion", "chat.completion.chunk"))
        self._has_logprobs = request.logprobs
        self._is_plain = not (request.logprobs or self._has_ids or self._always_has_usage)

    def whole(self, deltas: list[Delta]) -> dict[str, Any]:
        choices = [self._choice(own, "message", _message(own)) for own in self._by_choice(deltas)]
        return self._reply(choices) | self._about_prompt(0)

    def opening(self) -> Text:
        start = {
            "delta": {"role": "assistant", "content": ""},
            "logprobs": None,
            "finish_reason": None,
        }
        others = (self._chunk({"index": i, **start}) for i in range(1, len(self._run.choices)))
        return self._first_chunk({"index": 0, **start}, **self._about_prompt(0)), others

    def events(self, deltas: list[Delta]) -> str:
        text = ""
        for delta in deltas:
            if self._is_plain and not (delta.finish_reason or delta.reasoning or delta.calls):
                # Nearly every token takes this path, which is several times faster than `dumps`.
                if delta.content:
                    text += (
                        f'{self._head}{{"index":{delta.index},"delta":{{"content":'
                        f'{quote(delta.content)}}},"logprobs":null,"finish_reason":null}}]}}\n\n'
                    )
            else:
                choice = self._choice([delta], "delta", _change(delta))
                text += self._chunk(choice, last_of_batch=delta is deltas[-1])
        return text

    def _choice(self, deltas: list[Delta], name: str, message: dict[str, Any]) -> dict[str, Any]:
        logprobs = None
        if self._has_logprobs:
            logprobs = {"content": (chat_logprob(self._vocabulary, d.token) for d in deltas)}
        last = deltas[-1]
        return {
            "index": last.index,
            name: message,
            "logprobs": logprobs,
            "finish_reason": last.finish_reason,
            **self._ids(deltas),
        }


def _reasoning(text: str) -> dict[str, str]:
    """Dynamo's and SGLang's clients read the first name, and vLLM's the second."""
    return {"reasoning_content": text, "reasoning": text} if text else {}


def _call(call: CallDelta, arguments: str) -> dict[str, Any]:
    if not call.id:
        return {"function": {"arguments": arguments}}
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments},
    }


def _change(delta: Delta) -> dict[str, Any]:
    change: dict[str, Any] = _reasoning(delta.reasoning)
    if delta.content:
        change["content"] = delta.content
    if delta.calls:
        change["tool_calls"] = [{"index": c.index, **_call(c, c.arguments)} for c in delta.calls]
    return change


def _message(deltas: list[Delta]) -> dict[str, Any]:
    content = "".join([delta.content for delta in deltas])
    reasoning = _reasoning("".join([delta.reasoning for delta in deltas]))
    message: dict[str, Any] = {"role": "assistant", "content": content, **reasoning}
    calls: dict[int, list[CallDelta]] = {}
    for delta in deltas:
        for call in delta.calls:
            calls.setdefault(call.index, []).append(call)
    if calls:
        message["content"] = content or None
        message["tool_calls"] = [
            _call(pieces[0], "".join(piece.arguments for piece in pieces))
            for pieces in calls.values()
        ]
    return message


CHAT = Endpoint("chat_completions", "chatcmpl-", ChatRequest, _ChatWriter)
