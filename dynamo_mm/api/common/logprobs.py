"""Log probabilities, in the two shapes that OpenAI gives them, and in vLLM's for a prompt."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from dynamo_mm.protocol.blocks import scored_tokens
from dynamo_mm.protocol.request import Prompt, Scores, Token
from dynamo_mm.serving.output.vocabulary import Vocabulary

_FLOOR = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def _finite(logprob: float | None) -> float:
    return logprob if logprob is not None and logprob > _FLOOR else _FLOOR


def chat_logprob(vocabulary: Vocabulary, token: Token) -> dict[str, Any]:
    def entry(token_id: int, logprob: float | None) -> dict[str, Any]:
        return {
            "token": vocabulary.name(token_id),
            "logprob": _finite(logprob),
            "bytes": list(vocabulary.bytes[token_id]),
        }

    alternatives = [entry(*pair) for pair in token.top_logprobs]
    return {**entry(token.token_id, token.logprob), "top_logprobs": alternatives}


def completion_logprobs(
    vocabulary: Vocabulary, tokens: Iterable[Token], offsets: Iterable[int], count: int
) -> dict[str, Any]:
    """With `count` alternatives each. A prompt's first token has no logprob."""

    def likeliest(token: Token) -> dict[str, float]:
        pairs = (*token.top_logprobs[:count], (token.token_id, token.logprob))
        by_name: dict[str, float] = {}
        for token_id, logprob in pairs:  # of tokens with one text, the likelier stays
            by_name.setdefault(vocabulary.name(token_id), _finite(logprob))
        return by_name

    return {
        "tokens": (vocabulary.name(token.token_id) for token in tokens),
        "token_logprobs": (None if t.logprob is None else _finite(t.logprob) for t in tokens),
        "top_logprobs": (None if t.logprob is None else likeliest(t) for t in tokens),
        "text_offset": iter(offsets),
    }


@dataclass(frozen=True)
class PromptTokens:
    """Made as they are read, since they may have millions of alternatives."""

    prompt: Prompt
    scores: Scores

    def __iter__(self) -> Iterator[Token]:
        rows = zip(self.scores.logprobs, self.scores.alternative_ids, strict=True)
        for token_id, is_scored in zip(
            self.prompt.token_ids, scored_tokens(self.prompt), strict=True
        ):
            if is_scored:
                (own, *others), ids = (row.tolist() for row in next(rows))
                yield Token(int(token_id), None, own, tuple(zip(ids, others, strict=True)))
            else:
                yield Token(int(token_id))


def prompt_logprobs(
    vocabulary: Vocabulary, prompt: Prompt, scores: Scores, count: int
) -> Iterator[dict[int, Any] | None]:
    """For each token, by id: its own entry, and those of the `count` likeliest."""
    ranks = map(int, scores.ranks)

    def entry(token_id: int, logprob: float | None, rank: int) -> dict[str, Any]:
        name = vocabulary.name(token_id)
        return {"logprob": _finite(logprob), "rank": rank, "decoded_token": name}

    def entries(token: Token) -> dict[int, Any]:
        own = {token.token_id: entry(token.token_id, token.logprob, next(ranks))}
        ranked = enumerate(token.top_logprobs[:count], 1)
        return own | {id_: entry(id_, logprob, rank) for rank, (id_, logprob) in ranked}

    return (None if t.logprob is None else entries(t) for t in PromptTokens(prompt, scores))
