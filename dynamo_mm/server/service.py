"""Starts generations. The routes differ only in how they read requests and write replies."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.errors import RequestError
from dynamo_mm.media.pipeline import MediaPipeline
from dynamo_mm.protocol.request import Sampling
from dynamo_mm.router.interface import Backend
from dynamo_mm.server.metrics import Metrics
from dynamo_mm.server.output.choice import Choice
from dynamo_mm.server.output.markup import Thinking
from dynamo_mm.server.output.reply import ReplyParser
from dynamo_mm.server.output.vocabulary import Vocabulary
from dynamo_mm.server.prompt.builder import BuiltPrompt, PromptBuilder
from dynamo_mm.server.prompt.grammar import GrammarWriter, read_calls, read_constraint
from dynamo_mm.server.prompt.sampling import SamplingRules, for_choices
from dynamo_mm.server.run import Run
from dynamo_mm.server.schema.chat import ChatRequest
from dynamo_mm.server.schema.options import GenerationOptions, ModelRequest
from dynamo_mm.server.schema.plain import CompletionRequest
from dynamo_mm.server.speech.prompts import SpeechPrompts

if TYPE_CHECKING:
    from dynamo_mm.models.registry import Model

_MAX_SEQUENCES = 1024


class Service:
    def __init__(self, config: FrontendConfig, model: "Model", backend: Backend) -> None:
        self.config = config
        self.backend = backend
        tokenizer = model.load_tokenizer()
        adapter = model.load_adapter(tokenizer)
        self.vocabulary = Vocabulary(tokenizer, model.shape.vocab_size)
        self.media = MediaPipeline(config, model, adapter, lambda: backend.towers_on_gpu)
        self.prompts = PromptBuilder(tokenizer, self.vocabulary, adapter, self.media)
        speech = model.load_speech_format()
        self.speech = SpeechPrompts(speech, tokenizer) if speech else None
        self.metrics = Metrics(config.served_model_name, backend, self.media)
        self._grammars = GrammarWriter(self.vocabulary, self.prompts.thought_format)
        self._rules = SamplingRules(
            self.vocabulary, model.stop_token_ids(tokenizer), model.generation_defaults
        )

    def check_model(self, request: ModelRequest) -> None:
        served = self.config.served_model_name
        if request.model and request.model != served:
            raise RequestError(
                f"The model {request.model!r} does not exist. This server has {served!r}.",
                404,
                param="model",
            )

    def require_text_model(self) -> None:
        if self.speech:
            raise RequestError(
                "This model only transcribes speech. Send a file to /v1/audio/transcriptions."
            )

    async def chat(self, run: Run, request: ChatRequest, tenant: str) -> None:
        if request.top_logprobs and not request.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        constraint = read_constraint(request)
        calls = read_calls(request, self.prompts.call_format)
        logprobs = request.top_logprobs if request.logprobs else None
        sampling = self._rules.resolve(request, logprobs, constrained=bool(constraint or calls))
        context = self.backend.max_seq_len
        built = await self.prompts.chat(request, _salt(request, tenant), context)
        if constraint or calls:
            grammar = await asyncio.to_thread(
                self._grammars.write, constraint, calls, built.thinking
            )
            sampling = replace(sampling, grammar=grammar)

        def parser() -> ReplyParser | None:
            if not calls and built.thinking is Thinking.NEVER:
                return None
            return ReplyParser(built.thinking, self.prompts.thought_format, calls)

        max_tokens = request.max_completion_tokens or request.max_tokens
        samplings = for_choices(sampling, request.n, max_tokens, built.prompt.length, context)
        choices = [Choice(i, self.vocabulary, request, parser()) for i in range(request.n)]
        run.submit(self.backend, built, samplings, choices)

    async def complete(
        self, run: Run, request: CompletionRequest, prompts: Sequence[str | list[int]], tenant: str
    ) -> None:
        count = request.n
        if len(prompts) * count > _MAX_SEQUENCES:
            raise RequestError(
                f"The number of prompts times n must be at most {_MAX_SEQUENCES}.", param="prompt"
            )
        constraint = read_constraint(request)
        sampling = self._rules.resolve(request, request.logprobs, constrained=bool(constraint))
        if constraint:
            grammar = await asyncio.to_thread(
                self._grammars.write, constraint, None, Thinking.NEVER
            )
            sampling = replace(sampling, grammar=grammar)
        context = self.backend.max_seq_len
        ready: list[tuple[BuiltPrompt, list[Sampling]]] = []
        for prompt in prompts:
            if ready:
                await asyncio.sleep(0)  # many short prompts add up
            built = await self.prompts.plain(
                prompt,
                _salt(request, tenant),
                context,
                add_special_tokens=request.add_special_tokens,
            )
            length = built.prompt.length
            ready.append((built, for_choices(sampling, count, request.max_tokens, length, context)))
        for number, (built, samplings) in enumerate(ready):
            indexes = range(number * count, (number + 1) * count)
            choices = [Choice(index, self.vocabulary, request, None) for index in indexes]
            run.submit(self.backend, built, samplings, choices)


def _salt(options: GenerationOptions, tenant: str) -> str:
    return tenant or options.nvext.cache_salt or options.cache_salt or ""
