"""Constrained decoding: grammars on llguidance, and bad words."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from dynamo_mm.engine.bad_words import BadWords, Spellings
from dynamo_mm.errors import RequestError
from dynamo_mm.models.registry import Model
from dynamo_mm.protocol.request import Sampling

# It is imported on first use, so that the engine also runs where it is not installed.
if TYPE_CHECKING:
    import llguidance

_MOST_ITEMS = 5000  # an object takes four for each optional property


class Grammar:
    """A grammar's state after the tokens that it has been given."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def forbidden(self) -> np.ndarray:
        """A mask over the vocabulary. Once the text is complete, only end tokens are allowed."""
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) == 0
        self._check()
        return mask

    def accept(self, token_ids: Sequence[int]) -> None:
        self._matcher.consume_tokens(list(token_ids))
        self._check()

    def lead_to_forced(self, guess: Sequence[int]) -> tuple[int, list[int]]:
        """How much of a guess is allowed and comes before a forced run, and that run's tokens."""
        forced, kept = self._matcher.compute_ff_tokens(), 0
        if guess and not forced:
            ahead = self._matcher.deep_copy()
            while kept < len(guess) and not forced and ahead.try_consume_tokens([guess[kept]]):
                forced, kept = ahead.compute_ff_tokens(), kept + 1
        return kept, forced

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().splitlines()[0]
            if "Current row has" in cause:
                cause = "it allows too many alternatives at one place."
            raise RequestError(f"The output format cannot be followed: {cause}")


class ConstraintCompiler:
    """Slow, above all the first time, so it is called off the engine's thread."""

    def __init__(self, model: Model) -> None:
        self._model = model

    @functools.cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        import llguidance.hf

        tokenizer = self._model.load_tokenizer()
        return llguidance.hf.from_tokenizer(
            tokenizer,
            n_vocab=max(self._model.shape.vocab_size, len(tokenizer)),  # Gemma 3 1B's is larger
            eos_token=list(self._model.stop_token_ids(tokenizer)) or None,
        )

    @functools.cached_property
    def _spellings(self) -> Spellings:
        tokenizer = self._model.load_tokenizer()
        end_token = min(self._model.stop_token_ids(tokenizer), default=0)
        return Spellings(tokenizer, self._model.shape.vocab_size, end_token)

    def compile(
        self, sampling: Sampling, output: Sequence[int]
    ) -> tuple[Grammar | None, BadWords | None]:
        return (
            None if sampling.grammar is None else self._grammar(sampling.grammar, output),
            self._spellings.bar(sampling.bad_words) if sampling.bad_words else None,
        )

    def _grammar(self, grammar: str, output: Sequence[int]) -> Grammar:
        import llguidance

        limits = llguidance.LLParserLimits(max_items_in_row=_MOST_ITEMS, verbose_errors=False)
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        compiled = Grammar(matcher)
        compiled.accept(output)
        # The first mask builds most of the lexer.
        compiled.forbidden()
        return compiled
