"""Starts the answers of a model that writes text."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from dynamo_mm.errors import RequestError
from dynamo_mm.offload import offload
from dynamo_mm.protocol.request import Score
from dynamo_mm.router.interface import Backend
from dynamo_mm.serving.ask import Chat, TextAsk
from dynamo_mm.serving.output.choice import Choice, EmptyChoice
from dynamo_mm.serving.output.markup import Thinking
from dynamo_mm.serving.output.reply import ReplyParser
from dynamo_mm.serving.output.vocabulary import Vocabulary
from dynamo_mm.serving.prompt.builder import BuiltPrompt, PromptBuilder
from dynamo_mm.serving.prompt.grammar import GrammarWriter, allowed_calls
from dynamo_mm.serving.prompt.sampling import SamplingRules, for_choices
from dynamo_mm.serving.prompt.truncation import fitted
from dynamo_mm.serving.run import Events, Run

_MAX_SEQUENCES = 1024
_MAX_PROMPT_LOGPROBS = 4_000_000


class TextGenerator:
    def __init__(
        self, prompts: PromptBuilder, vocabulary: Vocabulary, rules: SamplingRules, backend: Backend
    ) -> None:
        self._prompts = prompts
        self._vocabulary = vocabulary
        self._rules = rules
        self._backend = backend
        self._grammars = GrammarWriter(vocabulary, prompts.thought_format)

    async def start(self, run: Run, ask: TextAsk) -> Events:
        """Nothing reaches a worker until every prompt has been checked."""
        options, context = ask.sampling, self._backend.max_seq_len
        calls = None
        if isinstance(ask.prompt, Chat):
            calls = allowed_calls(ask.prompt.tools, self._prompts.call_format)
        is_constrained = bool(ask.constraint or calls)
        sampling = await offload(
            bool(options.allowed_token_ids),
            lambda: self._rules.resolve(options, ask.logprobs, constrained=is_constrained),
        )
        prompts = await self._build(
            ask, run.caller.salt(options.nvext.cache_salt or options.cache_salt)
        )
        thinking = prompts[0].thinking
        if is_constrained:
            grammar = await asyncio.to_thread(self._grammars.write, ask.constraint, calls, thinking)
            sampling = replace(sampling, grammar=grammar)
        kind, wanted = (EmptyChoice, 1) if ask.max_tokens == 0 else (Choice, ask.max_tokens)
        samplings = []
        for length in (built.prompt.length for built in prompts):
            is_over = length + (wanted or 0) > context
            most = None if is_over and (ask.up_to_context or ask.drops_oldest) else wanted
            samplings.append(for_choices(sampling, ask.choices, most, length, context))
        if ask.prompt_logprobs is not None:
            copies = 1 if isinstance(ask.prompt, Chat) else ask.choices
            prompts = _scored(prompts, ask.prompt_logprobs, copies)

        def choice(index: int) -> Choice:
            parser = None
            if calls or thinking is not Thinking.NEVER:
                parser = ReplyParser(thinking, self._prompts.thought_format, calls)
            return kind(index, self._vocabulary, options, parser)

        run.keeps_prompts = ask.keeps_prompts or ask.prompt_logprobs is not None
        for number, built in enumerate(prompts):
            indexes = range(number * ask.choices, (number + 1) * ask.choices)
            run.submit(self._backend, built, samplings[number], list(map(choice, indexes)))
        return run.deltas()

    async def _build(self, ask: TextAsk, salt: str) -> list[BuiltPrompt]:
        given, context = ask.prompt, self._backend.max_seq_len
        if isinstance(given, Chat):
            wanted = ask.max_tokens or context // 8
            room = context - min(wanted, context // 2)
            spare = context - room if ask.up_to_context or ask.drops_oldest else wanted
            build = partial(self._prompts.chat, salt=salt, limit=context, known={}, spare=spare)
            built = await (fitted(given, room, build) if ask.drops_oldest else build(given))
            return [await self._prompts.with_hints(built, ask.prediction, context)]
        if len(given.prompts) * ask.choices > _MAX_SEQUENCES:
            raise RequestError(
                f"The number of prompts times n must be at most {_MAX_SEQUENCES}.", param="prompt"
            )
        prompts: list[BuiltPrompt] = []
        for prompt in given.prompts:
            if prompts:
                await asyncio.sleep(0)  # many short prompts add up
            prompts.append(
                await self._prompts.plain(
                    prompt, salt, context, add_special_tokens=given.add_special_tokens
                )
            )
        return prompts


def _scored(prompts: Sequence[BuiltPrompt], alternatives: int, copies: int) -> list[BuiltPrompt]:
    """The reply has `copies` of each prompt's logprobs."""
    tokens = copies * sum(built.prompt.length for built in prompts)
    if tokens * (1 + alternatives) > _MAX_PROMPT_LOGPROBS:
        raise RequestError(
            f"The reply would hold over {_MAX_PROMPT_LOGPROBS:,} logprobs of prompts. "
            "Ask for fewer prompts, choices or alternatives at once.",
            param="prompt",
        )
    return [replace(each, inspection=Score(alternatives)) for each in prompts]
