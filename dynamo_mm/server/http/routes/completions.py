"""`POST /v1/completions`."""

from itertools import chain
from json.encoder import encode_basestring_ascii as quote
from typing import Any, NamedTuple

from dynamo_mm.errors import RequestError
from dynamo_mm.offload import offload
from dynamo_mm.protocol.request import Scores
from dynamo_mm.server.http.routes.generating import ChunkWriter, Endpoint, Writer
from dynamo_mm.server.output.choice import Delta
from dynamo_mm.server.output.logprobs import PromptTokens, completion_logprobs
from dynamo_mm.server.run import Run
from dynamo_mm.server.schema.plain import CompletionRequest
from dynamo_mm.server.service import Service
from dynamo_mm.server.wording import Text

_INLINE_TOKENS = 1024


class _Echo(NamedTuple):
    text: str
    offsets: list[int]  # of its tokens, where logprobs are wanted


class _CompletionWriter(ChunkWriter):
    def __init__(
        self, service: Service, run: Run, request: CompletionRequest, echoes: list[_Echo]
    ) -> None:
        super().__init__(service, run, request, ("text_completion", "text_completion"))
        self._alternatives = request.logprobs
        self._is_plain = request.logprobs is None and not (self._has_ids or self._always_has_usage)
        self._only_echoes = request.max_tokens == 0
        self._echoes = echoes  # by choice, or empty
        self._offsets = [len(echo.text) for echo in echoes] or [0] * len(run.choices)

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
        count = len(self._run.choices) if self._echoes or self._run.keeps_prompts else 0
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
        logprobs = None
        if self._echoes and self._alternatives is not None:
            prompt, scores = self._run.prompt_of(index)
            assert isinstance(scores, Scores)
            tokens, offsets = PromptTokens(prompt, scores), self._echoes[index].offsets
            logprobs = completion_logprobs(self._vocabulary, tokens, offsets, self._alternatives)
        return {
            "index": index,
            "text": self._echoes[index].text if self._echoes else "",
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
                self._offsets[index] += self._vocabulary.characters(token.token_id)
            logprobs = completion_logprobs(self._vocabulary, tokens, offsets, self._alternatives)
        return {
            "index": index,
            "text": "".join([delta.content for delta in written]),
            "logprobs": logprobs,
            "finish_reason": deltas[-1].finish_reason,
            **self._ids(written),
        }


async def _start(service: Service, run: Run, request: CompletionRequest) -> Writer:
    if request.max_tokens == 0 and not request.echo:
        raise RequestError("max_tokens can be 0 only with echo.", param="max_tokens")
    given: Any = request.prompt
    is_one = isinstance(given, str) or not given or isinstance(given[0], int)
    prompts = [given] if is_one else given
    await service.complete(run, request, prompts)

    def echo(number: int) -> list[_Echo]:
        prompt, offsets = prompts[number], []
        text = prompt if isinstance(prompt, str) else service.vocabulary.decode(prompt)
        if request.logprobs is not None:
            ids = run.prompt_of(number * request.n)[0].token_ids.tolist()
            offsets = service.vocabulary.offsets(ids, text)
        return [_Echo(text, offsets)] * request.n

    echoes = await offload(
        request.echo and run.prompt_tokens > _INLINE_TOKENS,
        lambda: [each for number in range(len(prompts) * request.echo) for each in echo(number)],
    )
    return _CompletionWriter(service, run, request, echoes)


COMPLETIONS = Endpoint("completions", "cmpl-", CompletionRequest, _start)
