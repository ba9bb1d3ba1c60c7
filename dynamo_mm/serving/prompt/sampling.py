"""From a request's options to each choice's `Sampling`."""

import hashlib
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from dynamo_mm.errors import CONTEXT_LENGTH_IS, RequestError, too_long
from dynamo_mm.protocol.request import Sampling
from dynamo_mm.serving.options import SamplingOptions
from dynamo_mm.serving.output.vocabulary import Vocabulary

_DEFAULTS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
# Dividing logits by less than this could overflow, and would pick the largest anyway.
_LEAST_TEMPERATURE = 1e-5


class SamplingRules:
    def __init__(
        self, vocabulary: Vocabulary, end_tokens: Iterable[int], defaults: Mapping[str, Any]
    ) -> None:
        self._vocabulary = vocabulary
        self._end_tokens = tuple(end_tokens)
        self._defaults = {name: defaults.get(name, value) for name, value in _DEFAULTS.items()}

    def resolve(
        self, options: SamplingOptions, logprobs: int | None, *, constrained: bool
    ) -> Sampling:
        """Settle all that does not depend on the prompt, as the length and the grammar do."""
        self._vocabulary.check(options.logit_bias, "logit_bias")
        self._vocabulary.check(options.stop_token_ids, "stop_token_ids")
        ignore_eos = options.ignore_eos or options.nvext.ignore_eos
        limits = {
            "ignore_eos": ignore_eos,
            "min_tokens": options.min_tokens,
            "allowed_token_ids": options.allowed_token_ids,
            "bad_words": options.bad_words,
        }
        for param in filter(limits.get, limits if constrained else ()):
            raise RequestError(
                f"{param} cannot be combined with structured output or tools.", param=param
            )
        stop_tokens = dict.fromkeys(
            (*(() if ignore_eos else self._end_tokens), *options.stop_token_ids)
        )
        if len(stop_tokens) >= self._vocabulary.size:
            raise RequestError("stop_token_ids leaves no token to write.", param="stop_token_ids")
        allowed = tuple(dict.fromkeys(options.allowed_token_ids or ()))
        self._vocabulary.check(allowed, "allowed_token_ids")
        bad_words = dict.fromkeys(word.lstrip() or word for word in options.bad_words)
        texts = self._vocabulary.texts
        usable = {token for token in allowed if (texts[token] or "").lstrip() not in bad_words}
        if allowed and not usable.difference(stop_tokens if options.min_tokens else ()):
            param = "min_tokens" if usable else "bad_words"
            raise RequestError(f"{param} leaves no allowed token to write.", param=param)
        values: dict[str, Any] = {
            name: default if (given := getattr(options, name)) is None else given
            for name, default in self._defaults.items()
        }
        greedy = options.nvext.greed_sampling or values["top_p"] == 0
        if greedy or values["temperature"] < _LEAST_TEMPERATURE:
            values.update(temperature=0.0, top_p=1.0, top_k=0, min_p=0.0)
        if not 0 < values["top_k"] < self._vocabulary.size:
            values["top_k"] = 0
        seed = secrets.randbits(63) if options.seed is None else options.seed
        return Sampling(
            max_tokens=0,
            seed=seed - 2**64 if seed >= 2**63 else seed,
            seed_given=options.seed is not None,
            presence_penalty=options.presence_penalty,
            frequency_penalty=options.frequency_penalty,
            logit_bias=tuple(options.logit_bias.items()),
            min_tokens=options.min_tokens,
            stop_token_ids=tuple(stop_tokens),
            logprobs=logprobs,
            allowed_token_ids=allowed,
            bad_words=tuple(bad_words),
            **values,
        )


def for_choices(
    sampling: Sampling, count: int, max_tokens: int | None, prompt_tokens: int, context: int
) -> list[Sampling]:
    room = context - prompt_tokens
    if prompt_tokens == 0:
        raise RequestError("The prompt is empty.")
    if room < 1:
        raise too_long(prompt_tokens, context)
    if max_tokens is not None and max_tokens > room:
        raise RequestError(
            f"{CONTEXT_LENGTH_IS} {context} tokens. The prompt has {prompt_tokens}, which leaves "
            f"{room} for the answer, but {max_tokens} were asked for.",
            param="max_tokens",
        )
    length = max_tokens or room
    if sampling.min_tokens > length:
        raise RequestError(
            f"min_tokens is {sampling.min_tokens}, but the answer can have at most {length}.",
            param="min_tokens",
        )
    return [
        replace(sampling, max_tokens=length, seed=_choice_seed(sampling.seed, choice))
        for choice in range(count)
    ]


def _choice_seed(seed: int, choice: int) -> int:
    """The first choice is the answer that `n=1` gives. Hashing keeps the others unrelated."""
    if choice == 0:
        return seed
    digest = hashlib.blake2b(f"{seed} {choice}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)
