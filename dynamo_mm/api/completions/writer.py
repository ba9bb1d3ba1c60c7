"""The reply of `POST /v1/completions`."""

from itertools import chain
from json.encoder import encode_basestring_ascii as quote
from typing import Any, Literal

from dynamo_mm.api.common.chunks import ChunkWriter
from dynamo_mm.api.common.logprobs import PromptTokens, completion_logprobs
from dynamo_mm.api.common.replies import AboutPrompt, Generated, ReplySchema, Usage
from dynamo_mm.api.completions.body import CompletionRequest
from dynamo_mm.api.http.endpoint import Endpoint
from dynamo_mm.api.http.wording import Text
from dynamo_mm.protocol.request import Scores
from dynamo_mm.serving.output.choice import Delta
from dynamo_mm.serving.run import Run
from dynamo_mm.serving.service import Service


class TextLogprobs(ReplySchema):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(AboutPrompt):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: Literal["stop", "length"]
    token_ids: list[int] | None = None


class Completion(Generated):
    object: Literal["text_completion"]
    created: int
    choices: list[TextChoice]
    usage: Usage


class _CompletionWriter(ChunkWriter):
    def __init__(self, service: Service, run: Run, request: CompletionRequest) -> None:
        super().__init__(service, run, request, ("text_completion", "text_completion"))
        self._alternatives = request.logprobs
        self._is_plain = request.logprobs is None and not (self._has_ids or self._always_has_usage)
        self._only_echoes = request.max_tokens == 0
        self._echoed = request.prompts if request.echo else []
        self._choices_each = request.n
        self._offsets = [0] * len(run.choices)

    def whole(self, deltas: list[Delta]) -> dict[str, Any]:
        choices = []
        for index, own in enumerate(self._by_choice(deltas)):
            start, choice = self._start(index), self._choice(own)
            choice["text"] = start["text"] + choice["text"]
            for name, values in (start["logprobs"] or {}).items():
                choice["logprobs"][name] = chain(values, choice["logprobs"][name])
            choices.append(start | choice)
        return self._reply(choices)

    def opening(self) -> Text:
        count = len(self._run.choices) if self._echoed or self._run.keeps_prompts else 0
        return (self._first_chunk(self._start(index)) for index in range(count))

    def events(self, deltas: list[Delta]) -> str:
        text = ""
        for delta in deltas:
            if delta.finish_reason or not self._is_plain:
                text += self._chunk(self._choice([delta]), last_of_batch=delta is deltas[-1])
            elif delta.content:
                text += (
                    f'{self._head}{{"index":{delta.index},"text":{quote(delta.content)},'
                    '"logprobs":null,"finish_reason":null}]}\n\n'
                )
        return text

    def _start(self, index: int) -> dict[str, Any]:
        """What a choice says of its prompt."""
        echo = self._echoed[index // self._choices_each] if self._echoed else ""
        text, logprobs = echo if isinstance(echo, str) else self._vocabulary.decode(echo), None
        self._offsets[index] = len(text)
        if self._echoed and self._alternatives is not None:
            prompt, scores = self._run.prompt_of(index)
            assert isinstance(scores, Scores)
            tokens = PromptTokens(prompt, scores)
            offsets = map(int, self._vocabulary.offsets(prompt.token_ids, text))
            logprobs = completion_logprobs(self._vocabulary, tokens, offsets, self._alternatives)
        return {
            "index": index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": None,
            **self._about_prompt(index),
        }

    def _choice(self, deltas: list[Delta]) -> dict[str, Any]:
        index, written = deltas[0].index, [] if self._only_echoes else deltas
        logprobs = None
        if self._alternatives is not None:
            tokens, offsets = [delta.token for delta in written], []
            for token in tokens:
                offsets.append(self._offsets[index])
                self._offsets[index] += int(self._vocabulary.characters[token.token_id])
            logprobs = completion_logprobs(self._vocabulary, tokens, offsets, self._alternatives)
        return {
            "index": index,
            "text": "".join([delta.content for delta in written]),
            "logprobs": logprobs,
            "finish_reason": deltas[-1].finish_reason,
            **self._ids(written),
        }


COMPLETIONS = Endpoint("completions", "cmpl-", CompletionRequest, _CompletionWriter)
