"""Starts one model's generations. Routes differ only in how they read and word them."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

from dynamo_mm.config.frontend import FrontendConfig
from dynamo_mm.errors import RequestError
from dynamo_mm.media.pipeline import MediaPipeline
from dynamo_mm.offload import offload
from dynamo_mm.protocol.request import Sampling, Scoring
from dynamo_mm.router.interface import Backend
from dynamo_mm.server.activity import Activity
from dynamo_mm.server.adapters import Adapter, open_adapter
from dynamo_mm.server.fingerprint import digest_of, model_digest
from dynamo_mm.server.output.choice import Choice, EmptyChoice
from dynamo_mm.server.output.markup import Thinking
from dynamo_mm.server.output.reply import ReplyParser
from dynamo_mm.server.output.vocabulary import InputVocabulary, Vocabulary
from dynamo_mm.server.pooling.pooler import Pooler
from dynamo_mm.server.pooling.prompts import PoolingPrompts
from dynamo_mm.server.prompt.builder import BuiltPrompt, PromptBuilder
from dynamo_mm.server.prompt.grammar import GrammarWriter, read_calls, read_constraint
from dynamo_mm.server.prompt.sampling import SamplingRules, for_choices
from dynamo_mm.server.run import Run
from dynamo_mm.server.schema.chat import ChatRequest
from dynamo_mm.server.schema.options import GenerationOptions
from dynamo_mm.server.schema.plain import CompletionRequest
from dynamo_mm.server.speech.prompts import SpeechPrompts

if TYPE_CHECKING:
    from dynamo_mm.models.registry import Model

_MAX_SEQUENCES = 1024
_MAX_PROMPT_LOGPROBS = 4_000_000


class Service:
    def __init__(self, config: FrontendConfig, model: "Model", backend: Backend) -> None:
        self.config = config
        self.name = config.served_model_name
        self.backend = backend
        self.created = int(time.time())
        self.identity = ""  # of its weights, as its workers tell it
        self.numerics = ""  # as in `ModelState`
        self._digest = model_digest(model, config)
        self.activity = Activity()
        self.adapters: dict[str, Adapter] = {}
        self._adaptable_layers = cache(model.adaptable_layers)
        tokenizer = model.load_tokenizer()
        tokenizer.chat_template = config.chat_template or tokenizer.chat_template
        adapter = model.load_adapter(tokenizer)
        self.vocabulary = (InputVocabulary if model.pooling else Vocabulary)(
            tokenizer, model.shape.vocab_size
        )
        self.media = MediaPipeline(config, model, adapter, lambda: backend.towers_on_gpu)
        self.prompts = PromptBuilder(
            tokenizer, self.vocabulary, adapter, self.media, config.default_chat_template_kwargs
        )
        # What a client needs to have pages read.
        self.page_facts: dict[str, Any] = {}
        if adapter and "image" in adapter.markers:
            has_doctags = "<doctag>" in tokenizer.get_added_vocab()
            self.page_facts["page_format"] = "doctags" if has_doctags else model.page_format
            self.page_facts["page_edge"] = adapter.page_edge({})
        speech = model.load_speech_format()
        self.speech = SpeechPrompts(speech, tokenizer) if speech else None
        self.task = model.pooling.task if model.pooling else "transcribe" if speech else "generate"
        self.pooler: Pooler | None = None
        if model.pooling:
            prompts = PoolingPrompts(model, tokenizer, self.vocabulary, self.prompts)
            self.pooler = Pooler(model.pooling, prompts, backend)
            return
        self._grammars = GrammarWriter(self.vocabulary, self.prompts.thought_format)
        self._rules = SamplingRules(
            self.vocabulary, model.stop_token_ids(tokenizer), model.generation_defaults
        )

    def open_adapter(self, name: str, config: bytes, weights: bytes) -> Adapter:
        """Slow. Raises `StartupError`."""
        return open_adapter(name, config, weights, self._adaptable_layers())

    def fingerprint(self, adapter: Adapter | None) -> str:
        """Changes with whatever changes its answers, and with nothing else."""
        return digest_of(self._digest, self.task, self.numerics, adapter and adapter.data.key.hex())

    @property
    def max_tokens(self) -> int:
        return self.pooler.max_tokens if self.pooler else self.backend.max_seq_len

    async def chat(self, run: Run, request: ChatRequest, *, up_to_context: bool = False) -> None:
        """With `up_to_context`, asking for more tokens than the context has left is no fault."""
        if request.top_logprobs and not request.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        constraint = read_constraint(request)
        calls = read_calls(request, self.prompts.call_format)
        logprobs = request.top_logprobs if request.logprobs else None
        sampling = await self._resolve(request, logprobs, constrained=bool(constraint or calls))
        context = self.backend.max_seq_len
        built = await self.prompts.chat(request, _salt(request, run), context)
        prediction = request.prediction.text if request.prediction else ""
        built = await self.prompts.with_hints(built, prediction, context)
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
        if up_to_context and built.prompt.length + (max_tokens or 0) > context:
            max_tokens = None
        samplings = for_choices(sampling, request.n, max_tokens, built.prompt.length, context)
        choices = [Choice(i, self.vocabulary, request, parser()) for i in range(request.n)]
        run.keeps_prompts = request.return_token_ids or request.prompt_logprobs is not None
        run.submit(self.backend, _scored(built, request.prompt_logprobs), samplings, choices)

    async def complete(
        self, run: Run, request: CompletionRequest, prompts: Sequence[str | list[int]]
    ) -> None:
        count = request.n
        if len(prompts) * count > _MAX_SEQUENCES:
            raise RequestError(
                f"The number of prompts times n must be at most {_MAX_SEQUENCES}.", param="prompt"
            )
        constraint = read_constraint(request)
        sampling = await self._resolve(request, request.logprobs, constrained=bool(constraint))
        if constraint:
            grammar = await asyncio.to_thread(
                self._grammars.write, constraint, None, Thinking.NEVER
            )
            sampling = replace(sampling, grammar=grammar)
        context = self.backend.max_seq_len
        wanted = (request.prompt_logprobs, request.logprobs if request.echo else None)
        alternatives = max((each for each in wanted if each is not None), default=None)
        run.keeps_prompts = request.return_token_ids or alternatives is not None
        kind, max_tokens = (
            (EmptyChoice, 1) if request.max_tokens == 0 else (Choice, request.max_tokens)
        )
        ready: list[tuple[BuiltPrompt, list[Sampling]]] = []
        for prompt in prompts:
            if ready:
                await asyncio.sleep(0)  # many short prompts add up
            built = await self.prompts.plain(
                prompt,
                _salt(request, run),
                context,
                add_special_tokens=request.add_special_tokens,
            )
            samplings = for_choices(sampling, count, max_tokens, built.prompt.length, context)
            ready.append((_scored(built, alternatives), samplings))
        if alternatives is not None:
            tokens = count * sum(built.prompt.length for built, _ in ready)
            if tokens * (1 + alternatives) > _MAX_PROMPT_LOGPROBS:
                raise RequestError(
                    f"The reply would hold over {_MAX_PROMPT_LOGPROBS:,} logprobs of prompts. "
                    "Ask for fewer prompts, choices or alternatives at once.",
                    param="prompt",
                )
        for number, (built, samplings) in enumerate(ready):
            indexes = range(number * count, (number + 1) * count)
            choices = [kind(index, self.vocabulary, request, None) for index in indexes]
            run.submit(self.backend, built, samplings, choices)

    async def _resolve(
        self, options: GenerationOptions, logprobs: int | None, *, constrained: bool
    ) -> Sampling:
        return await offload(
            bool(options.allowed_token_ids),
            lambda: self._rules.resolve(options, logprobs, constrained=constrained),
        )


def _scored(built: BuiltPrompt, alternatives: int | None) -> BuiltPrompt:
    if alternatives is None:
        return built
    return replace(built, prompt=replace(built.prompt, inspection=Scoring(alternatives)))


def _salt(options: GenerationOptions, run: Run) -> str:
    return run.caller.salt(options.nvext.cache_salt or options.cache_salt)
