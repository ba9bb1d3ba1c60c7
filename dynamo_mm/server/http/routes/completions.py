"""`POST /v1/completions`."""

from json.encoder import encode_basestring_ascii as quote
from typing import Any

from dynamo_mm.errors import RequestError
from dynamo_mm.server.http.routes.generating import ChunkWriter, Endpoint, Writer
from dynamo_mm.server.output.choice import Delta
from dynamo_mm.server.output.logprobs import completion_logprobs
from dynamo_mm.server.run import Run
from dynamo_mm.server.schema.plain import CompletionRequest
from dynamo_mm.server.service import Service


class _CompletionWriter(ChunkWriter):
    def __init__(
        self, service: Service, run: Run, request: CompletionRequest, echoes: list[str]
    ) -> None:
        super().__init__(service, run, request, ("text_completion", "text_completion"))
        self._has_logprobs = request.logprobs is not None
        self._is_plain = not (self._has_logprobs or self._always_has_usage)
        self._echoes = echoes  # by choice, or empty
        self._offsets = [0] * len(run.choices)

    def whole(self, deltas: list[Delta]) -> dict[str, Any]:
        choices = [self._choice(own) for own in self._by_choice(deltas)]
        for choice, echo in zip(choices, self._echoes, strict=False):
            choice["text"] = echo + choice["text"]
        return self._reply(choices)

    def opening(self) -> str:
        return "".join(
            self._chunk({"index": index, "text": echo, "logprobs": None, "finish_reason": None})
            for index, echo in enumerate(self._echoes)
        )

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

    def _choice(self, deltas: list[Delta]) -> dict[str, Any]:
        index = deltas[0].index
        logprobs = None
        if self._has_logprobs:
            offsets = []
            for delta in deltas:
                offsets.append(self._offsets[index])
                self._offsets[index] += len(self._vocabulary.decode([delta.token.token_id]))
            logprobs = completion_logprobs(self._vocabulary, [d.token for d in deltas], offsets)
        return {
            "index": index,
            "text": "".join([delta.content for delta in deltas]),
            "logprobs": logprobs,
            "finish_reason": deltas[-1].finish_reason,
        }


async def _start(service: Service, run: Run, request: CompletionRequest, tenant: str) -> Writer:
    if request.echo and request.logprobs is not None:
        raise RequestError(
            "echo cannot be combined with logprobs, which are not computed for the prompt.",
            param="echo",
        )
    given: Any = request.prompt
    is_one = isinstance(given, str) or not given or isinstance(given[0], int)
    prompts = [given] if is_one else given
    await service.complete(run, request, prompts, tenant)
    echoes = []
    if request.echo:
        for prompt in prompts:
            text = prompt if isinstance(prompt, str) else service.vocabulary.decode(prompt)
            echoes += [text] * request.n
    return _CompletionWriter(service, run, request, echoes)


COMPLETIONS = Endpoint("completions", "cmpl-", CompletionRequest, _start)
